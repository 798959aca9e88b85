"""Stands in for an array of positions whose sizes are open, as far as strides can describe it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ext.support.sizes import NotStatic, Size
from tvm_ext.workloads.base import Shape
from tvm_ext.workloads.views import View


@dataclass(frozen=True)
class Strided:
    """Its methods are NumPy's. They raise `NotStatic` where NumPy might have to copy."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @classmethod
    def plain(cls, shape: Shape) -> "Strided":
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def transpose(self, axes: Sequence[int]) -> "Strided":
        shape, strides = (tuple(each[at] for at in axes) for each in (self.shape, self.strides))
        return Strided(shape, strides, self.offset)

    def reshape(self, shape: Shape) -> "Strided":
        runs, strides = _runs(self.shape, self.strides), []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs or runs[0][0] // size * size != runs[0][0]:
                raise NotStatic
            count, stride = runs.pop(0)
            strides.append(stride)
            runs[:0] = [(count // size, stride * size)] * (count != size)
        return Strided(shape, tuple(reversed(strides)), self.offset)

    def broadcast_to(self, shape: Shape) -> "Strided":
        own = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        return Strided(shape, (*[0] * (len(shape) - len(own)), *own), self.offset)

    def __getitem__(self, cuts: Sequence[slice]) -> "Strided":
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, cut in enumerate(cuts):
            if cut != slice(None):
                kept = range(int(shape[axis]))[cut]
                offset += kept.start * strides[axis]
                shape[axis], strides[axis] = len(kept), strides[axis] * kept.step
        return Strided(tuple(shape), tuple(strides), offset)

    def view(self, size: Size, stack: Shape) -> View:
        """As matrices that are broadcast to `stack`, within a tensor of `size`."""
        *outer, row, column = self.broadcast_to((*stack, *self.shape[-2:])).strides
        return View(size, self.offset, tuple(_runs(stack, outer)), row, column)


def _runs(shape: Shape, strides: Sequence[Size]) -> list[tuple[Size, Size]]:
    """The count and the stride of each run of axes that walk as one, the fastest first."""
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if runs and stride == math.prod(runs[-1]):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    return runs
