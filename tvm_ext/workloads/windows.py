"""Sliding windows in NumPy, for the references of convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tvm_ext.workloads.base import Shape


def taps(
    image: np.ndarray, size: Shape, kernel: Shape, strides: Shape, dilation: Shape
) -> Iterator[tuple[Shape, np.ndarray]]:
    """For each tap, its position and the view of `image` that it meets in `size` steps."""
    for tap in itertools.product(*map(range, kernel)):
        rows, cols = (
            slice(at * gap, at * gap + (count - 1) * stride + 1, stride)
            for at, gap, count, stride in zip(tap, dilation, size, strides, strict=True)
        )
        yield tap, image[..., rows, cols]


def padded(x: np.ndarray, padding: Sequence[int], value: float = 0) -> np.ndarray:
    """A negative amount crops."""
    top, left, bottom, right = padding
    widths = [(0, 0), (0, 0), (max(top, 0), max(bottom, 0)), (max(left, 0), max(right, 0))]
    x = np.pad(x, widths, constant_values=value)
    return x[..., max(-top, 0) : min(bottom, 0) or None, max(-left, 0) : min(right, 0) or None]
