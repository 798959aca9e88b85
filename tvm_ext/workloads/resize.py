"""Resize with the full meaning of ONNX's, reduced to a table of taps for each axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_ext.support.sizes import is_open
from tvm_ext.workloads.base import Operand, Workload, describe, text


@dataclass(frozen=True)
class Taps:
    """Along one axis, `out[i] = sum(weight[i, t] * data[index[i, t]] for t)`.

    Every index is in range. Where `outside[i]`, the result is the extrapolation value instead.
    """

    index: np.ndarray
    weight: np.ndarray
    outside: np.ndarray


@dataclass(frozen=True)
class Resize(Workload):
    """A resize of any axes. `scales` and `roi` have one entry for each axis of `shape`.

    A scale is kept beside its size because coordinates come from the scale, which differs from
    `out / in` wherever `in * scale` is not whole. `axes` and aspect-ratio policies are resolved
    into these fields on import. ONNX divides a coordinate by the scale; with `by_reciprocal` it is
    multiplied by 1 / scale, as in PyTorch and TFLite, which can move a tie of a nearest resize.
    A scale of 0 stands for `out / in`, which for an open size waits for run time.
    """

    op: ClassVar[str] = "resize"

    shape: tuple[int, ...]
    out_shape: tuple[int, ...]
    scales: tuple[float, ...]
    mode: str = "nearest"
    coordinate_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    roi: tuple[tuple[float, float], ...] = ()
    extrapolation_value: float = 0.0
    by_reciprocal: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes along which the output differs from the input."""
        return tuple(
            axis
            for axis, size in enumerate(self.shape)
            if size != self.out_shape[axis] or self._moves(axis)
        )

    def _moves(self, axis: int) -> bool:
        if is_open(self.shape[axis]):
            return self.scales[axis] not in (0, 1)
        return not np.array_equal(self._coordinates(axis), np.arange(self.shape[axis]))

    def is_open(self, axis: int) -> bool:
        """Whether the taps of `axis` must wait for run time."""
        return is_open((self.shape[axis], self.out_shape[axis]))

    def __post_init__(self) -> None:
        sides = enumerate(zip(self.scales, self.shape, self.out_shape, strict=False))
        scales = (it if it or self.is_open(at) else new / old for at, (it, old, new) in sides)
        object.__setattr__(self, "scales", tuple(scales))

    def taps(self, axis: int) -> Taps:
        """The table for one axis."""
        size = self.shape[axis]
        source = self._coordinates(axis)
        outside = np.zeros(source.shape, bool)
        if self.coordinate_mode == "tf_crop_and_resize":
            outside = (source < 0) | (source > size - 1)
        if self.mode == "nearest":
            index, weight = self._round(source)[:, None], np.ones((len(source), 1))
        else:
            index, weight = self._filter(source.astype(np.float64), axis)
        return Taps(
            np.clip(index, 0, size - 1).astype(np.int32), weight.astype(np.float32), outside
        )

    def _coordinates(self, axis: int) -> np.ndarray:
        """Where each output lies in the input.

        In float32, as the frameworks compute it: a tie must round the same way as theirs.
        """
        real = np.float32
        size, count, scale = self.shape[axis], self.out_shape[axis], real(self.scales[axis])
        out, half = np.arange(count, dtype=real), real(0.5)
        whole_axis = self.coordinate_mode != "tf_crop_and_resize" or self.roi[axis] == (0, 1)
        if size == count and scale == 1 and whole_axis:
            return out

        def unscaled(at: np.ndarray) -> np.ndarray:
            return at * real(1 / self.scales[axis]) if self.by_reciprocal else at / scale

        match self.coordinate_mode:
            case "half_pixel":
                return unscaled(out + half) - half
            case "half_pixel_symmetric":
                offset = real(size / 2) * (1 - real(count) / (scale * real(size)))
                return offset + unscaled(out + half) - half
            case "pytorch_half_pixel":
                return unscaled(out + half) - half if count > 1 else out
            case "tf_half_pixel_for_nn":
                return unscaled(out + half)
            case "asymmetric":
                return unscaled(out)
            case "align_corners":
                if count == 1:
                    return out
                last = real(count - 1)
                if self.by_reciprocal:
                    return out * (real(size - 1) / last)
                return out * real(size - 1) / last
            case "tf_crop_and_resize":
                start, end = map(real, self.roi[axis])
                if count == 1:
                    return out + half * (start + end) * real(size - 1)
                step = out * (end - start) * real(size - 1) / real(count - 1)
                return start * real(size - 1) + step
        raise ValueError(f"unknown coordinate mode {self.coordinate_mode}")

    def _round(self, source: np.ndarray) -> np.ndarray:
        exact = source.astype(np.float64)
        # ONNX Runtime still sees a tie that float32 missed by a little. The others do not.
        slack = 0.0 if self.by_reciprocal else 1e-6
        match self.nearest_mode:
            case "round_prefer_floor":
                return np.ceil(exact - 0.5 - slack)
            case "round_prefer_ceil":
                return np.floor(exact + 0.5 + slack)
            case "floor":
                return np.floor(exact)
            case "ceil":
                return np.ceil(exact)
        raise ValueError(f"unknown nearest mode {self.nearest_mode}")

    def _filter(self, source: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
        # Antialiasing stretches the filter over all the inputs that one output replaces.
        squeeze = min(self.scales[axis], 1.0) if self.antialias else 1.0
        reach = math.ceil({"linear": 1, "cubic": 2}[self.mode] / squeeze)
        index = np.floor(source)[:, None] + np.arange(1 - reach, reach + 1)
        distance = np.abs(index - source[:, None]) * squeeze
        if self.mode == "linear":
            weight = np.maximum(1 - distance, 0)
        else:
            near = ((self.cubic_a + 2) * distance - (self.cubic_a + 3)) * distance**2 + 1
            far = self.cubic_a * (distance - 1) * (distance - 2) ** 2
            weight = np.where(distance <= 1, near, np.where(distance < 2, far, 0))
        if self.exclude_outside:
            weight = weight * ((index >= 0) & (index < self.shape[axis]))
        total = weight.sum(axis=1, keepdims=True)
        return index, weight / np.where(total == 0, 1, total)

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape)]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.out_shape)]

    @property
    def tolerance(self) -> float:
        return 0 if self.mode == "nearest" else super().tolerance

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        (x,) = arrays
        for axis in self.axes:
            taps = self.taps(axis)
            mixed = (np.moveaxis(x, axis, -1)[..., taps.index] * taps.weight).sum(-1)
            x = np.moveaxis(np.where(taps.outside, self.extrapolation_value, mixed), -1, axis)
        return x

    def __str__(self) -> str:
        return f"{self.mode} {text(self.shape)} -> {text(self.out_shape)}{describe(self)}"
