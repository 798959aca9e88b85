"""Direct convolution into blocked channels, from a blocked input or a few-channel plain one.

A task is a band of output rows by a part of the output channels. It pads its band of the input
once, then runs each panel of weights over the whole band, a register tile at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te

from tvm_ext import epilogue
from tvm_ext.config import Config
from tvm_ext.hardware import FLOAT_BYTES, Cpu
from tvm_ext.lowering import hints
from tvm_ext.schedules.cpu import loops, padding, tiles
from tvm_ext.schedules.cpu.tiles import FAR_COST, Tile, ceil_div
from tvm_ext.workloads import Conv2D

#: Starting a task or a panel: its address arithmetic and its first cache misses.
_START_COST = 100


@dataclass(frozen=True)
class Plan:
    """The register tile, the output rows of a band, and the parts of the output channels."""

    tile: Tile
    band_rows: int
    parts: int
    prefetch: bool = False


def applies(cpu: Cpu, conv: Conv2D) -> bool:
    """Whether each block of output channels lies within one group."""
    return conv.groups == 1 or conv.out_channels // conv.groups % cpu.lanes == 0


def _blocks(cpu: Cpu, conv: Conv2D) -> int:
    return ceil_div(conv.out_channels, cpu.lanes)


def tile_candidates(cpu: Cpu, conv: Conv2D) -> tuple[Tile, ...]:
    """The register tiles worth trying, the cheapest first. A panel stays within one group."""
    per_group = _blocks(cpu, conv) // conv.groups
    found = tiles.candidates(cpu, conv.out_shape[3], per_group)
    if conv.groups > 1:
        found = tuple(tile for tile in found if per_group % tile.blocks == 0)
    return found or tiles.candidates(cpu, conv.out_shape[3], 1)


def cost(cpu: Cpu, conv: Conv2D, plan: Plan) -> float:
    """The busiest core's time, in FMA issue slots."""
    batch, _, height, width = conv.out_shape
    depth = math.prod(conv.weight_shape[1:])
    panels = ceil_div(_blocks(cpu, conv), plan.tile.blocks) // plan.parts
    blocks = panels * plan.tile.blocks
    waves = loops.waves(batch * height // plan.band_rows * plan.parts, cpu)
    arithmetic = plan.band_rows * depth * tiles.row_cost(cpu, plan.tile, width, blocks)

    rows_read = (plan.band_rows - 1) * conv.strides[0] + conv.window[0]
    channels_read = conv.in_channels / min(conv.groups, plan.parts)
    band_bytes = rows_read * padding.span(conv, 1) * channels_read * FLOAT_BYTES
    band = band_bytes / cpu.vector_bytes
    # Each panel reads the band again, from whichever level holds it.
    reread = 0.0 if band_bytes <= cpu.l1 / 2 else 0.25 if band_bytes <= cpu.l2 / 3 else FAR_COST
    inputs = band * (FAR_COST / 2 + (panels - 1) * reread / conv.groups)
    # The weights come from memory once, and again from the last cache if L2 cannot keep them.
    own_parts = ceil_div(plan.parts, cpu.cores)
    stay = depth * blocks * cpu.vector_bytes <= cpu.l2 / 2
    again = 0 if stay else (waves - own_parts) * depth * blocks * FAR_COST / 3
    starts = _START_COST * (1 + panels + ceil_div(conv.in_channels, cpu.lanes) / 4)
    work = waves * (arithmetic + inputs + starts) + again
    return tiles.with_weights(cpu, work, own_parts * depth * blocks)


def best_plan(cpu: Cpu, conv: Conv2D, tile_choices: tuple[Tile, ...] = ()) -> Plan:
    """The plan that `cost` likes best."""
    plans = [
        Plan(tile, rows, parts)
        for tile in tile_choices or tile_candidates(cpu, conv)
        for rows in tiles.divisors(conv.out_shape[2])
        for parts in tiles.divisors(ceil_div(_blocks(cpu, conv), tile.blocks))
    ]
    return min(plans, key=lambda plan: cost(cpu, conv, plan))


def define_parts(cfg: Config, blocks: int, tile: Tile, default: int) -> int:
    """The knob "parts", rounded down to a divisor of the number of panels."""
    most = cfg.define_knob("parts", range(1, min(blocks, 4 * cfg.hardware.cores) + 1), default)
    return tiles.largest_divisor(ceil_div(blocks, tile.blocks), most)


def pixels_per_weight(conv: Conv2D) -> int:
    """How often each weight is used."""
    return conv.out_shape[0] * math.prod(conv.out_shape[2:])


def choose(cfg: Config, conv: Conv2D) -> Plan:
    """Define the knobs, and return the plan that they describe."""
    cpu = cfg.hardware
    if "parts" in cfg.knobs:
        default = Plan(cfg["tile"].val, cfg["band_rows"].val, cfg["parts"].val)
    else:
        tile = cfg.define_knob("tile", tile_candidates(cpu, conv), best_plan(cpu, conv).tile)
        default = best_plan(cpu, conv, (Tile(*tile),))
    rows = cfg.define_knob("band_rows", tiles.divisors(conv.out_shape[2]), default.band_rows)
    parts = define_parts(cfg, _blocks(cpu, conv), default.tile, min(default.parts, 4 * cpu.cores))
    return Plan(default.tile, rows, parts, tiles.define_prefetch(cfg, pixels_per_weight(conv)))


def _chunk(cpu: Cpu, conv: Conv2D, blocked: bool) -> int:
    return tiles.channel_chunk(cpu, conv.weight_shape[1]) if blocked else 1


def pack_for(cpu: Cpu, conv: Conv2D, plan: Plan, weight: Any, blocked: bool = True) -> Any:
    """The weights as (panel, chunk, tap_y, tap_x, channel in the chunk, block, lane)."""
    chunked = weight.reshape(conv.out_channels, -1, _chunk(cpu, conv, blocked), *conv.kernel)
    return tiles.pack_panels(chunked.transpose(0, 1, 3, 4, 2), plan.tile, cpu.lanes)


def pack(cfg: Config, conv: Conv2D, weight: Any) -> Any:
    """The weights for a blocked input."""
    return pack_for(cfg.hardware, conv, choose(cfg, conv), weight)


def pack_first_layer(cfg: Config, conv: Conv2D, weight: Any) -> Any:
    """The weights for a plain input."""
    return pack_for(cfg.hardware, conv, choose(cfg, conv), weight, blocked=False)


def compute_for(
    cpu: Cpu,
    conv: Conv2D,
    plan: Plan,
    data: te.Tensor,
    weight: te.Tensor,
    *operands: te.Tensor,
    name: str = "out",
) -> te.Tensor:
    """The stages "padded", "conv" (whole tiles of sums) and `name` (the epilogue)."""
    batch, _, height, width = conv.out_shape
    lanes, tile = cpu.lanes, plan.tile
    source, start = padding.padded(conv, data), tiles.Start.of(conv.epilogue, operands)
    panels, chunks, *_, chunk_size, _, _ = map(int, weight.shape)
    chunk = te.reduce_axis((0, chunks), "chunk")
    tap_y = te.reduce_axis((0, conv.kernel[0]), "tap_y")
    tap_x = te.reduce_axis((0, conv.kernel[1]), "tap_x")
    within = te.reduce_axis((0, chunk_size), "within")

    def product(image: Any, block: Any, row: Any, col: Any, lane: Any) -> Any:
        panel = block // tile.blocks
        first = chunk * chunk_size
        if conv.groups > 1:
            first += panel // (panels // conv.groups) * conv.weight_shape[1]
        y = row * conv.strides[0] + tap_y * conv.dilation[0]
        x = te.min(col, width - 1) * conv.strides[1] + tap_x * conv.dilation[1]
        if len(data.shape) == 4:
            value = source[image, first, y, x]
        else:
            value = source[image, first // lanes, y, x, first % lanes + within]
        factor = weight[panel, chunk, tap_y, tap_x, within, block % tile.blocks, lane]
        return start.sum(value * factor, [chunk, tap_y, tap_x, within], block, lane, lanes)

    whole_tiles = ceil_div(width, tile.pixels) * tile.pixels
    shape = (batch, panels * tile.blocks, height, whole_tiles, lanes)
    sums = te.compute(shape, product, tiles.sums_of(name))

    def finish(image: Any, block: Any, row: Any, col: Any, lane: Any) -> Any:
        at = (image, block, row, col, lane)
        return epilogue.apply(start.epilogue, sums[at], start.operands, at, block * lanes + lane)

    return te.compute((batch, _blocks(cpu, conv), height, width, lanes), finish, name)


def compute(cfg: Config, conv: Conv2D, *tensors: te.Tensor) -> te.Tensor:
    """The convolution and its epilogue."""
    return compute_for(cfg.hardware, conv, choose(cfg, conv), *tensors)


def split_row(sch: s_tir.Schedule, tile: Tile, name: str, block: Any, row: Any) -> Any:
    """Cut the rows of the stage `name` into tiles, each with its sums. Returns the tiles' loop.

    `block` is the stage's loop over one panel, and `row` its loop over rows.
    """
    *_, col, lane = sch.get_loops(name)
    col, pixel = sch.split(col, [None, tile.pixels])
    sch.reorder(row, col, block, pixel, lane)
    sch.unroll(block)
    sch.unroll(pixel)
    sch.vectorize(lane)
    loops.place(sch, tiles.sums_of(name), col)
    return col


def finish_row(sch: s_tir.Schedule, cpu: Cpu, conv: Conv2D, col: Any, name: str) -> Any:
    """Hold a tile's sums in registers, once their producers are placed. Returns the inner loop."""
    sums = sch.get_sblock(tiles.sums_of(name))
    *_, block, _, pixel, lane, chunk, tap_y, tap_x, within = sch.get_loops(sums)
    hints.peel(sch, col, last=int(conv.out_shape[3] % loops.extent(sch, pixel) > 0))
    if loops.extent(sch, within) >= 4:
        reduction = [chunk, tap_y, tap_x, within]
    else:
        # Were the row of taps innermost, LLVM would keep the pixels that they share, and spill.
        reduction = [tap_x, chunk, tap_y, within]
    side_by_side = loops.extent(sch, within) > 1
    return tiles.schedule_tile(sch, cpu, sums, (pixel, block, lane), reduction, side_by_side)


def schedule_for(
    sch: s_tir.Schedule, cpu: Cpu, conv: Conv2D, plan: Plan, name: str = "out"
) -> None:
    """Schedule the stages of `compute_for`."""
    panels = ceil_div(_blocks(cpu, conv), plan.tile.blocks)
    image, block, row, _, _ = sch.get_loops(name)
    part, panel, block = sch.split(block, [plan.parts, panels // plan.parts, plan.tile.blocks])
    band, row = sch.split(row, [None, plan.band_rows])
    sch.reorder(part, image, band, panel, row, block)
    task = loops.spread(sch, [part, image, band], conv.flops / 2 / cpu.lanes)
    col = split_row(sch, plan.tile, name, block, row)
    padding.schedule(sch, conv, task)
    step = finish_row(sch, cpu, conv, col, name)
    if plan.prefetch:
        hints.prefetch(sch, "weight", panel, step)


def schedule(cfg: Config, conv: Conv2D, sch: s_tir.Schedule) -> None:
    """Bands and parts across the cores, register tiles within them."""
    schedule_for(sch, cfg.hardware, conv, choose(cfg, conv))
