"""Times models with named sizes, untuned: beside fixed builds, and on a stream of new sizes.

python benchmarks/sizes.py prepare FOLDER    # compiles with no cache, and checks
python benchmarks/sizes.py time FOLDER
"""

import functools
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
import onnxruntime
import staged
import turns
from sized_models import CASES, Case

import tvm_ext
from tvm_ext.accuracy.bounds import relative_error

Row = tuple[str, ...]


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def prepare(folder: Path, name: str, case: Case) -> Iterator[Row]:
    model, names = case.unshaped()
    onnx.save(model, folder / f"{name}.onnx")

    def built(label: int | str, shape: Sequence[int | str]) -> tuple[Path, float, int]:
        path, shapes = folder / f"{name}.{label}.so", dict.fromkeys(names, shape)
        seconds = _seconds(lambda: tvm_ext.compile(model, shapes=shapes).save(path))
        return path, seconds, path.stat().st_size

    # The typical size comes last, so that it pays for no imports.
    fixed = {size: built(size, case.at(size)) for size in case.tried[::-1]}
    opened, *costs = built("open", case.named)
    error = max(
        relative_error(*(tvm_ext.load(it).run(case.feed(names, size)) for it in (opened, path)))
        for size, (path, *_) in fixed.items()
    )
    pairs = zip(costs, fixed[case.tried[0]][1:], strict=True)
    yield name, f"{costs[0]:.1f}", *(f"{a / b:.2f}" for a, b in pairs), f"{error:.1e}"


def _calls(path: Path, case: Case, *sizes: int) -> list[Callable[[], object]]:
    model = tvm_ext.load(path)
    names = [port.name for port in model.signature.inputs]
    return [functools.partial(model.run, case.feed(names, size)) for size in sizes]


def _ours(path: Path, case: Case, *sizes: int) -> turns.Ready:
    calls = _calls(path, case, *sizes)
    return turns.Ready(lambda: [call() for call in calls])


def _theirs(path: Path, case: Case, threads: int) -> turns.Ready:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    peer = onnxruntime.InferenceSession(path, options)
    feeds = [case.feed([put.name for put in peer.get_inputs()], size) for size in case.stream]
    return turns.Ready(lambda: [peer.run(None, each) for each in feeds])


def _first_calls(path: Path, case: Case) -> tuple[float, float]:
    """After one call at the typical size: the stream's first pass, and the better of two more."""
    sizes = random.Random(0).sample(case.stream, len(case.stream))
    typical, *calls = _calls(path, case, case.tried[0], *(n for n in sizes if n != case.tried[0]))
    typical()
    first, *later = (sum(map(_seconds, calls)) for _ in range(3))
    return first, min(later)


def timed(folder: Path, name: str, case: Case, threads: int, rounds: int) -> Iterator[Row]:
    def row(label: str, ours: float, theirs: float) -> Row:
        return name, label, f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{ours / theirs:.2f}"

    opened = functools.partial(_ours, path := folder / f"{name}.open.so", case)
    pairs = {
        f"{size}, fixed": (
            functools.partial(opened, size),
            functools.partial(_ours, folder / f"{name}.{size}.so", case, size),
        )
        for size in case.tried
    }
    peer = functools.partial(_theirs, folder / f"{name}.onnx", case, threads)
    pairs["stream, ONNX Runtime"] = functools.partial(opened, *case.stream), peer
    for label, pair in pairs.items():
        with turns.field(dict(enumerate(pair))) as field:
            yield row(label, *map(statistics.median, field.rounds([0, 1], rounds).values()))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as apart:
        yield row("first calls, later ones", *apart.submit(_first_calls, path, case).result())


def _show(row: Row) -> None:
    print(f"{row[0]:13}{row[1]:25}", *(f"{each:>18}" for each in row[2:]), flush=True)


def main() -> None:
    args = staged.arguments(__doc__, rounds=5)
    os.environ["TVM_EXT_KERNEL_CACHE_MB"] = "0"
    work = functools.partial(timed, threads=args.threads, rounds=args.rounds)
    if args.action == "prepare":
        _show(("model", "compile, s", "over fixed", "file over fixed", "differs from fixed"))
    else:
        _show(("model", "size, rival", "open, ms", "rival, ms", "ratio"))
    for name, case in CASES.items():
        if any(part in name for part in args.only):
            for row in (prepare if args.action == "prepare" else work)(args.folder, name, case):
                _show(row)


if __name__ == "__main__":
    main()
