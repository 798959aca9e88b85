"""Times models with named sizes, untuned: beside fixed builds, and on a stream of new sizes.

python benchmarks/sizes.py prepare FOLDER    # compiles with no cache, and checks
python benchmarks/sizes.py time FOLDER
"""

import functools
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx
import onnxruntime
import staged
from sized_models import CASES, Case, Feed

import tvm_ext
from tvm_ext.accuracy.bounds import relative_error
from tvm_ext.support import turns

Row = tuple[str, ...]
Call = Callable[[], object]
_TURN_SECONDS, _WARM_UP_SECONDS = 0.15, 0.03


def _seconds(call: Call) -> float:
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


def _turn(calls: Sequence[Call]) -> turns.Turn:
    """One pass over the calls, once the last contestant's threads have come to rest."""
    measure = turns.of_calls(lambda: [call() for call in calls], _TURN_SECONDS, _WARM_UP_SECONDS)

    def turn() -> float:
        turns.wait_until_idle()
        return measure()

    return turn


def timed(folder: Path, name: str, case: Case, threads: int, rounds: int) -> Iterator[Row]:
    opened = tvm_ext.load(folder / f"{name}.open.so")
    names, typical = [port.name for port in opened.signature.inputs], case.tried[0]

    def calls(run: Callable[[Feed], object], *sizes: int) -> list[Call]:
        return [functools.partial(run, case.feed(names, size)) for size in sizes]

    def row(label: str, ours: float, theirs: float) -> Row:
        return name, label, f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{ours / theirs:.2f}"

    def contest(label: str, rival: Callable[[Feed], object], *sizes: int) -> Row:
        pair = [_turn(calls(run, *sizes)) for run in (opened.run, rival)]
        return row(label, *map(statistics.median, turns.take(pair, rounds)))

    stream = [size for size in case.stream if size != typical]
    random.Random(0).shuffle(stream)
    opened.run(case.feed(names, typical))
    # Each size's first call, and at once its second.
    pairs = [(_seconds(call), _seconds(call)) for call in calls(opened.run, *stream)]
    yield row("first calls, second ones", *map(sum, zip(*pairs, strict=True)))
    yield row("the slowest of those", *max(pairs, key=lambda pair: pair[0] - pair[1]))
    for size in case.tried:
        yield contest(f"{size}, fixed", tvm_ext.load(folder / f"{name}.{size}.so").run, size)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    peer = onnxruntime.InferenceSession(folder / f"{name}.onnx", options)
    yield contest("stream, ONNX Runtime", functools.partial(peer.run, None), *stream)


def _show(row: Row) -> None:
    print(f"{row[0]:13}{row[1]:25}", *(f"{each:>18}" for each in row[2:]), flush=True)


def main() -> None:
    args = staged.arguments(__doc__)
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
