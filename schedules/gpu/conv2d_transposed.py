"""Transposed convolution by phases, which multiplies no inserted zeros.

Outputs whose positions agree modulo the stride use the same few taps, so each such phase is a
small product of its own. A second kernel interleaves the phases and applies the epilogue.
"""

import math
from dataclasses import replace

import numpy as np
from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import conv2d_direct as direct
from tvm_ext.schedules.gpu import gemm, work_items
from tvm_ext.schedules.gpu.gemm_tiling import GemmShape
from tvm_ext.schedules.gpu.work_items import ceil_div
from tvm_ext.workloads import Conv2D

VERSION = 1


def applies(gpu: Gpu, conv: Conv2D) -> bool:
    """Whether the taps of a phase are neighbours, and blocks lie within groups."""
    return conv.dilation == (1, 1) and direct.applies(gpu, conv)


def _phase_size(conv: Conv2D, axis: int) -> int:
    stride = conv.strides[axis]
    return ceil_div(conv.out_shape[2 + axis] + conv.padding[axis] % stride, stride)


def _gemm(gpu: Gpu, conv: Conv2D) -> GemmShape:
    whole = direct.gemm_of(gpu, conv)
    return replace(
        whole,
        batch=conv.shape[0] * conv.groups * math.prod(conv.strides),
        pixels=_phase_size(conv, 0) * _phase_size(conv, 1),
        taps=tuple(map(ceil_div, conv.kernel, conv.strides)),
    )


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The direct template's weights, padded so that all phases have equally many taps."""
    for axis in (0, 1):
        weight = layouts.pad_axis(weight, 2 + axis, conv.strides[axis])
    return direct.pack(cfg, conv, weight)


def compute(
    cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The GEMM's stages, "phases" and "out"."""
    gpu = work_items.gpu_of(cfg)
    sizes, lanes, (stride_y, stride_x) = _gemm(gpu, conv), gpu.lanes, conv.strides
    count, width = stride_y * stride_x, _phase_size(conv, 1)

    def kernel_position(batch: Expr, tap_y: Expr, tap_x: Expr) -> tuple[Expr, Expr]:
        return batch % count // stride_x + tap_y * stride_y, batch % stride_x + tap_x * stride_x

    def read(
        batch: Expr, pixel: Expr, tap_y: Expr, tap_x: Expr, chunk: Expr, channel: Expr
    ) -> Expr:
        y = pixel // width + conv.padding[0] // stride_y - tap_y
        x = pixel % width + conv.padding[1] // stride_x - tap_x
        # A padded tap reads nothing, so that its zero weight cannot spread a NaN.
        real = zip(kernel_position(batch, tap_y, tap_x), conv.kernel, strict=True)
        inside = [work_items.within(y, conv.shape[2]), work_items.within(x, conv.shape[3])]
        image, group = batch // count // conv.groups, batch // count % conv.groups
        value = data[image, group * sizes.chunks + chunk, y, x, channel]
        value = tirx.if_then_else(
            tirx.all(*inside, *(a < b for a, b in real)), value, work_items.ZERO
        )
        return work_items.real_lanes(value, chunk * lanes + channel, conv.weight_shape[1], lanes)

    def factor(batch: Expr, block: Expr, tap_y: Expr, tap_x: Expr, *rest: Expr) -> Expr:
        column = batch // count % conv.groups * sizes.blocks + block
        return weight(column, *kernel_position(batch, tap_y, tap_x), *rest)

    total = gemm.sums(cfg, sizes, read, factor)
    phases = te.compute((sizes.batch, sizes.blocks, sizes.pixels, lanes), total, "phases")

    def interleave(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        y, x = row + conv.padding[0] % stride_y, col + conv.padding[1] % stride_x
        group = image * conv.groups + block // sizes.blocks
        batch = group * count + y % stride_y * stride_x + x % stride_x
        value = phases[batch, block % sizes.blocks, y // stride_y * width + x // stride_x, lane]
        at = (image, block, row, col, lane)
        return epilogue.apply(conv.epilogue, value, operands, at, block * lanes + lane)

    shape = layouts.physical_shape(conv.out_shape, layouts.BLOCKED, lanes)
    return te.compute(shape, interleave, "out")


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """The GEMM's schedule, then a work-item for each output vector."""
    gemm.schedule(cfg, _gemm(work_items.gpu_of(cfg), conv), sch, sch.get_loops("phases"))
    work_items.elementwise(cfg, sch, "out")
