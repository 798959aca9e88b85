"""Layers on 8-bit tensors, other than the products. Scales and zero points are inputs.

So layers that differ only in their calibration share a kernel, and a tuning record.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from tvm_ext.workloads.base import PLAIN, Operand, Shape, Workload, text
from tvm_ext.workloads.resize import Resize
from tvm_ext.workloads.simple import Pool2D, Softmax

BYTES = ("int8", "uint8")


def bounds(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def zero_point(name: str, dtype: str = "") -> Operand:
    return Operand(name, (1,), PLAIN, dtype)


def factors(count: int, least: float, most: float) -> Operand:
    """Ratios of scales, which turn the inputs' steps into the output's."""
    return Operand("factors", (count,), PLAIN, "float32", span=(least, most))


@dataclass(frozen=True)
class Requantized(Workload):
    """A layer that rounds its result to steps, ties to even, and adds the input `out_zero`."""

    out_dtype: str = field(default="uint8", kw_only=True)
    #: The least and the most result, if an activation allows less than `out_dtype` does.
    limits: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def out_zero(self) -> Operand:
        return zero_point("out_zero", self.out_dtype)

    @property
    def tolerance(self) -> float:
        """One step, where the largest result is at least half of what an int8 holds."""
        return 1 / 64 if self.out_dtype in BYTES else super().tolerance

    def rounded(self, steps: np.ndarray, out_zero: np.ndarray) -> np.ndarray:
        low, high = self.limits or bounds(self.out_dtype)
        return np.clip(np.rint(steps) + out_zero, low, high)

    def _described(self, what: object) -> str:
        limits = f" in {self.limits[0]}..{self.limits[1]}" if self.limits else ""
        types = self.dtype + f" -> {self.out_dtype}" * (self.dtype != self.out_dtype)
        return f"{what} {types}{limits}"


@dataclass(frozen=True)
class QRescale(Requantized):
    """The same numbers on another grid. With `limits` it is a relu or a clip."""

    op: ClassVar[str] = "qrescale"

    shape: Shape
    #: Whether the tensor is an image, which integer layers keep as NHWC.
    is_image: bool = False

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape), zero_point("zero"), factors(1, 0.5, 2), self.out_zero]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.shape, dtype=self.out_dtype)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, zero, factor, out_zero = arrays
        return self.rounded((x - zero).astype("float32") * factor.astype("float32"), out_zero)

    def __str__(self) -> str:
        return self._described(text(self.shape))


@dataclass(frozen=True)
class QBinary(Requantized):
    """The "add" or "multiply" of the data and another tensor, which broadcasts to its shape.

    A sum has a factor for each side, and a product one. `other_dtype` may be float32.
    An "affine" is a product plus the input `shift`, in steps, as a batch norm is.
    """

    op: ClassVar[str] = "qbinary"

    kind: str
    shape: Shape
    other_shape: Shape
    other_dtype: str
    is_image: bool = False

    @property
    def inputs(self) -> Sequence[Operand]:
        return [
            Operand("data", self.shape),
            Operand("other", self.other_shape, dtype=self.other_dtype),
            zero_point("zero"),
            zero_point("other_zero", self.other_dtype),
            factors(2, 0.4, 1.2) if self.kind == "add" else factors(1, 0.01, 0.02),
            self.out_zero,
            *[Operand("shift", self.other_shape, dtype="float32")] * (self.kind == "affine"),
        ]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.shape, dtype=self.out_dtype)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, y, zero, other_zero, factor, out_zero, *shift = arrays
        x, y = (x - zero) * factor[0], y - other_zero
        steps = x + y * factor[1] if self.kind == "add" else x * y + sum(shift)
        return self.rounded(steps, out_zero)

    def __str__(self) -> str:
        return self._described(f"{self.kind} {text(self.shape)}, {text(self.other_shape)}")


@dataclass(frozen=True)
class QTable(Workload):
    """Any function of one byte. The table is in the order of the bytes as unsigned numbers."""

    op: ClassVar[str] = "qtable"

    shape: Shape
    out_dtype: str
    is_image: bool = False

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape), Operand("table", (256,), PLAIN, self.out_dtype)]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.shape, dtype=self.out_dtype)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return arrays[1][arrays[0] % 256]


@dataclass(frozen=True)
class QConcat(Workload):
    """Tensors on one grid, joined along a non-negative `axis`."""

    op: ClassVar[str] = "qconcat"

    shapes: tuple[Shape, ...]
    axis: int
    is_image: bool = False

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand(f"part{number}", shape) for number, shape in enumerate(self.shapes)]

    @property
    def outputs(self) -> Sequence[Operand]:
        shape = list(self.shapes[0])
        shape[self.axis] = sum(each[self.axis] for each in self.shapes)
        return [Operand("out", tuple(shape))]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class _Mixing(Requantized):
    """A `layer` whose results are weighted means of its inputs, or else just some of them.

    One that only picks inputs keeps their grid, and reads nothing but the data.
    """

    layer: Pool2D | Resize

    @property
    def picks(self) -> bool:
        layer = self.layer
        return layer.kind == "max" if isinstance(layer, Pool2D) else layer.mode == "nearest"

    @property
    def inputs(self) -> Sequence[Operand]:
        grids = [] if self.picks else [zero_point("zero"), factors(1, 1, 2), self.out_zero]
        return [Operand("data", self.layer.shape), *grids]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.layer.out_shape, dtype=self.out_dtype)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        if self.picks:
            return self.layer.reference(arrays[0])
        x, zero, factor, out_zero = arrays
        return self.rounded(self.layer.reference(x - zero) * factor, out_zero)

    def __str__(self) -> str:
        return self._described(self.layer)


@dataclass(frozen=True)
class QPool2D(_Mixing):
    """Pooling, or the mean of an image."""

    op: ClassVar[str] = "qpool2d"

    layer: Pool2D


@dataclass(frozen=True)
class QResize(_Mixing):
    """A resize of an image's height and width."""

    op: ClassVar[str] = "qresize"

    layer: Resize


@dataclass(frozen=True)
class QSoftmax(Requantized):
    """Along the last axis. The factors are the input's scale, and one over the output's."""

    op: ClassVar[str] = "qsoftmax"

    shape: Shape
    log: bool = False

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape), factors(2, 0.05, 256), self.out_zero]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.shape, dtype=self.out_dtype)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x, factor, out_zero = arrays
        softmax = Softmax(self.shape, len(self.shape) - 1, self.log)
        return self.rounded(softmax.reference(x * factor[0]) * factor[1], out_zero)

    def __str__(self) -> str:
        return self._described(text(self.shape) + " log" * self.log)
