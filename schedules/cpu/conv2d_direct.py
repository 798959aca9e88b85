"""Direct convolution into blocked channels, from a blocked input or a few-channel plain one.

A task is a band of output rows by a part of the output channels. It pads its band of the input
once, then runs each panel of weights over the whole band, a register tile at a time.
"""

import numpy as np
from tvm import s_tir, te
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.cpu import idle_taps, loops, padding, tiles
from tvm_ext.schedules.cpu.direct_tiling import DirectTiling, choose, out_blocks
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.workloads import Conv2D

VERSION = 1

#: The hardware's prefetcher follows fewer planes of the input than this by itself.
_MANY_PLANES = 8


def applies(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether each block of output channels lies within one group."""
    return conv.groups == 1 or conv.out_channels // conv.groups % cpu.lanes == 0


def _chunk(cpu: Cpu, conv: Conv2D, blocked: bool) -> int:
    return tiles.channel_chunk(cpu, conv.weight_shape[1]) if blocked else 1


def pack_for(
    cpu: Cpu, conv: Conv2D, tiling: DirectTiling, weight: np.ndarray, blocked: bool = True
) -> np.ndarray:
    """The weights as (panel, chunk, tap_y, tap_x, channel in the chunk, block, lane)."""
    chunked = weight.reshape(conv.out_channels, -1, _chunk(cpu, conv, blocked), *conv.kernel)
    return microkernel(cpu).pack(chunked.transpose(0, 1, 3, 4, 2), tiling.tile)


def _plan(cfg: Config, conv: Conv2D) -> tuple[Conv2D, DirectTiling]:
    live = padding.trimmed(conv)
    return live, choose(cfg, live)


def pack(cfg: Config, conv: Conv2D, weight: np.ndarray, blocked: bool = True) -> np.ndarray:
    """The weights of the taps that reach the input."""
    live, tiling = _plan(cfg, conv)
    if live != conv:
        weight = weight[:, :, padding.live_taps(conv, 0), padding.live_taps(conv, 1)]
    return pack_for(cfg.hardware, live, tiling, weight, blocked)


def pack_first_layer(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """The weights for a plain input."""
    return pack(cfg, conv, weight, blocked=False)


def compute_for(
    cpu: Cpu,
    conv: Conv2D,
    tiling: DirectTiling,
    data: te.Tensor,
    weight: te.Tensor,
    *operands: te.Tensor,
    name: str = "out",
) -> te.Tensor:
    """The stages "padded", "conv" (the sums), "totals" (if those are by slabs) and `name`."""
    batch, _, height, width = conv.out_shape
    lanes, tile = cpu.lanes, tiling.tile
    border = idle_taps.bordering(cpu, conv, tile.pixels)
    top, left = (conv.padding[axis] - border.padding[axis] for axis in (0, 1))
    source, start = padding.padded(border, data), tiles.Start.of(conv.epilogue, operands)
    panels, chunks, *_, chunk_size, _, _ = map(int, weight.shape)
    per_slab = chunks // tiling.slabs
    in_slab = te.reduce_axis((0, per_slab), "chunk")
    tap_y = te.reduce_axis((0, conv.kernel[0]), "tap_y")
    tap_x = te.reduce_axis((0, conv.kernel[1]), "tap_x")
    within = te.reduce_axis((0, chunk_size), "within")

    is_endless = getattr(data.shape[3], "value", 0) == hints.ENDLESS

    def product(slab: Expr, image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        panel, chunk = block // tile.blocks, slab * per_slab + in_slab
        first = chunk * chunk_size
        if conv.groups > 1:
            first += panel // (panels // conv.groups) * conv.weight_shape[1]
        y = row * conv.strides[0] + tap_y * conv.dilation[0] - top
        pixel = col if is_endless else te.min(col, width - 1)
        x = pixel * conv.strides[1] + tap_x * conv.dilation[1] - left
        if len(data.shape) == 4:
            value = source[image, first, y, x]
        else:
            value = source[image, first // lanes, y, x, first % lanes + within]
        factor = weight[panel, chunk, tap_y, tap_x, within, block % tile.blocks, lane]
        term = idle_taps.left_out(
            cpu, conv, tile.pixels, value * factor, (row, col), (tap_y, tap_x)
        )
        axes = [in_slab, tap_y, tap_x, within]
        return te.sum(term, axes) if tiling.slabs > 1 else start.sum(term, axes, block, lane, lanes)

    def total(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        slab = te.reduce_axis((0, tiling.slabs), "slab")
        return start.sum(pieces[slab, image, block, row, col, lane], [slab], block, lane, lanes)

    rows, columns = (batch, panels * tile.blocks, height), loops.whole_tiles(width, tile.pixels)
    if tiling.slabs > 1:
        pieces = te.compute((tiling.slabs, *rows, columns, lanes), product, tiles.sums_of(name))
        sums = te.compute((*rows, width, lanes), total, "totals")
    else:
        sums = te.compute((*rows, columns, lanes), lambda *at: product(0, *at), tiles.sums_of(name))

    def finish(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        at = (image, block, row, col, lane)
        return epilogue.apply(start.epilogue, sums[at], start.operands, at, block * lanes + lane)

    return te.compute((batch, out_blocks(cpu, conv), height, width, lanes), finish, name)


def compute(cfg: Config, conv: Conv2D, *tensors: te.Tensor) -> te.Tensor:
    """The convolution and its epilogue."""
    return compute_for(cfg.hardware, *_plan(cfg, conv), *tensors)


def split_row(sch: s_tir.Schedule, tile: Tile, name: str, block: LoopRV, row: LoopRV) -> LoopRV:
    """Cut the rows of the stage `name` into tiles, each with its sums. Returns the tiles' loop.

    `block` is the stage's loop over one panel, and `row` its loop over rows.
    """
    *_, col, lane = sch.get_loops(name)
    col = _in_tiles(sch, tile, [row], (block, col, lane))
    loops.place(sch, tiles.sums_of(name), col)
    return col


def _in_tiles(
    sch: s_tir.Schedule, tile: Tile, outer: list[LoopRV], inner: tuple[LoopRV, LoopRV, LoopRV]
) -> LoopRV:
    """Unroll `inner` (block, col, lane) by tiles, within `outer`. Returns the tiles' loop."""
    block, col, lane = inner
    col, pixel = sch.split(col, [None, tile.pixels])
    sch.reorder(*outer, col, block, pixel, lane)
    sch.unroll(block)
    sch.unroll(pixel)
    sch.vectorize(lane)
    return col


def look_ahead(sch: s_tir.Schedule, cpu: Cpu, conv: Conv2D, name: str) -> None:
    """If a tile reads one short run of each plane of the input, have it fetch the next tile's."""
    *_, pixel, _, chunk, _, _, within = sch.get_loops(tiles.sums_of(name))
    one_run = conv.kernel == conv.strides == (1, 1)
    hops = loops.extent(sch, chunk) >= _MANY_PLANES and loops.extent(sch, within) == cpu.lanes
    if one_run and hops and microkernel(cpu).free_prefetch:
        run = loops.extent(sch, pixel) * cpu.vector_bytes
        hints.look_ahead(sch, hints.INPUT, chunk, [run], run)


def finish_row(sch: s_tir.Schedule, cpu: Cpu, conv: Conv2D, col: LoopRV, name: str) -> LoopRV:
    """Hold a tile's sums in registers, once their producers are placed. Returns the inner loop."""
    sums = sch.get_sblock(tiles.sums_of(name))
    *_, block, _, pixel, lane, chunk, tap_y, tap_x, within = sch.get_loops(sums)
    hints.peel_tail(sch, col, conv.out_shape[3], loops.extent(sch, pixel))
    skips = idle_taps.schedule(sch, cpu, conv, loops.extent(sch, pixel), (tap_y, tap_x))
    shares_pixels = conv.strides[1] < conv.window[1]
    if loops.extent(sch, within) >= 4:
        reduction = [chunk, tap_y, tap_x, within]
    elif not shares_pixels and not skips and loops.extent(sch, within) == 1:
        reduction = [within, chunk, tap_y, tap_x]
    else:
        # Were the row of taps innermost, LLVM would keep the pixels that they share, and spill.
        reduction = [tap_x, chunk, tap_y, within]
    side_by_side = loops.extent(sch, within) > 1
    return tiles.schedule_tile(
        sch, microkernel(cpu), sums, (pixel, block, lane), reduction, side_by_side
    )


def schedule_for(
    sch: s_tir.Schedule,
    cpu: Cpu,
    conv: Conv2D,
    tiling: DirectTiling,
    name: str = "out",
    copy: str | None = None,
) -> None:
    """Schedule the stages of `compute_for`, and the stage `copy` if one makes their input."""
    panels = ceil_div(out_blocks(cpu, conv), tiling.tile.blocks)
    image, block, row, col, _ = sch.get_loops(name)
    part, panel, block = sch.split(
        block, [tiling.parts, panels // tiling.parts, tiling.tile.blocks]
    )
    if tiling.band_pixels:
        band, _ = sch.split(col, [None, tiling.band_pixels])
    else:
        band, row = sch.split(row, [None, tiling.band_rows])
    sch.reorder(part, image, band, panel, row, block)
    task = loops.spread(sch, [part, image, band], loops.planned_work(conv.flops) / 2 / cpu.lanes)
    if tiling.slabs > 1:
        sch.reorder(block, row)
        sch.vectorize(sch.get_loops(name)[-1])
        piece, col = _split_totals(sch, tiling.tile, panel, name)
    else:
        piece, col = panel, split_row(sch, tiling.tile, name, block, row)
    padding.schedule(sch, idle_taps.bordering(cpu, conv, tiling.tile.pixels), task)
    if copy:
        sch.vectorize(loops.place(sch, copy, task)[-1])
    look_ahead(sch, cpu, conv, name)
    step = finish_row(sch, cpu, conv, col, name)
    if tiling.prefetch:
        hints.prefetch(sch, hints.WEIGHTS, piece, step)


def _split_totals(
    sch: s_tir.Schedule, tile: Tile, panel: LoopRV, name: str
) -> tuple[LoopRV, LoopRV]:
    """Run each slab of a panel over the whole band. Returns the loops over slabs and tiles."""
    _, block, row, col, lane, slab = loops.place(sch, "totals", panel)
    col = _in_tiles(sch, tile, [slab, row], (block, col, lane))
    sch.decompose_reduction("totals", slab)
    loops.place(sch, tiles.sums_of(name), col)
    return slab, col


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """Bands and parts across the cores, register tiles within them."""
    schedule_for(sch, cfg.hardware, *_plan(cfg, conv))
