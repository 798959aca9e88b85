"""Convolutions and matrix products of 8-bit tensors. Their sums are exact, in 32 bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tvm_ext.support.sizes import typical
from tvm_ext.workloads.base import PLAIN, WEIGHT, Operand
from tvm_ext.workloads.conv2d import Conv2D
from tvm_ext.workloads.epilogue import Epilogue
from tvm_ext.workloads.matmul import Matmul
from tvm_ext.workloads.quantized import BYTES, Requantized, factors, zero_point
from tvm_ext.workloads.simple import Dense

#: What `weight_bound` may be. Two products of the first fit 16 bits with any uint8, and two of the
#: second with any int8. The last needs a zero point to fit a byte.
WEIGHT_BOUNDS = (64, 127, 128, 255)


@dataclass(frozen=True)
class Product(Requantized):
    """(`layer` of data - zero and weight - weight_zero, + bias) * scale.

    The result is requantized, or is float32 and takes an epilogue, or is int32 and has no scale.
    What is known of the weights is stated here, since a kernel may rely on it.
    """

    layer: Conv2D | Dense
    #: No weight, less its zero point, is larger in magnitude.
    weight_bound: int = 128
    #: Whether the data's zero point is computed at run time.
    dynamic: bool = False
    epilogue: Epilogue = ()
    #: Whether that lies at the low end, as after a relu. Most bytes are then small; none has to be.
    rectified: bool = False

    @property
    def terms(self) -> int:
        """The products in one sum."""
        return math.prod(self.layer.weight_shape[1:])

    @property
    def has_weight_zero(self) -> bool:
        return self.weight_bound > 128

    @property
    def inputs(self) -> Sequence[Operand]:
        channels, most = (self.layer.out_channels,), min(self.weight_bound, 127)
        # With random inputs, results then spread over a byte's range.
        scale = 1 / (most * math.sqrt(self.terms))
        found = [
            Operand("data", self.layer.shape),
            Operand("weight", self.layer.weight_shape, WEIGHT, "int8", span=(-most, most)),
            Operand("bias", channels, WEIGHT, "int32", span=(-20 / scale, 20 / scale)),
            Operand("zero", (1,), PLAIN if self.dynamic else WEIGHT),
        ]
        if self.has_weight_zero:
            found.append(Operand("weight_zero", channels, WEIGHT, "int8", span=(-3, 3)))
        if self.out_dtype != "int32":
            found.append(Operand("scale", channels, WEIGHT, "float32", span=(scale, 2 * scale)))
        return [*found, self.out_zero] if self.out_dtype in BYTES else found

    @property
    def outputs(self) -> Sequence[Operand]:
        return [replace(self.layer.outputs[0], dtype=self.out_dtype)]

    @property
    def flops(self) -> int:
        return self.layer.flops

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        given = {each.name: array for each, array in zip(self.inputs, arrays, strict=True)}
        along = (-1, 1, 1) if isinstance(self.layer, Conv2D) else (-1,)
        weight = (given["weight"].T - given.get("weight_zero", 0)).T
        # Doubles hold these sums exactly, and NumPy multiplies them far faster than integers.
        x = (given["data"] - given["zero"]).astype("float64")
        sums = self.layer.reference(x, weight.astype("float64")) + given["bias"].reshape(along)
        if "scale" not in given:
            return sums
        steps = sums * given["scale"].reshape(along)
        return self.rounded(steps, given["out_zero"]) if "out_zero" in given else steps

    def __str__(self) -> str:
        steps = "".join(f" +{step.kind}" for step in self.epilogue)
        return self._described(f"{self.layer}{steps}")


@dataclass(frozen=True)
class QConv2D(Product):
    """A convolution, whose padding is the zero point."""

    op: ClassVar[str] = "qconv2d"

    layer: Conv2D


@dataclass(frozen=True)
class QDense(Product):
    """A product with constant weights."""

    op: ClassVar[str] = "qdense"

    layer: Dense


@dataclass(frozen=True)
class QMatmul(Requantized):
    """A product of two computed tensors. The result is as a `Product`'s, with one factor."""

    op: ClassVar[str] = "qmatmul"

    layer: Matmul
    other_dtype: str

    @property
    def inputs(self) -> Sequence[Operand]:
        left, right = (each.shape for each in self.layer.inputs)
        scale = 0.01 / math.sqrt(typical(self.layer.depth))
        return [
            Operand("data", left),
            Operand("other", right, dtype=self.other_dtype),
            zero_point("zero"),
            zero_point("other_zero", self.other_dtype),
            *[factors(1, scale, 2 * scale)] * (self.out_dtype != "int32"),
            *[self.out_zero] * (self.out_dtype in BYTES),
        ]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.layer.shape, dtype=self.out_dtype)]

    @property
    def flops(self) -> int:
        return self.layer.flops

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, y, zero, other_zero, *rest = arrays
        sums = self.layer.reference((x - zero).astype("float64"), y - other_zero)
        steps = sums * rest[0] if rest else sums
        return self.rounded(steps, rest[1]) if rest[1:] else steps

    def __str__(self) -> str:
        return self._described(self.layer)
