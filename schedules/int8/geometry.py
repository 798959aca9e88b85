"""Any product with constant weights, as sliding windows over an NHWC image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Conv2D, Dense


@dataclass(frozen=True)
class Geometry:
    """`conv` is never transposed. Each of its groups, and each phase of those, is a part.

    A transposed convolution of stride s has s * s phases. Each is a plain convolution with every
    s-th tap, which makes every s-th output. Pixels that have no neighbours are one long column.
    """

    conv: Conv2D
    #: The layer that it stands for, if that is transposed.
    spread: Conv2D | None = None

    @classmethod
    def of(cls, layer: Conv2D | Dense) -> "Geometry":
        if isinstance(layer, Dense):
            rows = math.prod(layer.shape[:-1])
            return cls(Conv2D((1, layer.shape[-1], rows, 1), layer.out_channels, (1, 1)))
        batch, channels, height, width = layer.shape
        if layer.transposed:
            taps = tuple(-(-k // s) for k, s in zip(layer.window, layer.strides, strict=True))
            (top, bottom), (left, right) = (_phase_padding(layer, axis) for axis in (0, 1))
            plain = Conv2D(layer.shape, layer.out_channels, taps, groups=layer.groups)
            return cls(replace(plain, padding=(top, left, bottom, right)), layer)
        if layer.kernel == layer.strides == (1, 1) and is_unpadded(layer.padding):
            return cls(replace(layer, shape=(1, channels, batch * height * width, 1)))
        if height == layer.kernel[0] == layer.out_shape[2] == 1 and layer.padding[0] == 0:
            # Tasks are bands of rows, so one long row is turned into a column.
            turned = (each[::-1] for each in (layer.kernel, layer.strides, layer.dilation))
            kernel, strides, dilation = turned
            padding, shape = (layer.padding[1], 0, layer.padding[3], 0), (batch, channels, width, 1)
            return cls(
                Conv2D(shape, layer.out_channels, kernel, strides, padding, dilation, layer.groups)
            )
        return cls(layer)

    @property
    def is_open(self) -> bool:
        """Whether bands must be cut at run time. An open batch only counts them."""
        return is_open(self.conv.shape[2:])

    @property
    def phases(self) -> int:
        return math.prod(self.spread.strides) if self.spread else 1

    @property
    def parts(self) -> int:
        return self.conv.groups * self.phases

    @property
    def depth(self) -> int:
        """The input channels of a part."""
        return self.conv.in_channels // self.conv.groups

    @property
    def channels(self) -> int:
        """The output channels of a part."""
        return self.conv.out_channels // self.conv.groups

    @property
    def runs(self) -> tuple[int, int, int]:
        """A window as rows of runs of adjacent terms: the rows, the runs in each, their length."""
        rows, columns = self.conv.kernel
        if self.conv.dilation[1] == 1:
            return rows, 1, columns * self.depth
        return rows, columns, self.depth

    @property
    def gaps(self) -> tuple[int, ...]:
        """Along each axis, the step between the pixels that any window reads."""
        conv = self.conv
        lone = [k == 1 and is_unpadded(conv.padding[axis::2]) for axis, k in enumerate(conv.kernel)]
        return tuple(stride if it else 1 for it, stride in zip(lone, conv.strides, strict=True))

    def span(self, axis: int, outputs: int) -> int:
        """The staged pixels that so many adjacent outputs read."""
        return (outputs - 1) * self.conv.strides[axis] // self.gaps[axis] + self.conv.window[axis]

    def by_parts(self, weight: np.ndarray) -> np.ndarray:
        """The layer's weights as (group, phase, channel, *runs)."""
        if layer := self.spread:
            (rows, columns), (down, across) = self.conv.kernel, layer.strides
            full = np.zeros((*weight.shape[:2], rows * down, columns * across), weight.dtype)
            (high, wide), (skip, hop) = layer.window, layer.dilation
            full[:, :, :high:skip, :wide:hop] = weight
            split = full.reshape(*weight.shape[:2], rows, down, columns, across)
            weight = split[:, :, ::-1, :, ::-1].transpose(0, 3, 5, 2, 4, 1)
        else:
            weight = np.moveaxis(weight, 1, -1)
        return weight.reshape(self.conv.groups, self.channels, self.phases, *self.runs).swapaxes(
            1, 2
        )


def is_unpadded(padding: Sequence[int]) -> bool:
    """Surely so: SAME padding depends on an open size."""
    return set(padding) == {0}


def _phase_padding(layer: Conv2D, axis: int) -> tuple[int, int]:
    """For windows from the one that makes the first output to the one that makes the last."""
    stride, before = layer.strides[axis], layer.padding[axis]
    first, last = before // stride, (before + layer.out_shape[2 + axis] - 1) // stride
    return -(-layer.window[axis] // stride) - 1 - first, last + 1 - layer.shape[2 + axis]
