"""A first layer with a stride, as Winograd's convolution without one.

The pixels of each cell of stride × stride become the channels of one pixel. A 7×7 layer on three
channels with a stride of 2 is then a 4×4 layer on twelve.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layouts import BLOCKED, pad_axis, physical_shape
from tvm_ext.schedules.cpu import padding
from tvm_ext.schedules.cpu.conv2d_winograd import Winograd
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Conv2D

VERSION = 1

#: The copy is unrolled over the new channels.
_MOST_CHANNELS = 48
#: Copying one element with its tests for the border, in FMA issue slots.
_COPY_COST = 4


def _unstrided(conv: Conv2D) -> Conv2D:
    kernel = tuple(map(ceil_div, conv.kernel, conv.strides))
    sides = (size + taps - 1 for size, taps in zip(conv.out_shape[2:], kernel, strict=True))
    shape = (conv.shape[0], conv.in_channels * math.prod(conv.strides), *sides)
    return replace(conv, shape=shape, kernel=kernel, strides=(1, 1), padding=(0, 0, 0, 0))


@dataclass(frozen=True)
class ByPhases:
    """The template around one of Winograd's. Its input is plain."""

    inner: Winograd

    def applies(self, cpu: Cpu, conv: Conv2D) -> bool:
        if conv.strides == (1, 1) or conv.dilation != (1, 1) or conv.groups > 1:
            return False
        cells = _unstrided(conv)
        return cells.in_channels <= _MOST_CHANNELS and self.inner.applies(cpu, cells)

    def least_cost(self, cpu: Cpu, conv: Conv2D) -> float:
        cells = _unstrided(conv)
        copying = typical(math.prod(cells.shape)) * _COPY_COST / cpu.cores
        return self.inner.least_cost(cpu, cells) + copying

    def pack(self, cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
        """Taps that a phase lacks are zero."""
        cells, (down, across) = _unstrided(conv), conv.strides
        whole = pad_axis(pad_axis(weight, 2, down), 3, across)
        split = whole.reshape(*conv.weight_shape[:2], cells.kernel[0], down, -1, across)
        return self.inner.pack(
            cfg, cells, split.transpose(0, 1, 3, 5, 2, 4).reshape(cells.weight_shape)
        )

    def compute(self, cfg: Config, conv: Conv2D, data: te.Tensor, *rest: te.Tensor) -> te.Tensor:
        """The stage "phases", and Winograd's."""
        cells, (down, across), lanes = _unstrided(conv), conv.strides, cfg.hardware.lanes

        def element(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
            new = block * lanes + lane
            channel = te.min(new // (down * across), conv.in_channels - 1)
            at = row * down + new // across % down, col * across + new % across
            value = padding.bordered(conv, *at, lambda y, x: data[image, channel, y, x])
            return tirx.if_then_else(new < cells.in_channels, value, tirx.const(0, "float32"))

        phases = te.compute(physical_shape(cells.shape, BLOCKED, lanes), element, "phases")
        return self.inner.compute(cfg, cells, phases, *rest)

    def schedule(self, cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
        self.inner.schedule(cfg, _unstrided(conv), sch, copy="phases")
