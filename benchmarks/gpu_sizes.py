"""Times models with named sizes on CUDA, untuned: beside fixed builds, and on a stream of sizes.

python benchmarks/gpu_sizes.py prepare FOLDER    # compiles on all cores
python benchmarks/gpu_sizes.py time FOLDER       # checks, and then times
"""

import itertools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import staged
import turns
import tvm
from onnx import helper, numpy_helper
from tvm import relax

import tvm_ext
from tvm_ext import zoo
from tvm_ext.accuracy.bounds import relative_error

PRECISIONS = {"float32": 5e-4, "float16": 1e-2}


@dataclass(frozen=True)
class Case:
    """`shape` has None for each axis that takes the size. The first of `tried` is typical."""

    shape: tuple[int | None, ...]
    tried: tuple[int, ...]
    stream: range

    def at(self, size: int | None) -> dict[str, tuple[int | str, ...]]:
        """With None, each such axis has a name."""
        axes = enumerate(self.shape)
        return {"x": tuple(own or size or f"size{at}={self.tried[0]}" for at, own in axes)}


CASES = {
    "espcn": Case((1, 1, None, None), (224, 112, 448), range(112, 448, 7)),
    "resnet50": Case((None, 3, 224, 224), (8, 2, 32), range(1, 33)),
    "encoder": Case((1, None), (128, 32, 512), range(8, 513, 9)),
}


def _model(name: str) -> onnx.ModelProto:
    """The encoder takes as many of its positions as it has tokens."""
    if name != "encoder":
        return zoo.build(name)
    model = zoo.build(name, {"x": (1, 512)})
    nodes = list(model.graph.node)
    (adding,) = (each for each in nodes if "positions.weight" in each.input)
    adding.input[1] = "positions"
    model.graph.initializer.append(numpy_helper.from_array(np.int64([0]), "first"))
    nodes[:0] = [
        helper.make_node("Shape", ["x"], ["length"], start=1),
        helper.make_node("Slice", ["positions.weight", "first", "length"], ["positions"]),
    ]
    graph = helper.make_graph(
        nodes, name, model.graph.input, model.graph.output, model.graph.initializer
    )
    return helper.make_model(graph, opset_imports=model.opset_import)


def _path(folder: Path, name: str, precision: str, size: int | None) -> Path:
    return folder / f"{name}.{precision}.{size or 'open'}.so"


def _compile(folder: Path, name: str, precision: str, size: int | None) -> str:
    model, target = _model(name), tvm_ext.target("cuda", precision=precision)
    path, start = _path(folder, name, precision, size), time.perf_counter()
    tvm_ext.compile(model, target, CASES[name].at(size)).save(path)
    return f"{path.name:28}{time.perf_counter() - start:6.1f} s{path.stat().st_size:14,} bytes"


def _input(name: str, size: int) -> tvm.runtime.Tensor:
    shape, rng = tuple(map(int, CASES[name].at(size)["x"])), np.random.default_rng(size)
    x = rng.integers(30000, size=shape) if name == "encoder" else rng.random(shape, "float32")
    return tvm.runtime.tensor(x, tvm.cuda())


def _main(path: Path) -> Callable[[tvm.runtime.Tensor], tvm.runtime.Tensor]:
    return relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())["main"]


def _medians(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    each_turn = [turns.turn(turns.Ready(call, tvm.cuda().sync), 0.04) for call in calls]
    times = [[turn() for turn in each_turn] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


def timed(
    folder: Path, name: str, precision: str, rounds: int
) -> Iterator[tuple[str, float, float]]:
    case, opened = CASES[name], _main(_path(folder, name, precision, None))
    for size in case.tried:
        fixed, x = _main(_path(folder, name, precision, size)), _input(name, size)
        for _ in range(4):  # The last ones are replayed.
            assert relative_error([opened(x).numpy()], [fixed(x).numpy()]) < PRECISIONS[precision]
        ours, theirs = _medians([lambda x=x: opened(x), lambda x=x, f=fixed: f(x)], rounds)
        yield f"{size}, fixed", ours, theirs

    def call(x: tvm.runtime.Tensor) -> float:
        start = time.perf_counter()
        opened(x)
        tvm.cuda().sync()
        return time.perf_counter() - start

    sizes = random.Random(0).sample(case.stream, len(case.stream))
    inputs = [_input(name, size) for size in sizes if size not in case.tried]
    first = statistics.mean(map(call, inputs))
    replayed = statistics.mean(min(call(x) for _ in range(8)) for x in inputs)
    yield "new sizes, replayed", first, replayed


def main() -> None:
    args = staged.arguments(__doc__)
    names = [name for name in CASES if any(part in name for part in args.only)]
    builds = list(itertools.product(names, PRECISIONS))
    if args.action == "prepare":
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            jobs = [(*it, None) for it in builds]
            jobs += [(*it, size) for it in builds for size in CASES[it[0]].tried]
            for done in [pool.submit(_compile, args.folder, *job) for job in jobs]:
                print(done.result(), flush=True)
        return
    print(f"{'model':20}{'size, rival':22}{'open, ms':>10}{'rival, ms':>10}{'ratio':>7}")
    for name, precision in builds:
        for label, ours, theirs in timed(args.folder, name, precision, args.rounds):
            figures = f"{1e3 * ours:10.3f}{1e3 * theirs:10.3f}{ours / theirs:7.2f}"
            print(f"{name:10}{precision:10}{label:22}{figures}", flush=True)


if __name__ == "__main__":
    main()
