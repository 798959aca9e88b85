"""Dense layers: the convolutions' GEMM, with the rows of a plain matrix as its pixels."""

import math

import numpy as np
from tvm import s_tir, te
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import gemm, work_items
from tvm_ext.schedules.gpu.conv2d_direct import blocked_weights, flat_operands
from tvm_ext.schedules.gpu.gemm_tiling import GemmShape
from tvm_ext.workloads import Dense

VERSION = 1


def _gemm(cfg: Config, dense: Dense) -> GemmShape:
    gpu, depth = work_items.gpu_of(cfg), dense.shape[-1]
    chunk_size = work_items.vector_width(gpu, depth)
    blocks = work_items.ceil_div(dense.out_channels, gpu.lanes)
    return GemmShape(1, blocks, math.prod(dense.shape[:-1]), depth // chunk_size, chunk_size)


def pack(cfg: Config, dense: Dense, weight: np.ndarray) -> np.ndarray:
    """The weights of the equivalent 1x1 convolution."""
    filters = weight.reshape(*dense.weight_shape, 1, 1)
    return blocked_weights(filters, cfg.hardware.lanes, _gemm(cfg, dense).chunk_size)


def compute(
    cfg: Config, dense: Dense, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The GEMM's stages, and "out"."""
    sizes, lanes = _gemm(cfg, dense), cfg.hardware.lanes
    matrix = layouts.reshaped(data, (sizes.pixels, sizes.chunks, sizes.chunk_size))
    total = gemm.sums(
        cfg, sizes, lambda _, row, _y, _x, *at: matrix(row, *at), lambda _, *at: weight(*at)
    )
    shape = (1, sizes.pixels, dense.out_channels)
    flat = flat_operands(dense.epilogue, operands, shape)

    def finish(batch: Expr, row: Expr, channel: Expr) -> Expr:
        value = total(batch, channel // lanes, row, channel % lanes)
        return epilogue.apply(dense.epilogue, value, flat, (batch, row, channel), channel)

    return te.compute(shape, finish, "out")


def schedule(cfg: Config, dense: Dense, sch: s_tir.Schedule) -> None:
    """The GEMM's schedule."""
    gemm.schedule_plain(cfg, _gemm(cfg, dense), sch)
