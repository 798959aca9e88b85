"""ONNX models for named sizes, with the shape arithmetic that exporters write."""

import functools

import numpy as np
from onnx.helper import make_node

from support import onnx_models, references
from support.onnx_models import normal


class Graph:
    """`graph.Relu(x)` adds a node. Inputs that are no names become weights."""

    def __init__(self):
        self.nodes, self.weights = [], {}

    def __getattr__(self, op):
        def add(*inputs, count=1, **attrs):
            name = f"{op}{len(self.nodes)}"
            outputs = [f"{name}_{at}" for at in range(count)]
            self.nodes.append(make_node(op, list(map(self._name, inputs)), outputs, name, **attrs))
            return outputs if count > 1 else outputs[0]

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        self.weights[f"w{len(self.weights)}"] = array.astype("f") if array.dtype == "d" else array
        return f"w{len(self.weights) - 1}"

    def conv(self, x, channels, out, side=3, **attrs):
        weight = normal(out, channels, side, side, seed=len(self.nodes)) / (side * channels**0.5)
        pads = {} if "auto_pad" in attrs else {"pads": [side // 2] * 4}
        return self.Relu(self.Conv(x, weight, normal(out), **pads | attrs))

    def size(self, x, axis):
        """As a vector of one element."""
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), [0])

    def model(self, inputs, *outputs):
        declared = {name: [f"{name}{at}" for at in range(rank)] for name, rank in inputs.items()}
        return onnx_models.model(self.nodes, declared, outputs, self.weights)


SHAPES = {"x": ("n", 3, "h=24<=500", "w=32")}


@functools.cache
def skipping():
    """A small U-Net, which needs multiples of 4, and a classifier on its middle."""
    g = Graph()
    top = g.conv("x", 3, 16)
    middle = g.conv(g.MaxPool(top, kernel_shape=[2, 2], strides=[2, 2]), 16, 16)
    low = g.conv(g.AveragePool(middle, kernel_shape=[2, 2], strides=[2, 2]), 16, 16, 1)
    up = g.Add(g.Resize(low, "", [1.0, 1.0, 2.0, 2.0], mode="nearest"), middle)
    up = g.ConvTranspose(up, normal(16, 8, 2, 2) / 4, strides=[2, 2])
    image = g.conv(g.Concat(top, up, axis=1), 24, 2, 1)
    return g.model({"x": 4}, image, g.Gemm(g.Flatten(g.GlobalAveragePool(low)), normal(16, 5)))


def check_skipping(run, *shapes):
    for shape in shapes:
        x = normal(*shape)
        references.assert_match(run(x), references.onnx_runtime(skipping(), x), 1e-4)
