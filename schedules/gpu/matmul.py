"""Matmul: the convolutions' GEMM, with both sides read through their views."""

from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import gemm, work_items
from tvm_ext.schedules.gpu.conv2d_direct import flat_operands
from tvm_ext.schedules.gpu.gemm_tiling import GemmShape
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Matmul

VERSION = 1


def _gemm(cfg: Config, matmul: Matmul) -> GemmShape:
    gpu, (batch, rows, columns) = work_items.gpu_of(cfg), matmul.sizes
    chunk_size = work_items.vector_width(gpu, typical(matmul.depth))
    blocks = work_items.ceil_div(columns, gpu.lanes)
    return GemmShape(batch, blocks, rows, work_items.ceil_div(matmul.depth, chunk_size), chunk_size)


def compute(
    cfg: Config, matmul: Matmul, left: te.Tensor, right: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The GEMM's stages, and "out"."""
    sizes, lanes, columns = _gemm(cfg, matmul), cfg.hardware.lanes, matmul.sizes[2]

    def summed(k: Expr, value: Expr) -> Expr:
        is_whole = not is_open(matmul.depth)
        return value if is_whole else tirx.if_then_else(k < matmul.depth, value, work_items.ZERO)

    def read(batch: Expr, row: Expr, _y: Expr, _x: Expr, chunk: Expr, k: Expr) -> Expr:
        k = chunk * sizes.chunk_size + k
        return summed(k, left[matmul.left.at(batch, row, k)])

    def weight(batch: Expr, block: Expr, *at: Expr) -> Expr:
        *_, chunk, k, lane = at
        k, column = chunk * sizes.chunk_size + k, block * lanes + lane
        column = te.min(column, columns - 1) if columns % lanes != 0 else column
        return summed(k, right[matmul.right.at(batch, k, column)])

    total = gemm.sums(cfg, sizes, read, weight)
    flat = flat_operands(matmul.epilogue, operands, matmul.sizes)

    def finish(batch: Expr, row: Expr, column: Expr) -> Expr:
        value = total(batch, column // lanes, row, column % lanes) * matmul.scale
        return epilogue.apply(matmul.epilogue, value, flat, (batch, row, column), column)

    return te.compute(matmul.sizes, finish, "out")


def schedule(cfg: Config, matmul: Matmul, sch: s_tir.Schedule) -> None:
    """The GEMM's schedule."""
    gemm.schedule_plain(cfg, _gemm(cfg, matmul), sch)
