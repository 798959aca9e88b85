"""Builds an ONNX graph layer by layer."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_ext.zoo.weights import Shape, Weights

# A rectifier halves the mean square of its input; weights of this gain restore it.
RECTIFIED = math.sqrt(2)


class Value(NamedTuple):
    """A tensor of the graph."""

    name: str
    channels: int


class Graph:
    """The nodes and initializers so far."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def input(self, channels: int) -> Value:
        return Value("x", channels)

    def node(self, op: str, data: Value, *others: str, name: str = "", **attrs: Any) -> Value:
        """Any operator that keeps the channel count."""
        name = name or f"{op.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, [data.name, *others], [name], name, **attrs))
        return Value(name, data.channels)

    def constant(self, value: np.ndarray, name: str = "") -> str:
        name = name or f"constant{len(self._initializers)}"
        self._initializers.append(numpy_helper.from_array(value, name))
        return name

    def conv(
        self,
        name: str,
        data: Value,
        channels: int,
        kernel: int,
        stride: int = 1,
        *,
        groups: int = 1,
        bias: bool = False,
        gain: float = RECTIFIED,
        padded: bool = True,
    ) -> Value:
        """A convolution, padded by half its kernel."""
        shape = (channels, data.channels // groups, kernel, kernel)
        weights = [self.weight(f"{name}.weight", shape, 0, gain / math.sqrt(math.prod(shape[1:])))]
        if bias:
            weights.append(self.weight(f"{name}.bias", (channels,), 0, 0.05))
        pads = [kernel // 2 * padded] * 4
        geometry = {"kernel_shape": shape[2:], "strides": [stride] * 2, "pads": pads}
        out = self.node("Conv", data, *weights, name=name, group=groups, **geometry)
        return Value(out.name, channels)

    def batch_norm(self, name: str, data: Value, scale: float = 1.0) -> Value:
        statistics = {
            "weight": (scale, scale / 10),
            "bias": (0, 0.05),
            "running_mean": (0, 0.05),
            "running_var": (1, 0.1),
        }
        weights = [
            self.weight(f"{name}.{part}", (data.channels,), mean, spread)
            for part, (mean, spread) in statistics.items()
        ]
        return self.node("BatchNormalization", data, *weights, name=name)

    def layer_norm(self, name: str, data: Value) -> Value:
        """Along the last axis, which holds the channels."""
        scale = self.weight(f"{name}.weight", (data.channels,), 1, 0.1)
        bias = self.weight(f"{name}.bias", (data.channels,), 0, 0.05)
        return self.node("LayerNormalization", data, scale, bias, name=name)

    def linear(self, name: str, data: Value, channels: int) -> Value:
        """Along the last axis, which holds the channels."""
        weight = self.weight(f"{name}.weight", (data.channels, channels), 0, data.channels**-0.5)
        product = Value(self.node("MatMul", data, weight, name=name).name, channels)
        return self.node("Add", product, self.weight(f"{name}.bias", (channels,), 0, 0.05))

    def reshape(self, data: Value, *shape: int) -> Value:
        """A 0 keeps that axis."""
        return self.node("Reshape", data, self.constant(np.array(shape)))

    def classifier(self, name: str, data: Value, classes: int = 1000) -> Value:
        """Global average pooling, then a dense layer."""
        features = self.node("Flatten", self.node("GlobalAveragePool", data))
        weight = self.weight(f"{name}.weight", (classes, data.channels), 0, data.channels**-0.5)
        bias = self.weight(f"{name}.bias", (classes,), 0, 0.05)
        return Value(self.node("Gemm", features, weight, bias, name=name, transB=1).name, classes)

    def finish(
        self, name: str, shape: Shape, last: Value, dtype: str = "float32"
    ) -> onnx.ModelProto:
        """The model, whose output "y" is `last`, the value of the latest node."""
        assert self._nodes[-1].output[0] == last.name
        self._nodes[-1].output[0] = "y"
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        graph = helper.make_graph(
            self._nodes,
            name,
            [helper.make_tensor_value_info("x", kind, [int(n) for n in shape])],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
            self._initializers,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return onnx.shape_inference.infer_shapes(model)

    def weight(self, name: str, shape: Shape, mean: float, spread: float) -> str:
        return self.constant(self._weights(name, shape, mean, spread).astype(np.float32), name)
