"""A saved model beside ONNX Runtime: the first answer, two callers, and a busy neighbour."""

import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import turns as shared

import tvm_ext
from tvm_ext import zoo
from tvm_ext.accuracy.bounds import relative_error
from tvm_ext.bench import ratios
from tvm_ext.support import turns

ROUNDS, TURN_SECONDS, CALLERS = 11, 0.5, 2
RUN = "run(np.zeros((1, 3, 224, 224), 'float32')); print(open('/proc/self/status').read())"
FIRST_ANSWER = {
    "tvm_ext": "import tvm_ext; run = tvm_ext.load('net.so').run",
    "onnxruntime": "import onnxruntime; session = onnxruntime.InferenceSession('net.onnx'); "
    "run = lambda x: session.run(None, {'x': x})",
}
Run = Callable[[np.ndarray], list[np.ndarray]]


def ours(folder: Path) -> Run:
    return tvm_ext.load(folder / "net.so").run


def theirs(folder: Path, threads: int) -> Run:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "net.onnx", settings)
    return lambda x: session.run(None, {"x": x})


def first_answer(folder: Path) -> None:
    peaks: dict[str, int] = {}

    def seconds(name: str) -> float:
        program = f"import numpy as np; {FIRST_ANSWER[name]}; {RUN}"
        start = time.perf_counter()
        status = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
        peaks[name] = int(status.partition("VmHWM:")[2].split()[0]) // 1024
        return time.perf_counter() - start

    times = turns.take([functools.partial(seconds, name) for name in FIRST_ANSWER], ROUNDS)
    for name, each in zip(FIRST_ANSWER, times, strict=True):
        print(f"  first answer, {name}: {statistics.median(each):.2f} s, {peaks[name]} MiB")


def enter(
    load: Callable[[], Run], x: np.ndarray, callers: int
) -> tuple[list[np.ndarray], turns.Turn]:
    """The outputs, and a turn that gives the mean seconds between answers."""
    run, threads = load(), ThreadPoolExecutor(callers)

    def answers(deadline: float) -> int:
        return next(n for n in itertools.count(1) if run(x) and time.perf_counter() > deadline)

    def turn() -> float:
        sum(threads.map(answers, [time.perf_counter() + TURN_SECONDS / 5] * callers))
        start = time.perf_counter()
        count = sum(threads.map(answers, [start + TURN_SECONDS] * callers))
        return (time.perf_counter() - start) / count

    return run(x), turn


def compare(label: str, folder: Path, x: np.ndarray, callers: int) -> None:
    """Against ONNX Runtime at whichever number of threads suits it."""
    loads = [functools.partial(ours, folder)]
    loads += [functools.partial(theirs, folder, threads) for threads in (1, 2)]
    field = [turns.Apart(functools.partial(enter, load, x, callers)) for load in loads]
    outputs = [each.ready() for each in field]
    if not relative_error(outputs[0], outputs[1]) < 5e-4:
        sys.exit(f"{label}: the outputs differ.")
    own, *others = turns.take([each.turn for each in field], ROUNDS)
    for each in field:
        each.close()
    ratio = ratios.of(min(others, key=statistics.median), own)
    pace = statistics.median(own) * 1e3
    print(f"  {label}: {pace:.3f} ms an answer, {ratio.median:.2f}x ({ratio.interval})", flush=True)


def write(proto: onnx.ModelProto, folder: Path) -> None:
    onnx.save(proto, folder / "net.onnx")
    tvm_ext.compile(proto).save(folder / "net.so")


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    for name in ("resnet18", "mobilenetv2"):
        print(name)
        proto, x, _ = shared.built_in(name)
        write(proto, folder)
        first_answer(folder)
        compare(f"{CALLERS} callers", folder, x, CALLERS)

    print("espcn at 12x12")
    write(zoo.build("espcn", {"x": (1, 1, 12, 12)}), folder)
    x = np.random.default_rng(0).random((1, 1, 12, 12), "float32")
    compare("alone", folder, x, 1)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            compare("beside a busy process", folder, x, 1)
        finally:
            busy.kill()
