"""Dense layers: the convolutions' register tile, with rows of a plain matrix as its pixels."""

import math

import numpy as np
from tvm import s_tir, te
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.cpu import loops, tiles
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Dense
from tvm_ext.workloads.epilogue import TENSOR_STEPS

VERSION = 1


def _rows(dense: Dense) -> int:
    return math.prod(dense.shape[:-1])


def choose(cfg: Config, dense: Dense) -> Tile:
    """Define the knob, and return the register tile."""
    cpu = cfg.hardware
    # Each core needs a panel of its own.
    blocks = ceil_div(dense.out_channels, cpu.lanes * cpu.cores)
    return tiles.define_tile(cfg, tiles.candidates(microkernel(cpu), typical(_rows(dense)), blocks))


def pack(cfg: Config, dense: Dense, weight: np.ndarray) -> np.ndarray:
    """The weights as (panel, input channel, block, lane)."""
    return microkernel(cfg.hardware).pack(weight, choose(cfg, dense))


def compute(
    cfg: Config, dense: Dense, data: te.Tensor, weight: te.Tensor, *operands: te.Tensor
) -> te.Tensor:
    """The stages "dense" (whole tiles of sums) and "out" (the epilogue)."""
    tile, lanes, rows = choose(cfg, dense), cfg.hardware.lanes, _rows(dense)
    matrix = layouts.reshaped(data, (rows, dense.shape[-1]))
    shape = (rows, dense.out_channels)
    steps = [step for step in dense.epilogue if step.takes_operand]
    flat = [
        layouts.reshaped(operand, shape) if step.kind in TENSOR_STEPS else operand
        for step, operand in zip(steps, operands, strict=True)
    ]
    depth = te.reduce_axis((0, dense.shape[-1]), "depth")

    def product(row: Expr, block: Expr, lane: Expr) -> Expr:
        factor = weight[block // tile.blocks, depth, block % tile.blocks, lane]
        return te.sum(matrix[te.min(row, rows - 1), depth] * factor, axis=depth)

    whole_tiles = loops.whole_tiles(rows, tile.pixels)
    sums = te.compute((whole_tiles, int(weight.shape[0]) * tile.blocks, lanes), product, "dense")

    def finish(row: Expr, channel: Expr) -> Expr:
        value = sums[row, channel // lanes, channel % lanes]
        return epilogue.apply(dense.epilogue, value, flat, (row, channel), channel)

    return te.compute(shape, finish, "out")


def schedule(cfg: Config, dense: Dense, sch: s_tir.Schedule) -> None:
    """Panels across the cores; each runs over every row while it is in cache."""
    tile, cpu, rows = choose(cfg, dense), cfg.hardware, _rows(dense)
    # Unless memory is known to be slow and the rows are many, the hardware's prefetcher keeps up.
    is_slow = cpu.memory_cost is not None and typical(rows) > 2 * tile.pixels
    prefetch = tiles.define_prefetch(cfg, microkernel(cpu), typical(rows) if is_slow else math.inf)
    row, channel = sch.get_loops("out")
    panel, block, lane = sch.split(channel, [None, tile.blocks, cpu.lanes])
    group, pixel = sch.split(row, [None, tile.pixels])
    sch.reorder(panel, group, pixel, block, lane)
    # A single row is bound by memory, so count what the weights cost to fetch.
    work = max(loops.planned_work(rows), tiles.FAR_COST) * math.prod(dense.weight_shape) / cpu.lanes
    if loops.extent(sch, panel) < cpu.cores and (is_open(rows) or rows % tile.pixels == 0):
        group, prefetch = loops.spread(sch, [panel, group], work), False
    else:
        loops.spread(sch, [panel], work)
    hints.peel_tail(sch, group, rows, tile.pixels)
    sch.vectorize(lane)
    # Only a whole panel is stored from registers; a partial one goes lane by lane.
    if dense.out_channels % cpu.lanes == 0:
        sch.unroll(pixel)
        sch.unroll(block)
    *tile_loops, depth = loops.place(sch, "dense", group)
    step = tiles.schedule_tile(sch, microkernel(cpu), sch.get_sblock("dense"), tile_loops, [depth])
    if prefetch:
        hints.prefetch(sch, hints.WEIGHTS, panel, step)
