"""Times models with named sizes, untuned: beside fixed builds, and on a stream of new sizes.

    python benchmarks/sizes.py prepare FOLDER    # compiles with no cache, and checks
    python benchmarks/sizes.py time FOLDER

MiniLM needs the Hugging Face hub, and two others the folder in TVM_EXT_TEST_MODELS.
"""

import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import staged
import turns
from onnx import helper, numpy_helper

import tvm_ext
from tvm_ext import zoo
from tvm_ext.accuracy.bounds import relative_error
from tvm_ext.frontends.onnx import graphs, pixel_shuffles
from tvm_ext.support.tables import aligned

Feed = dict[str, np.ndarray]


def _shared(name: str) -> onnx.ModelProto:
    return onnx.load(Path(os.environ["TVM_EXT_TEST_MODELS"], name))


def _super_resolution() -> onnx.ModelProto:
    """With the pixel shuffle restored, or ONNX Runtime would take only one size."""
    model = pixel_shuffles.restored(_shared("superres_pytorch_tutorial.onnx"))
    live = list(graphs.live_nodes(model.graph))
    graph = helper.make_graph(
        live, "superres", model.graph.input[:1], model.graph.output, model.graph.initializer
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8)


def _minilm(file: str) -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


def _unet() -> onnx.ModelProto:
    rng, nodes, weights = np.random.default_rng(0), list[onnx.NodeProto](), []

    def node(op: str, inputs: list[str], *shape: int, **attrs: object) -> str:
        if shape:
            weight = rng.standard_normal(shape, "float32") * (2 / math.prod(shape[1:])) ** 0.5
            weights.append(numpy_helper.from_array(weight, f"w{len(nodes)}"))
            inputs = [*inputs, weights[-1].name]
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attrs))
        return str(nodes[-1].output[0])

    def block(x: str, old: int, new: int) -> str:
        for channels in (old, new):
            x = node("Relu", [node("Conv", [x], new, channels, 3, 3, pads=[1] * 4)])
        return x

    skips = [block("x", 3, 16)]
    for width in (16, 32, 64, 128):
        pooled = node("MaxPool", skips[-1:], kernel_shape=[2, 2], strides=[2, 2])
        skips.append(block(pooled, width, 2 * width))
    x = skips.pop()
    for width in (128, 64, 32, 16):
        x = node("ConvTranspose", [x], 2 * width, width, 2, 2, strides=[2, 2])
        x = block(node("Concat", [skips.pop(), x], axis=1), 2 * width, width)
    ends = [
        helper.make_tensor_value_info(it, 1, None) for it in ("x", node("Conv", [x], 2, 16, 1, 1))
    ]
    graph = helper.make_graph(nodes, "unet", ends[:1], ends[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class Case(NamedTuple):
    """`tried` starts with the typical size. An image's sides have a quarter to 4 times its area."""

    load: Callable[[], onnx.ModelProto]
    shape: tuple[int | str, ...]
    tried: tuple[int, ...]
    stream: range


CASES = {
    "superres": Case(_super_resolution, (1, 1, "h", "w"), (224, 112, 448), range(100, 400, 25)),
    "yunet": Case(
        functools.partial(_shared, "yunet_n_dynamic.onnx"),
        (1, 3, "h", "w"),
        (320, 160, 640),
        range(160, 672, 32),
    ),
    "unet": Case(_unet, (1, 3, "h", "w"), (256, 128, 512), range(128, 384, 32)),
    "resnet50": Case(
        functools.partial(zoo.build, "resnet50"), ("n", 3, 224, 224), (4, 1, 16), range(1, 7)
    ),
    "minilm": Case(
        functools.partial(_minilm, "model.onnx"), (1, "t"), (128, 32, 512), range(1, 300, 23)
    ),
    "minilm_int8": Case(
        functools.partial(_minilm, "model_quantized.onnx"),
        (1, "t"),
        (128, 32, 512),
        range(1, 300, 23),
    ),
}


def _peer(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options)


def _feed(names: list[str], case: Case, size: int) -> Feed:
    shape, rng = (
        [size if isinstance(it, str) else it for it in case.shape],
        np.random.default_rng(0),
    )
    if len(shape) == 4:
        return {names[0]: 255 * rng.random(shape, "float32")}
    tokens = {"input_ids": rng.integers(1000, 9000, shape), "attention_mask": np.ones(shape, int)}
    return {name: tokens.get(name, np.zeros(shape, int)) for name in names}


def prepare(folder: Path, name: str, case: Case) -> Iterator[tuple[str, ...]]:
    model = case.load()
    weights = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    for each in (*inputs, *model.graph.output):
        each.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    onnx.save(model, folder / f"{name}.onnx")
    names = [each.name for each in inputs]

    def built(label: int | str, shape: list[int | str]) -> tuple[tvm_ext.Model, float, int]:
        start = time.perf_counter()
        made = tvm_ext.compile(model, shapes=dict.fromkeys(names, shape))
        seconds = time.perf_counter() - start
        made.save(path := folder / f"{name}.{label}.so")
        return made, seconds, path.stat().st_size

    fixed = {
        n: built(n, [n if isinstance(x, str) else x for x in case.shape]) for n in case.tried[::-1]
    }
    typical = case.tried[0]
    opened, *costs = built(
        "open", [f"{x}={typical}" if isinstance(x, str) else x for x in case.shape]
    )
    feeds = {size: _feed(names, case, size) for size in case.tried}
    error = max(relative_error(opened.run(x), fixed[size][0].run(x)) for size, x in feeds.items())
    ratios = (
        f"{ours / theirs:.2f}" for ours, theirs in zip(costs, fixed[typical][1:], strict=True)
    )
    yield name, f"{costs[0]:.1f}", *ratios, f"{error:.1e}"


def _ours(path: Path, case: Case, *sizes: int) -> turns.Ready:
    model = tvm_ext.load(path)
    feeds = [_feed([port.name for port in model.signature.inputs], case, size) for size in sizes]
    return turns.Ready(lambda: [model.run(each) for each in feeds])


def _theirs(path: Path, case: Case, threads: int) -> turns.Ready:
    peer = _peer(path, threads)
    feeds = [_feed([put.name for put in peer.get_inputs()], case, size) for size in case.stream]
    return turns.Ready(lambda: [peer.run(None, each) for each in feeds])


def timed(
    folder: Path, name: str, case: Case, threads: int, rounds: int
) -> Iterator[tuple[str, ...]]:
    opened = functools.partial(_ours, folder / f"{name}.open.so", case)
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
            ours, theirs = map(statistics.median, field.rounds([0, 1], rounds).values())
        yield name, label, f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", f"{ours / theirs:.2f}"


def main() -> None:
    args = staged.arguments(__doc__)
    os.environ["TVM_EXT_KERNEL_CACHE_MB"] = "0"
    rows: list[tuple[str, ...]] = [("model", "size, rival", "open, ms", "rival, ms", "ratio")]
    if args.action == "prepare":
        rows = [("model", "compile, s", "over fixed", "file over fixed", "differs from fixed")]
    for name, case in CASES.items():
        if not any(part in name for part in args.only):
            continue
        if args.action == "prepare":
            rows += prepare(args.folder, name, case)
        else:
            rows += timed(args.folder, name, case, args.threads, args.rounds)
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
