"""Times the untuned build away from the benchmark's settings, beside each model's own runtime.

Then it shows how time and memory grow with the image. The real models come from the folder in
TVM_EXT_TEST_MODELS.
"""

import argparse
import functools
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import psutil

import tvm_ext
from tvm_ext.bench import local, report
from tvm_ext.bench.contest import Contest
from tvm_ext.support import turns, workers
from tvm_ext.support.tables import aligned
from tvm_ext.zoo.graph import Graph, Value
from tvm_ext.zoo.weights import Seeded

CHANNELS = {"resnet18": 3, "mobilenetv2": 3, "espcn": 1}
REAL = {
    "ultraface_rfb320.onnx": None,
    "yunet_n_dynamic.onnx": {"input": (1, 3, 320, 320)},
    "tiny_resnet8_f32.tflite": None,
    "tiny_vww_f32.tflite": None,
    "mp_face_short_f16.tflite": None,
    "mp_hair_segmentation.tflite": None,
}


def squeezenet() -> onnx.ModelProto:
    """The body of SqueezeNet 1.1, with seeded weights."""
    graph = Graph(Seeded())

    def unit(name: str, x: Value, *layer: int) -> Value:
        return graph.node("Relu", graph.conv(name, x, *layer, bias=True))

    x = unit("stem", graph.input(3), 64, 3, 2)
    for number, narrow in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        if number in (0, 2, 4):
            x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
        x = unit(f"squeeze{number}", x, narrow, 1)
        left, right = (unit(f"expand{number}.{side}", x, 4 * narrow, side) for side in (1, 3))
        x = Value(graph.node("Concat", left, right.name, axis=1).name, 8 * narrow)
    last = graph.node("GlobalAveragePool", unit("classes", x, 1000, 1))
    return graph.finish("squeezenet", (1, 3, 224, 224), last)


def contests(folder: Path) -> Iterator[tuple[str, Contest]]:
    onnx.save(squeezenet(), folder / "squeezenet.onnx")
    yield "", Contest(str(folder / "squeezenet.onnx"), threads=2)
    for name, shapes in REAL.items():
        if (path := Path(os.environ.get("TVM_EXT_TEST_MODELS", ""), name)).is_file():
            yield "", Contest(str(path), shapes, threads=2)
    for name, channels in CHANNELS.items():
        yield "one thread", Contest(name, threads=1)
        yield "batch 8", Contest(name, {"x": (8, channels, 224, 224)}, threads=2)
        yield "199x301", Contest(name, {"x": (1, channels, 199, 301)}, threads=2)


def growth(name: str, side: int) -> tuple[float, int]:
    """The seconds of a run, and the memory that running takes beyond the weights and the code."""
    shape = (1, CHANNELS[name], side, side)
    with tempfile.TemporaryDirectory() as folder:
        tvm_ext.compile(name, shapes={"x": shape}).save(Path(folder, "net.so"))
        job = functools.partial(_run_saved, Path(folder, "net.so"), shape)
        if isinstance(result := workers.Worker(fresh=True).call(job), workers.Died):
            sys.exit(f"{name} at {side}x{side}: {result.reason}")
        return result


def _run_saved(path: Path, shape: tuple[int, ...]) -> tuple[float, int]:
    model, x = tvm_ext.load(path), np.ones(shape, "float32")
    before = psutil.Process().memory_info().rss
    seconds = turns.of_calls(lambda: model.run(x), seconds=2)()
    return seconds, psutil.Process().memory_info().rss - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="the cases with this in their names, or growth")
    args = parser.parse_args()
    os.environ["TVM_EXT_RECORDS"] = "none"
    warnings.simplefilter("ignore", tvm_ext.Notice)
    rows = [("", "", "ms", "speed", "beside")]
    with tempfile.TemporaryDirectory() as folder:
        for setting, contest in contests(Path(folder)):
            if args.only not in f"{Path(contest.source).name} {setting}":
                continue
            peer = "litert" if contest.source.endswith(".tflite") else "onnxruntime"
            outcome = local.run(contest, [peer], None, args.rounds)
            ours, other = outcome.entries
            speed = "" if other.failure else f"{report.speedup(outcome, other):.2f}"
            cells = (f"{ours.median * 1e3:.3f}", speed, f"{peer} {report.problem(outcome)}")
            rows.append((Path(contest.source).stem, setting, *cells))
            print(*rows[-1], file=sys.stderr, flush=True)
    print("\n".join(aligned(rows)))
    for name in CHANNELS if args.only in "growth" else ():
        small, large = growth(name, 224), growth(name, 708)
        times, sizes = (b / a for a, b in zip(small, large, strict=True))
        print(f"{name} at 10x the pixels: {times:.1f}x the time, {sizes:.1f}x the memory")


if __name__ == "__main__":
    main()
