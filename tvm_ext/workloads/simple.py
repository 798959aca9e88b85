"""The workloads that need only a few fields: relu, softmax, pooling and dense."""

import math
from dataclasses import dataclass
from typing import ClassVar

from tvm_ext.workloads.epilogue import Epilogue, describe


def _text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Relu:
    """`max(x, 0)`, which keeps a NaN."""

    op: ClassVar[str] = "relu"

    shape: tuple[int, ...]

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.shape

    def __str__(self) -> str:
        return _text(self.shape)


@dataclass(frozen=True)
class Softmax:
    """Softmax, or its logarithm, along a non-negative `axis`."""

    op: ClassVar[str] = "softmax"

    shape: tuple[int, ...]
    axis: int
    log: bool = False

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.shape

    def __str__(self) -> str:
        return f"{_text(self.shape)} axis {self.axis}" + (" log" if self.log else "")


@dataclass(frozen=True)
class Pool2D:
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

    def __str__(self) -> str:
        return f"{self.kind} {_text(self.shape)} k{_text(self.kernel)} s{_text(self.strides)}"


@dataclass(frozen=True)
class Dense:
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

    def __str__(self) -> str:
        return f"{_text(self.shape)} -> {self.out_channels}{describe(self.epilogue)}"
