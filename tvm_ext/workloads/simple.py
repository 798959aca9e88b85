"""The workloads that need only a few fields: relu, softmax, pooling and dense."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from tvm_ext.workloads import windows
from tvm_ext.workloads.base import WEIGHT, Operand, Workload, describe, text
from tvm_ext.workloads.epilogue import Epilogue

if TYPE_CHECKING:
    from tvm import relax


@dataclass(frozen=True)
class Relu(Workload):
    """`max(x, 0)`, which keeps a NaN."""

    op: ClassVar[str] = "relu"

    shape: tuple[int, ...]

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.shape

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape)]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.out_shape)]

    @property
    def tolerance(self) -> float:
        return 0

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return np.maximum(arrays[0], 0)

    def __str__(self) -> str:
        return text(self.shape) + describe(self)


@dataclass(frozen=True)
class Softmax(Workload):
    """Softmax, or its logarithm, along a non-negative `axis`."""

    op: ClassVar[str] = "softmax"
    operators: ClassVar[tuple[str, ...]] = ("relax.nn.softmax", "relax.nn.log_softmax")

    shape: tuple[int, ...]
    axis: int
    log: bool = False

    @classmethod
    def from_call(cls, call: "relax.Call", *shapes: tuple[int, ...]) -> Self | None:
        (shape,), log = shapes, call.op.name == "relax.nn.log_softmax"
        return cls(shape, int(call.attrs.axis) % len(shape), log) if shape else None

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.shape

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape)]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.out_shape)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x = arrays[0] - arrays[0].max(self.axis, keepdims=True)
        x = x - np.log(np.exp(x).sum(self.axis, keepdims=True))
        return x if self.log else np.exp(x)

    def __str__(self) -> str:
        return f"{text(self.shape)} axis {self.axis}{' log' * self.log}{describe(self)}"


@dataclass(frozen=True)
class Pool2D(Workload):
    """The "max" or "avg" of windows of an NCHW `shape`; `padding` is (top, left, bottom, right).

    `out_size` is given because rounding it up lets the last window hang over the padding.
    """

    op: ClassVar[str] = "pool2d"

    shape: tuple[int, ...]
    kind: str
    kernel: tuple[int, ...]
    out_size: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)
    count_padding: bool = False

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The NCHW shape of the result."""
        return (*self.shape[:2], *self.out_size)

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape)]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.out_shape)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        border = 0 if self.count_padding and self.kind != "max" else np.nan
        x = windows.padded(arrays[0].astype("float64"), self.padding, border)
        window = (self.kernel, self.strides, self.dilation)
        overhang = [stride + size * gap for size, stride, gap in zip(*window, strict=True)]
        x = windows.padded(x, [0, 0, *overhang], np.nan)
        views = np.stack([view for _, view in windows.taps(x, self.out_size, *window)])
        return np.nanmax(views, 0) if self.kind == "max" else np.nanmean(views, 0)

    def __str__(self) -> str:
        window = f"k{text(self.kernel)} s{text(self.strides)}"
        return f"{self.kind} {text(self.shape)} {window}{describe(self)}"


@dataclass(frozen=True)
class Dense(Workload):
    """`data @ weight.T` over the last axis; the weights are (out_channels, shape[-1])."""

    op: ClassVar[str] = "dense"

    shape: tuple[int, ...]
    out_channels: int
    constant_weights: bool = True
    epilogue: Epilogue = ()

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the weights before any transform."""
        return (self.out_channels, self.shape[-1])

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return (*self.shape[:-1], self.out_channels)

    @property
    def flops(self) -> int:
        """The multiplications and additions."""
        return 2 * math.prod(self.shape) * self.out_channels

    @property
    def inputs(self) -> Sequence[Operand]:
        return [
            Operand("data", self.shape),
            Operand("weight", self.weight_shape, WEIGHT, channel_axis=0),
        ]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.out_shape, channel_axis=-1)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[0] @ arrays[1].T

    def __str__(self) -> str:
        return f"{text(self.shape)} -> {self.out_channels}{describe(self)}"
