"""Groups of any width on the register tile: each is widened to whole vectors.

The direct or the pointwise template computes the widened convolution. The stage "merged" then
blends each block of the result from its groups, and applies the epilogue.

In a group widened to `n` channels, output channel `c` has the place `c % n`. So it is in its final
lane already, and as no sum mixes groups, a NaN stays within its own.
"""

import math
from dataclasses import replace
from types import ModuleType

import numpy as np
from tvm import s_tir, te
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import conv2d_depthwise as depthwise
from tvm_ext.schedules.cpu import conv2d_direct as direct
from tvm_ext.schedules.cpu import conv2d_pointwise as pointwise
from tvm_ext.schedules.cpu import groups, loops
from tvm_ext.schedules.cpu.direct_tiling import out_blocks
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.workloads import Conv2D

VERSION = 1

#: Storing one vector of sums, and loading and blending it again, in FMA issue slots.
_MERGE_COST = 30
#: With a vector of inputs of its own for each product, loads set the pace.
_GATHERED_TAP_COST = 1.2
#: Storing one gathered vector and fetching it again, beside a slot for each of its groups.
_GATHER_COST = 3


def applies(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether groups of several channels end within vectors, and the weights are packed once."""
    is_ragged = not direct.applies(cpu, conv) and not depthwise.is_depthwise(conv)
    return is_ragged and conv.constant_weights


def beats_gathering(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether its idle lanes should cost less than giving each lane its own group's inputs."""
    members, taps = conv.weight_shape[1], math.prod(conv.kernel)
    gather = (_GATHER_COST + groups.most_in_a_block(conv, cpu.lanes)) * math.prod(conv.strides)
    gathering = out_blocks(cpu, conv) * members * (taps * _GATHERED_TAP_COST + gather)
    return out_blocks(cpu, _widened(cpu, conv)) * (members * taps + _MERGE_COST) < gathering


def _widened(cpu: Cpu, conv: Conv2D) -> Conv2D:
    width = ceil_div(groups.width(conv), cpu.lanes) * cpu.lanes
    return replace(conv, out_channels=conv.groups * width, epilogue=())


def _template(cpu: Cpu, wide: Conv2D) -> ModuleType:
    return pointwise if pointwise.applies(cpu, wide) else direct


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The widened weights, as their template packs them."""
    wide = _widened(cfg.hardware, conv)
    width, places = groups.width(conv), groups.width(wide)
    spread = np.zeros(wide.weight_shape, weight.dtype)
    channel = np.arange(conv.out_channels)
    spread[channel // width * places + channel % places] = weight
    return _template(cfg.hardware, wide).pack(cfg, wide, spread)


def compute(
    cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The stages of the widened convolution, and "merged"."""
    lanes, wide = cfg.hardware.lanes, _widened(cfg.hardware, conv)
    sums = _template(cfg.hardware, wide).compute(cfg, wide, data, weight)
    per_group = groups.width(wide) // lanes
    # The pointwise template cuts the image into rows of its own.
    shape = (sums.shape[0], out_blocks(cfg.hardware, conv), *sums.shape[2:])
    recut = [layouts.reshaped(each, shape) if len(each.shape) == 5 else each for each in operands]

    def merge(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        def of_group(group: Expr) -> Expr:
            return sums[image, group * per_group + block % per_group, row, col, lane]

        value = groups.blended(conv, lanes, block, lane, of_group)
        at = (image, block, row, col, lane)
        return epilogue.apply(conv.epilogue, value, recut, at, block * lanes + lane)

    return te.compute(shape, merge, "merged")


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """The template's own schedule, and then one pass over the result."""
    cpu, wide = cfg.hardware, _widened(cfg.hardware, conv)
    _template(cpu, wide).schedule(cfg, wide, sch)
    loops.last_pass(sch, "merged", loops.planned_work(conv.flops) / 2 / cpu.lanes)
