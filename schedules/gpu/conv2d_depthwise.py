"""Convolutions whose lanes read different inputs: depthwise, and groups smaller than a block.

A work-item makes a short column of output vectors. Transposed and dilated ones are covered too.
"""

import math

import numpy as np
from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.conv2d_direct import blocked_weights
from tvm_ext.schedules.gpu.work_items import ceil_div
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Conv2D

VERSION = 1

_MAX_UNROLLED_TAPS = 25


def is_depthwise(conv: Conv2D) -> bool:
    """Whether each channel is a group of its own."""
    return conv.groups == conv.in_channels == conv.out_channels


def choose(cfg: Config, conv: Conv2D) -> int:
    """Define the knob, and return the rows of a work-item."""
    gpu, conv = work_items.gpu_of(cfg), typical(conv)
    vectors = math.prod(conv.out_shape) // gpu.lanes
    # Rows share their weights and most of their inputs, but only spare items can be given up.
    plenty = is_depthwise(conv) and vectors >= 2 * gpu.saturation and conv.out_shape[2] > 1
    return cfg.define_knob("rows", [1, 2, 4], 2 if plenty else 1)


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights as (block, tap_y, tap_x, input channel of the group, 1, lane)."""
    return blocked_weights(weight, cfg.hardware.lanes, 1)


def _source(conv: Conv2D, axis: int, out: Expr, tap: Expr) -> tuple[Expr, Expr]:
    """The input position that a tap of an output reads, and whether there is one."""
    stride, size = conv.strides[axis], conv.shape[2 + axis]
    shift = tap * conv.dilation[axis] - conv.padding[axis]
    if not conv.transposed:
        return out * stride + shift, work_items.within(out * stride + shift, size)
    at = out - shift
    return at // stride, tirx.all(at % stride == 0, work_items.within(at, size * stride))


def compute(
    cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The stages "sums" and "out"."""
    lanes, rows = cfg.hardware.lanes, choose(cfg, conv)
    batch, channels, height, width = conv.out_shape
    member = te.reduce_axis((0, conv.weight_shape[1]), "member")
    tap_y, tap_x = (te.reduce_axis((0, size), "tap") for size in conv.kernel)

    def term(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        (y, has_y), (x, has_x) = _source(conv, 0, row, tap_y), _source(conv, 1, col, tap_x)
        if is_depthwise(conv):
            value = data[image, block, y, x, lane]
        else:
            group = te.min(block * lanes + lane, channels - 1) // (channels // conv.groups)
            channel = group * conv.weight_shape[1] + member
            value = data[image, channel // lanes, y, x, channel % lanes]
        value = tirx.if_then_else(tirx.all(has_y, has_x), value, work_items.ZERO)
        return te.sum(value * weight[block, tap_y, tap_x, member, 0, lane], [member, tap_y, tap_x])

    blocks = ceil_div(channels, lanes)
    sums = te.compute((batch, blocks, ceil_div(height, rows) * rows, width, lanes), term, "sums")

    def finish(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        at = (image, block, row, col, lane)
        return epilogue.apply(conv.epilogue, sums[at], operands, at, block * lanes + lane)

    return te.compute((batch, blocks, height, width, lanes), finish, "out")


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """Neighbouring items take neighbouring columns."""
    image, block, row, col, lane = sch.get_loops("out")
    band, row = sch.split(row, [None, choose(cfg, conv)])
    sch.reorder(band, col, row)
    work_items.flatten(sch, [row, lane])
    *_, row, own_col, lane, member, tap_y, tap_x = work_items.place(sch, "sums", col)
    sch.reorder(own_col, member, tap_y, tap_x, row, lane)
    if is_depthwise(conv):
        taps = [tap_y, tap_x] if math.prod(conv.kernel) <= _MAX_UNROLLED_TAPS else []
        work_items.flatten(sch, [*taps, row, lane])
    else:
        sch.unroll(row)
        sch.unroll(lane)
    work_items.spread(cfg, sch, [image, block, band, col])
    sch.decompose_reduction("sums", member)
