"""Two-dimensional convolution, plain or transposed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_ext.workloads import windows
from tvm_ext.workloads.base import WEIGHT, Operand, Workload, describe, text
from tvm_ext.workloads.epilogue import Epilogue


@dataclass(frozen=True)
class Conv2D(Workload):
    """A convolution of an NCHW `shape`; `padding` is (top, left, bottom, right).

    The weights are (out_channels, in_channels / groups, height, width), transposed or not. A
    transposed convolution crops `padding` from its full result; a negative amount extends it.
    """

    op: ClassVar[str] = "conv2d"

    shape: tuple[int, ...]
    out_channels: int
    kernel: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    transposed: bool = False
    #: False when the weights arrive at run time, so that packing them is paid on every run.
    constant_weights: bool = True
    epilogue: Epilogue = ()

    @property
    def in_channels(self) -> int:
        """Input channels of all groups together."""
        return self.shape[1]

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape of the weights before any transform."""
        return (self.out_channels, self.in_channels // self.groups, *self.kernel)

    @property
    def window(self) -> tuple[int, ...]:
        """The height and width that the dilated kernel spans."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The NCHW shape of the result."""
        sizes = []
        for axis, size in enumerate(self.shape[2:]):
            pad, stride = self.padding[axis] + self.padding[axis + 2], self.strides[axis]
            if self.transposed:
                sizes.append((size - 1) * stride + self.window[axis] - pad)
            else:
                sizes.append((size + pad - self.window[axis]) // stride + 1)
        return (self.shape[0], self.out_channels, *sizes)

    @property
    def flops(self) -> int:
        """The multiplications and additions of the direct algorithm."""
        pixels = math.prod((self.shape if self.transposed else self.out_shape)[2:])
        return 2 * self.shape[0] * pixels * math.prod(self.weight_shape)

    @property
    def inputs(self) -> Sequence[Operand]:
        return [
            Operand("data", self.shape),
            Operand("weight", self.weight_shape, WEIGHT, channel_axis=0),
        ]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.out_shape, channel_axis=1)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        (x, weight), window = arrays, (self.kernel, self.strides, self.dilation)
        if self.transposed:
            spans = zip(self.shape[2:], self.strides, self.window, strict=True)
            full = np.zeros((*self.out_shape[:2], *((n - 1) * step + k for n, step, k in spans)))
            for (row, col), view in windows.taps(full, self.shape[2:], *window):
                view += self._mixed(x, weight[:, :, row, col])
            return windows.padded(full, [-side for side in self.padding])
        sums, x = np.zeros(self.out_shape), windows.padded(x, self.padding)
        for (row, col), view in windows.taps(x, self.out_shape[2:], *window):
            sums += self._mixed(view, weight[:, :, row, col])
        return sums

    def _mixed(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        batch, _, height, width = x.shape
        matrices = np.ascontiguousarray(weights).reshape(self.groups, -1, weights.shape[1])
        mixed = matrices @ x.reshape(batch, self.groups, -1, height * width)
        return mixed.reshape(batch, -1, height, width)

    def __str__(self) -> str:
        parts = [text(self.shape), f"-> {self.out_channels}"]
        for label, pair in (("k", self.kernel), ("s", self.strides), ("d", self.dilation)):
            if label == "k" or pair != (1, 1):
                parts.append(f"{label}{pair[0]}x{pair[1]}")
        if set(self.padding) != {0}:
            sides = self.padding if len(set(self.padding)) > 1 else self.padding[:1]
            parts.append("p" + ",".join(map(str, sides)))
        if self.groups > 1:
            parts.append(f"g{self.groups}")
        if self.transposed:
            parts.append("transposed")
        return " ".join(parts) + describe(self)


@dataclass(frozen=True)
class GatedConv2D(Conv2D):
    """A convolution of its data times a gate for each image and channel: squeeze-and-excite."""

    op: ClassVar[str] = "gated_conv2d"

    @property
    def inputs(self) -> Sequence[Operand]:
        return [*super().inputs, Operand("gate", (*self.shape[:2], 1, 1))]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return super().reference(arrays[0] * arrays[2], arrays[1])
