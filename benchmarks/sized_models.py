"""The models of sizes.py, which the full tests also compare with ONNX Runtime.

MiniLM needs the Hugging Face hub, and two others the folder in TVM_EXT_TEST_MODELS.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_ext import zoo
from tvm_ext.frontends.onnx import graphs, pixel_shuffles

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


def unet(levels: int = 4) -> onnx.ModelProto:
    widths = [16 << level for level in range(levels)]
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
    for width in widths:
        pooled = node("MaxPool", skips[-1:], kernel_shape=[2, 2], strides=[2, 2])
        skips.append(block(pooled, width, 2 * width))
    x = skips.pop()
    for width in widths[::-1]:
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

    def unshaped(self) -> tuple[onnx.ModelProto, list[str]]:
        """The model without the shapes that it declares, and its inputs' names."""
        model = self.load()
        weights = {each.name for each in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in weights]
        for each in (*inputs, *model.graph.output):
            each.type.tensor_type.ClearField("shape")
        del model.graph.value_info[:]
        return model, [each.name for each in inputs]

    @property
    def named(self) -> list[int | str]:
        return [f"{x}={self.tried[0]}" if isinstance(x, str) else x for x in self.shape]

    def at(self, *sizes: int) -> list[int]:
        """The shape with a value for each name, or one for all."""
        values = itertools.cycle(sizes)
        return [next(values) if isinstance(x, str) else x for x in self.shape]

    def feed(self, names: Sequence[str], *sizes: int) -> Feed:
        shape, rng = self.at(*sizes), np.random.default_rng(sizes)
        if len(shape) == 4:
            return {names[0]: 255 * rng.random(shape, "float32")}
        given = {
            "input_ids": rng.integers(1000, 9000, shape),
            "attention_mask": np.ones(shape, int),
        }
        return {name: given.get(name, np.zeros(shape, int)) for name in names}


CASES = {
    "superres": Case(_super_resolution, (1, 1, "h", "w"), (224, 112, 448), range(100, 400, 43)),
    "yunet": Case(
        functools.partial(_shared, "yunet_n_dynamic.onnx"),
        (1, 3, "h", "w"),
        (320, 160, 640),
        range(160, 672, 32),
    ),
    "unet": Case(unet, (1, 3, "h", "w"), (256, 128, 512), range(128, 384, 48)),
    "resnet50": Case(
        functools.partial(zoo.build, "resnet50"), ("n", 3, 224, 224), (4, 1, 16), range(1, 6)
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
