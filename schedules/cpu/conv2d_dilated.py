"""A dilated convolution as Winograd's, on the images that every d-th pixel makes.

Those images lie side by side in a mosaic, so that small ones share tiles and patches. The transform
reads it in place. The stage "merged" interleaves their results, and applies the epilogue.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, te
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import BLOCKED, physical_shape
from tvm_ext.schedules.cpu import loops, padding, tiles
from tvm_ext.schedules.cpu.conv2d_winograd import Winograd
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Conv2D

VERSION = 1

#: What reads that hop over pixels add to the transform's cost.
_SCATTERED = 1.15


def _images(conv: Conv2D, axis: int) -> int:
    """How many of them the outputs read along an axis. A stride passes over the others."""
    return conv.dilation[axis] // conv.strides[axis]


def _pitch(conv: Conv2D, axis: int) -> int:
    """From one image of the mosaic to the next. Neighbours share a border if it is all zeros."""
    step, before = conv.dilation[axis], conv.padding[axis]
    length = tiles.ceil_div(conv.out_shape[2 + axis], _images(conv, axis)) + conv.kernel[axis] - 1
    shares = before >= step and (length - 1) * step >= before + conv.shape[2 + axis]
    return length - shares


def _in_mosaic(conv: Conv2D, axis: int, at: Expr) -> Expr:
    """Where a row (axis 0) or a column (axis 1) of the output lies."""
    return at % _images(conv, axis) * _pitch(conv, axis) + at // _images(conv, axis)


def _in_input(conv: Conv2D, axis: int, at: Expr) -> Expr:
    """Where one of the mosaic's lies in the padded input."""
    pitch, images = _pitch(conv, axis), _images(conv, axis)
    return at % pitch * conv.dilation[axis] + at // pitch % images * conv.strides[axis]


def _undilated(conv: Conv2D) -> Conv2D:
    sides = (
        max(_in_mosaic(conv, axis, at) for at in range(size)[-_images(conv, axis) :]) + taps
        for axis, (size, taps) in enumerate(zip(conv.out_shape[2:], conv.kernel, strict=True))
    )
    shape = (*conv.shape[:2], *sides)
    return replace(
        conv, shape=shape, strides=(1, 1), dilation=(1, 1), padding=(0, 0, 0, 0), epilogue=()
    )


@dataclass(frozen=True)
class Dilated:
    """The template around one of Winograd's."""

    inner: Winograd

    def applies(self, cpu: Cpu, conv: Conv2D) -> bool:
        is_uneven = any(np.remainder(conv.dilation, conv.strides))
        if conv.dilation == (1, 1) or is_uneven or is_open(conv):
            return False
        return self.inner.applies(cpu, _undilated(conv))

    def least_cost(self, cpu: Cpu, conv: Conv2D) -> float:
        vectors = math.prod(conv.out_shape) / cpu.lanes / cpu.cores
        inner = self.inner.least_cost(cpu, _undilated(conv))
        return inner * _SCATTERED + 2 * vectors * tiles.far_cost(cpu)

    def pack(self, cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
        return self.inner.pack(cfg, _undilated(conv), weight)

    def compute(
        self, cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
    ) -> te.Tensor:
        """The stage "sampled", Winograd's, and "merged"."""
        mosaic, lanes = _undilated(conv), cfg.hardware.lanes

        def sample(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
            at = _in_input(conv, 0, row), _in_input(conv, 1, col)
            return padding.bordered(conv, *at, lambda y, x: data[image, block, y, x, lane])

        sampled = te.compute(physical_shape(mosaic.shape, BLOCKED, lanes), sample, "sampled")
        sums = self.inner.compute(cfg, mosaic, sampled, weight)

        def merge(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
            value = sums[image, block, _in_mosaic(conv, 0, row), _in_mosaic(conv, 1, col), lane]
            at = (image, block, row, col, lane)
            return epilogue.apply(conv.epilogue, value, operands, at, block * lanes + lane)

        return te.compute(physical_shape(conv.out_shape, BLOCKED, lanes), merge, "merged")

    def schedule(self, cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
        sch.compute_inline("sampled")
        self.inner.schedule(cfg, _undilated(conv), sch)
        loops.last_pass(sch, "merged", conv.flops / 2 / cfg.hardware.lanes)
