"""The batched matrix product under convolutions and dense layers, whose input is never stored.

A work-item keeps a tile of pixels by channel blocks in registers. Neighbouring items take
neighbouring pixels, so their loads of the input coalesce and they read the same weights; the cache
does the sharing, which suits GPUs without local memory too. When the output is too small to fill
the device, the sum is cut into slices, which the items of a group add up through local memory.
When it fills the device, the group shares its loads through local memory: see `gemm_staged`.
"""

import math
from collections.abc import Callable, Sequence

from tvm import s_tir, te
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import gemm_staged, work_items
from tvm_ext.schedules.gpu.gemm_tiling import GemmShape, GemmTiling, choose, grid


def sums(
    cfg: Config, dims: GemmShape, read: Callable[..., Expr], weight: Callable[..., Expr]
) -> Callable[..., Expr]:
    """The stages up to "partial". Returns the total at (batch, block, pixel, lane).

    The input is `read(batch, pixel, tap_y, tap_x, chunk, channel in the chunk)`, and its factor is
    `weight(batch, block, tap_y, tap_x, chunk, channel in the chunk, lane)`. If the chunks are open,
    both are asked for some past the last, and must give zeros.
    """
    tiling, lanes = choose(cfg, dims), work_items.gpu_of(cfg).lanes
    form = gemm_staged.own_sums if tiling.staged else _own_sums
    own = form(dims, tiling, lanes, read, weight)
    partial = te.compute(own.shape, lambda *at: own[at], "partial")

    def total(image: Expr, block: Expr, pixel: Expr, lane: Expr) -> Expr:
        group = (
            image,
            block // (tiling.blocks * tiling.down),
            pixel // (tiling.pixels * tiling.across),
        )
        tile = (block % tiling.blocks, pixel // tiling.across % tiling.pixels)
        item = (block // tiling.blocks % tiling.down, pixel % tiling.across)
        return work_items.tree(
            [partial(*group, n, *tile, *item, lane) for n in range(tiling.slices)]
        )

    return total


def _own_sums(
    dims: GemmShape,
    tiling: GemmTiling,
    lanes: int,
    read: Callable[..., Expr],
    weight: Callable[..., Expr],
) -> te.Tensor:
    """The stages "patch", an item's inputs for one step, and "sums"."""
    batch, panels, strips = grid(dims, tiling)
    steps = work_items.ceil_div(dims.chunks, tiling.slices)

    def gather(image: Expr, strip: Expr, part: Expr, x: Expr, *rest: Expr) -> Expr:
        tap_y, tap_x, step, pixel, channel = rest
        at = te.min((strip * tiling.pixels + pixel) * tiling.across + x, dims.pixels - 1)
        return read(image, at, tap_y, tap_x, part * steps + step, channel)

    depth = (*dims.taps, steps)
    shape = (batch, strips, tiling.slices, tiling.across, *depth, tiling.pixels, dims.chunk_size)
    patch = te.compute(shape, lambda *at: gather(*at), "patch")
    names = ("tap_y", "tap_x", "step", "channel")
    axes = [
        te.reduce_axis((0, n), name) for n, name in zip((*depth, shape[-1]), names, strict=True)
    ]

    def term(*at: Expr) -> Expr:
        image, panel, strip, part, block, pixel, y, x, lane = at
        tap_y, tap_x, step, channel = axes
        column = te.min((panel * tiling.down + y) * tiling.blocks + block, dims.blocks - 1)
        factor = weight(image, column, tap_y, tap_x, part * steps + step, channel, lane)
        value = patch[image, strip, part, x, tap_y, tap_x, step, pixel, channel]
        return te.sum(value * factor, axis=axes)

    in_group = (tiling.slices, tiling.blocks, tiling.pixels, tiling.down, tiling.across, lanes)
    return te.compute((batch, panels, strips, *in_group), term, "sums")


def schedule(cfg: Config, dims: GemmShape, sch: s_tir.Schedule, loops: Sequence[LoopRV]) -> None:
    """Schedule `sums`, given the loops (batch, block, pixel, lane) of the stage that reads it."""
    tiling = choose(cfg, dims)
    image, block, pixel, lane = loops
    panel, y, block = sch.split(block, [None, tiling.down, tiling.blocks])
    strip, pixel, x = sch.split(pixel, [None, tiling.pixels, tiling.across])
    sch.reorder(image, panel, strip, y, x, block, pixel, lane)
    partial = work_items.place(sch, "partial", strip, "shared" if tiling.slices > 1 else "local")
    for loop, axis in ((image, "z"), (panel, "y"), (strip, "x")):
        sch.bind(loop, f"blockIdx.{axis}")
    tile = [block, pixel]
    if tiling.slices > 1:
        # Idle slices stay out of the indices. Past the tile's end, TVM would enlarge "partial".
        finishers = math.gcd(tiling.slices, tiling.blocks * tiling.pixels)
        turn, part = sch.split(sch.fuse(block, pixel), [None, finishers])
        sch.reorder(part, y, x, turn)
        _, idle = sch.split(sch.add_unit_loop(part), [1, tiling.slices // finishers])
        sch.bind(sch.fuse(idle, part), "threadIdx.z")
        tile = [turn]
    sch.bind(y, "threadIdx.y")
    sch.bind(x, "threadIdx.x")
    work_items.flatten(sch, [*tile, lane])

    *_, part, block, pixel, y, x, lane = partial
    sch.reorder(part, y, x, block, pixel, lane)
    if tiling.slices > 1:
        work_items.bind(sch, part, tiling.slices, "z")
    work_items.bind(sch, y, tiling.down, "y")
    own = work_items.place(sch, "sums", work_items.bind(sch, x, tiling.across, "x"))
    work_items.flatten(sch, [block, pixel, lane])
    (gemm_staged.schedule_sums if tiling.staged else _schedule_sums)(dims, tiling, sch, own)


def schedule_plain(cfg: Config, dims: GemmShape, sch: s_tir.Schedule) -> None:
    """`schedule`, for a stage "out" of (batch, row, column)."""
    batch, row, column = sch.get_loops("out")
    block, lane = sch.split(column, [None, cfg.hardware.lanes])
    schedule(cfg, dims, sch, [batch, block, row, lane])


def _schedule_sums(
    dims: GemmShape, tiling: GemmTiling, sch: s_tir.Schedule, own: Sequence[LoopRV]
) -> None:
    *_, block, pixel, y, x, lane, tap_y, tap_x, step, channel = own
    sch.reorder(y, x, tap_y, tap_x, step, channel, block, pixel, lane)
    if dims.chunks == tiling.slices and dims.taps[1] <= 7:
        sch.unroll(tap_x)
    _, step = work_items.unroll_by(sch, step, tiling.unroll * (4 if dims.chunk_size == 1 else 1))
    work_items.flatten(sch, work_items.place(sch, "patch", step)[-2:])
    work_items.flatten(sch, [channel, block, pixel, lane])
    sch.decompose_reduction("sums", tap_y)
