"""A dilated convolution as Winograd's, on the images that every d-th pixel makes.

Those images are a batch, which the transform reads in place. The stage "merged" interleaves their
results, and applies the epilogue.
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


def _undilated(conv: Conv2D) -> Conv2D:
    axes = zip(conv.out_shape[2:], conv.dilation, conv.kernel, strict=True)
    sides = (tiles.ceil_div(size, step) + taps - 1 for size, step, taps in axes)
    shape = (conv.shape[0] * math.prod(conv.dilation), conv.in_channels, *sides)
    return replace(conv, shape=shape, dilation=(1, 1), padding=(0, 0, 0, 0), epilogue=())


@dataclass(frozen=True)
class Dilated:
    """The template around one of Winograd's."""

    inner: Winograd

    def applies(self, cpu: Cpu, conv: Conv2D) -> bool:
        if conv.dilation == (1, 1) or conv.strides != (1, 1) or is_open(conv):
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
        batch, (down, across), lanes = _undilated(conv), conv.dilation, cfg.hardware.lanes

        def sample(number: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
            image = number // (down * across)
            at = row * down + number // across % down, col * across + number % across
            return padding.bordered(conv, *at, lambda y, x: data[image, block, y, x, lane])

        sampled = te.compute(physical_shape(batch.shape, BLOCKED, lanes), sample, "sampled")
        sums = self.inner.compute(cfg, batch, sampled, weight)

        def merge(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
            number = (image * down + row % down) * across + col % across
            value = sums[number, block, row // down, col // across, lane]
            at = (image, block, row, col, lane)
            return epilogue.apply(conv.epilogue, value, operands, at, block * lanes + lane)

        return te.compute(physical_shape(conv.out_shape, BLOCKED, lanes), merge, "merged")

    def schedule(self, cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
        sch.compute_inline("sampled")
        self.inner.schedule(cfg, _undilated(conv), sch)
        loops.last_pass(sch, "merged", conv.flops / 2 / cfg.hardware.lanes)
