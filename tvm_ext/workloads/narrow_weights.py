"""Float32 layers whose weights stay bytes, or half bytes, until the kernel multiplies with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tvm_ext.workloads.base import WEIGHT, Operand, Workload, describe
from tvm_ext.workloads.conv2d import Conv2D
from tvm_ext.workloads.epilogue import Epilogue
from tvm_ext.workloads.simple import Dense


@dataclass(frozen=True)
class _Narrow(Workload):
    """It gives what `layer` does, from narrower weights."""

    layer: Conv2D | Dense

    @property
    def outputs(self) -> Sequence[Operand]:
        return self.layer.outputs

    @property
    def flops(self) -> int:
        return self.layer.flops


@dataclass(frozen=True)
class NarrowConv2D(_Narrow):
    """`layer` with int8 weights. Their scales are a step of the epilogue."""

    op: ClassVar[str] = "narrow_conv2d"

    layer: Conv2D
    epilogue: Epilogue = ()

    @property
    def in_floats(self) -> Conv2D:
        return replace(self.layer, epilogue=self.epilogue)

    @property
    def inputs(self) -> Sequence[Operand]:
        return [self.layer.inputs[0], Operand("weight", self.layer.weight_shape, WEIGHT, "int8")]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return self.layer.reference(*arrays)

    def __str__(self) -> str:
        return f"{self.in_floats}, 8-bit weights"


@dataclass(frozen=True)
class NarrowDense(_Narrow):
    """`layer` with the weights (weight - zero) * scale, which hold for `block` adjacent terms."""

    op: ClassVar[str] = "narrow_dense"

    layer: Dense
    #: 4 or 8.
    bits: int
    block: int
    has_zero: bool = False
    epilogue: Epilogue = ()

    @property
    def inputs(self) -> Sequence[Operand]:
        channels, depth = self.layer.weight_shape
        blocks, most = (channels, depth // self.block), 2 ** (self.bits - 1)
        scale = 1 / (most * depth**0.5)
        return [
            self.layer.inputs[0],
            Operand("weight", (channels, depth), WEIGHT, "int8", span=(-most, most - 1)),
            Operand("scale", blocks, WEIGHT, span=(scale, 2 * scale)),
            *[Operand("zero", blocks, WEIGHT, "int8", span=(-3, 3))] * self.has_zero,
        ]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, weight, *by_block = arrays
        scale, *zero = (each.repeat(self.block, 1) for each in by_block)
        return self.layer.reference(x, (weight - sum(zero)) * scale)

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block}" * (self.block < self.layer.shape[-1])
        return f"{self.layer}{describe(self)}, {self.bits}-bit weights{blocks}"
