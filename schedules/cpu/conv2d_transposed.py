"""Transposed convolution, as an ordinary one. There are two ways to get there.

By phases: outputs whose positions agree modulo the stride use the same few taps, so each phase is
a small convolution of the input itself. They run as one, side by side in the channels, and are
then interleaved. By spreading: zeros go between the input's pixels, which costs stride² times the
arithmetic but suits any grouping.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import pad_axis
from tvm_ext.schedules.cpu import conv2d_depthwise as depthwise
from tvm_ext.schedules.cpu import conv2d_direct as direct
from tvm_ext.schedules.cpu import direct_tiling, loops
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.workloads import Conv2D

VERSION = 1


def has_even_phases(conv: Conv2D) -> bool:
    """Whether all phases have equally many taps. If not, zero weights make up the difference."""
    return all(size % stride == 0 for size, stride in zip(conv.kernel, conv.strides, strict=True))


def _ordinary(conv: Conv2D, before: list[int], out_size: list[int]) -> Conv2D:
    """A stride-1 convolution with `before` as its top and left padding, and the given result."""
    bare = replace(conv, transposed=False, strides=(1, 1))
    after = [
        out_size[axis] + bare.window[axis] - 1 - bare.shape[2 + axis] - before[axis]
        for axis in (0, 1)
    ]
    return replace(bare, padding=(*before, *after))


def _phase_conv(conv: Conv2D, lanes: int) -> Conv2D:
    """The convolution whose pixel q, in phase p, is position q * stride + p of the full result."""
    taps = tuple(ceil_div(conv.kernel[axis], conv.strides[axis]) for axis in (0, 1))
    first = [conv.padding[axis] // conv.strides[axis] for axis in (0, 1)]
    last = [(conv.padding[a] + conv.out_shape[2 + a] - 1) // conv.strides[a] for a in (0, 1)]
    channels = ceil_div(conv.out_channels, lanes) * lanes * conv.strides[0] * conv.strides[1]
    return _ordinary(
        replace(conv, out_channels=channels, kernel=(taps[0], taps[1]), epilogue=()),
        before=[taps[axis] - 1 - first[axis] for axis in (0, 1)],
        out_size=[last[axis] - first[axis] + 1 for axis in (0, 1)],
    )


def pack_phases(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights with output channels ordered (block, phase_y, phase_x, lane)."""
    lanes, (stride_y, stride_x) = cfg.hardware.lanes, conv.strides
    inner = _phase_conv(conv, lanes)
    weight = pad_axis(pad_axis(pad_axis(weight, 0, lanes), 2, stride_y), 3, stride_x)
    split = weight.reshape(
        -1, lanes, conv.weight_shape[1], inner.kernel[0], stride_y, inner.kernel[1], stride_x
    )
    phased = split.transpose(0, 4, 6, 1, 2, 3, 5).reshape(*inner.weight_shape)
    tiling = direct_tiling.choose(cfg, inner)
    return direct.pack_for(cfg.hardware, inner, tiling, np.flip(np.flip(phased, 2), 3))


def compute_phases(
    cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The stage "phases", and "out", which interleaves them."""
    cpu, (stride_y, stride_x) = cfg.hardware, conv.strides
    inner = _phase_conv(conv, cpu.lanes)
    phases = direct.compute_for(
        cpu, inner, direct_tiling.choose(cfg, inner), data, weight, name="phases"
    )

    def interleave(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        y, x = row + conv.padding[0] % stride_y, col + conv.padding[1] % stride_x
        phase = (block * stride_y + y % stride_y) * stride_x + x % stride_x
        value = phases[image, phase, y // stride_y, x // stride_x, lane]
        at = (image, block, row, col, lane)
        return epilogue.apply(conv.epilogue, value, operands, at, block * cpu.lanes + lane)

    batch, channels, *size = conv.out_shape
    return te.compute((batch, ceil_div(channels, cpu.lanes), *size, cpu.lanes), interleave, "out")


def schedule_phases(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """The direct schedule, then a threaded copy."""
    inner = _phase_conv(conv, cfg.hardware.lanes)
    direct.schedule_for(sch, cfg.hardware, inner, direct_tiling.choose(cfg, inner), name="phases")
    _schedule_copy(sch, "out")


def _spread_conv(conv: Conv2D) -> Conv2D:
    size = [(conv.shape[2 + axis] - 1) * conv.strides[axis] + 1 for axis in (0, 1)]
    before = [conv.window[axis] - 1 - conv.padding[axis] for axis in (0, 1)]
    return _ordinary(
        replace(conv, shape=(*conv.shape[:2], *size)), before, list(conv.out_shape[2:])
    )


class _Template(NamedTuple):
    pack: Callable[[Config, Conv2D, np.ndarray], np.ndarray]
    compute: Callable[..., te.Tensor]
    schedule: Callable[[Config, Conv2D, s_tir.Schedule], None]


def _template(cfg: Config, conv: Conv2D) -> _Template:
    if direct.applies(cfg.hardware, conv):
        return _Template(direct.pack, direct.compute, direct.schedule)
    return _Template(depthwise.pack, depthwise.compute, depthwise.schedule)


def pack_spread(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights, turned by half a circle."""
    return _template(cfg, conv).pack(cfg, _spread_conv(conv), np.flip(np.flip(weight, 2), 3))


def compute_spread(cfg: Config, conv: Conv2D, data: te.Tensor, *rest: te.Tensor) -> te.Tensor:
    """The stage "spread", then an ordinary convolution of it."""
    inner, (stride_y, stride_x) = _spread_conv(conv), conv.strides

    def element(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        value = data[image, block, row // stride_y, col // stride_x, lane]
        on_grid = tirx.all(row % stride_y == 0, col % stride_x == 0)
        return tirx.if_then_else(on_grid, value, tirx.const(0, "float32"))

    spread = te.compute((*data.shape[:2], *inner.shape[2:], data.shape[4]), element, "spread")
    return _template(cfg, conv).compute(cfg, inner, spread, *rest)


def schedule_spread(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """A threaded copy, then the ordinary convolution's schedule."""
    _template(cfg, conv).schedule(cfg, _spread_conv(conv), sch)
    _schedule_copy(sch, "spread")


def _schedule_copy(sch: s_tir.Schedule, name: str) -> None:
    *outer, col, lane = sch.get_loops(name)
    vectors = math.prod(loops.planned(sch, loop) for loop in (*outer, col))
    loops.spread(sch, outer, 2 * vectors)
    sch.vectorize(lane)
