"""Small ONNX models in QDQ form, and their results from ONNX Runtime's unfused float kernels."""

import numpy as np
import onnxruntime
from onnx import helper

from support import onnx_models


class Builder:
    """Collects nodes. A tensor is its name; `rounded` puts one on a grid."""

    def __init__(self, dtype="uint8", seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs = [], {}, {}

    def constant(self, value, dtype=None):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value, dtype)
        return name

    def node(self, op, *inputs, **attributes):
        names = [it if isinstance(it, str) else self.constant(it) for it in inputs]
        self.nodes.append(
            helper.make_node(op, names, [name := f"t{len(self.nodes)}"], **attributes)
        )
        return name

    def grid(self, scale, zero=120):
        zero -= 128 * (self.dtype == "int8")
        return self.constant(scale, "float32"), self.constant(zero, self.dtype)

    def floats(self, *shape):
        self.inputs[name := f"x{len(self.inputs)}"] = self.rng.standard_normal(shape, "float32")
        return name

    def input(self, *shape, scale=0.021, zero=120):
        return self.rounded(self.floats(*shape), scale, zero)

    def quantized(self, x, scale=0.037, zero=120):
        return self.node("QuantizeLinear", x, *self.grid(scale, zero))

    def rounded(self, x, scale=0.037, zero=120):
        return self.node(
            "DequantizeLinear", self.quantized(x, scale, zero), *self.grid(scale, zero)
        )

    def weight(self, *shape, axis=0, zero=None):
        """Per channel, or else uint8 with one `zero`."""
        whole, scale = (
            self.rng.integers(-127, 128, shape),
            0.014 / (np.prod(shape) / shape[axis]) ** 0.5,
        )
        if zero is not None:
            given = (whole + 128).astype("uint8"), np.float32(scale), np.uint8(zero)
            return self.node("DequantizeLinear", *given)
        scales = (scale * self.rng.uniform(0.5, 1, shape[axis])).astype("float32")
        return self.node("DequantizeLinear", whole.astype("int8"), scales, axis=axis)

    def conv(self, x, *shape, op="Conv", zero=None, **attributes):
        axis = int(op == "ConvTranspose")
        bias = self.rng.standard_normal(shape[axis], "float32") / 4
        return self.node(op, x, self.weight(*shape, axis=axis, zero=zero), bias, **attributes)

    def model(self, *outputs):
        return onnx_models.model(self.nodes, self.inputs, outputs, self.constants, opset=21)

    def expected(self, *outputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(self.model(*outputs).SerializeToString(), options)
        return session.run(None, self.inputs)
