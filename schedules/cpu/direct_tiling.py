"""How a direct convolution is cut into tasks and tiles, and what each way should cost."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import idle_taps, loops, padding, planning, tiles
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Conv2D

#: Starting a task or a panel: its address arithmetic and its first cache misses.
_START_COST = 100
_PARTS_PER_CORE = 4
#: Below this many terms in a sum, no panel crowds a cache.
_LEAST_DEPTH_FOR_SLABS = 256
#: Up to this many uses of each weight, fetching it is a part of a layer's time that shows.
_FEW_USES = 400
#: Adding one vector of a slab's sums to the totals.
_TOTAL_COST = 2


@dataclass(frozen=True)
class DirectTiling:
    """The register tile, the output rows of a band, and the parts of the output channels."""

    tile: Tile
    band_rows: int
    parts: int
    prefetch: bool = False
    #: The pieces of a panel's reduction. Between them, a band's sums wait in memory.
    slabs: int = 1
    #: If the image is one row of open length, the pixels of a band.
    band_pixels: int = 0


def out_blocks(cpu: Cpu, conv: Conv2D) -> int:
    """How many vectors the output channels fill."""
    return ceil_div(conv.out_channels, cpu.lanes)


def tiles_for(cpu: Cpu, conv: Conv2D, pixels: int) -> tuple[Tile, ...]:
    """The tiles worth trying on so many pixels, the cheapest first. No panel spans two groups."""
    per_group = out_blocks(cpu, conv) // conv.groups
    found = tiles.candidates(microkernel(cpu), pixels, per_group)
    if conv.groups > 1:
        found = tuple(tile for tile in found if per_group % tile.blocks == 0)
    if cpu.lanes == 16 and conv.weight_shape[1] < 4:
        # LLVM unrolls so short a loop, and spills unless a few registers are free.
        found = tuple(tile for tile in found if (tile.pixels + 1) * tile.blocks < cpu.registers - 2)
    return found or tiles.candidates(microkernel(cpu), pixels, 1)


def _band_bytes(cpu: Cpu, conv: Conv2D, tiling: DirectTiling) -> float:
    border = idle_taps.bordering(cpu, conv, tiling.tile.pixels)
    rows_read = (tiling.band_rows - 1) * conv.strides[0] + conv.window[0]
    rows_read = min(rows_read, padding.span(border, 0))
    channels_read = conv.in_channels / min(conv.groups, tiling.parts)
    return rows_read * padding.span(border, 1) * channels_read * FLOAT_BYTES


def _slab_counts(cpu: Cpu, conv: Conv2D) -> list[int]:
    is_long = conv.groups == 1 and math.prod(conv.weight_shape[1:]) >= _LEAST_DEPTH_FOR_SLABS
    chunk = tiles.channel_chunk(cpu, conv.in_channels)
    return tiles.divisors(conv.in_channels // chunk) if is_long and chunk >= 4 else [1]


def _slabs(cpu: Cpu, conv: Conv2D, tiling: DirectTiling) -> int:
    """Where slabs pay, enough for L1 to hold one."""
    panel_bytes = math.prod(conv.weight_shape[1:]) * tiling.tile.blocks * cpu.vector_bytes
    if microkernel(cpu).l1_step_cost:
        # Nothing fetches a task's first panel ahead, which shows if that is seldom used.
        is_cold = pixels_per_weight(conv) <= _FEW_USES and panel_bytes > 1.5 * cpu.l1
        is_reused = tiling.band_rows * conv.out_shape[3] >= 4 * tiling.tile.pixels
        pays = (is_cold and is_reused) or panel_bytes > cpu.l2 / 5
    else:
        crowded = panel_bytes + _band_bytes(cpu, conv, tiling) > cpu.l2 * 0.75
        pays = crowded and panel_bytes > cpu.l2 / 4 and conv.kernel != (1, 1)
    if not pays:
        return 1
    chunks = _slab_counts(cpu, conv)[-1]
    if conv.dilation[1] > tiling.tile.pixels:
        return chunks  # Each tap is then a stream of its own, and one chunk's fill the prefetcher.
    return chunks // tiles.largest_divisor(chunks, chunks * cpu.l1 / panel_bytes)


def cost(cpu: Cpu, conv: Conv2D, tiling: DirectTiling) -> float:
    """The busiest core's time, in FMA issue slots."""
    batch, _, height, width = conv.out_shape
    depth = math.prod(conv.weight_shape[1:])
    panels = ceil_div(out_blocks(cpu, conv), tiling.tile.blocks) // tiling.parts
    blocks = panels * tiling.tile.blocks
    waves = loops.waves(batch * ceil_div(height, tiling.band_rows) * tiling.parts, cpu)
    steps = depth * math.prod(idle_taps.summed(cpu, conv, tiling.tile.pixels))
    micro, adding = microkernel(cpu), 0
    if micro.l1_step_cost and (slabs := _slabs(cpu, conv, tiling)) > 1:
        micro = replace(micro, step_cost=micro.l1_step_cost)
        adding = width * blocks * (slabs + 2) * _TOTAL_COST
    row = steps * tiles.row_cost(micro, tiling.tile, width, blocks) + adding
    arithmetic = tiling.band_rows * row

    band_bytes, far = _band_bytes(cpu, conv, tiling), tiles.far_cost(cpu)
    band = band_bytes / cpu.vector_bytes
    # Each panel reads the band again, as does the first from a padded copy. The larger the band,
    # the more of it has left L2 by then.
    evicted = min(max(band_bytes / cpu.l2 - 1 / 3, 0), 1)
    if cpu.lanes == 16:
        evicted /= 4  # Each line then feeds enough FMAs to hide most of its fetching.
    reread = 0.0 if band_bytes <= cpu.l1 / 2 else 0.25 + evicted * far
    rereads = (panels - 1) / conv.groups + padding.is_needed(conv)
    inputs = band * (far / 2 + rereads * reread)
    # The weights come from memory once, and again from the last cache if L2 cannot keep them.
    own_parts = ceil_div(tiling.parts, cpu.cores)
    stay = depth * blocks * cpu.vector_bytes <= cpu.l2 / 2
    again = 0 if stay else (waves - own_parts) * depth * blocks * far / 3
    starts = _START_COST * (1 + panels + ceil_div(conv.in_channels, cpu.lanes) / 4)
    work = waves * (arithmetic + inputs + starts) + again
    # Only a part's first band has the weights' streaming beside it.
    first = work * min(own_parts / waves, 1) if micro.l1_step_cost else work
    return work - first + tiles.with_weights(micro, first, own_parts * depth * blocks)


def expected_cost(cpu: Cpu, conv: Conv2D, tiling: DirectTiling) -> float:
    return planning.expected(conv, lambda each: cost(cpu, each, tiling))


@functools.lru_cache(maxsize=1024)
def best_tiling(cpu: Cpu, conv: Conv2D, tile_choices: tuple[Tile, ...] = ()) -> DirectTiling:
    """The tiling that `cost` likes best."""
    usual = typical(conv)
    tilings = [
        DirectTiling(tile, rows, parts)
        for tile in tile_choices or tiles_for(cpu, usual, usual.out_shape[3])
        for rows in tiles.divisors(usual.out_shape[2])
        for parts in part_counts(cpu, out_blocks(cpu, conv), tile)
    ]
    return min(tilings, key=lambda tiling: expected_cost(cpu, conv, tiling))


def define_tile(cfg: Config, conv: Conv2D, likely: Sequence[Tile], default: Tile | None) -> Tile:
    group = out_blocks(cfg.hardware, conv) // conv.groups if conv.groups > 1 else 0
    return tiles.define_tile(cfg, likely, default, within=group)


def part_counts(cpu: Cpu, blocks: int, tile: Tile) -> list[int]:
    """A few for each core; or one for each panel, as a prime number of them needs."""
    panels = ceil_div(blocks, tile.blocks)
    return [n for n in tiles.divisors(panels) if n <= _PARTS_PER_CORE * cpu.cores or n == panels]


def define_parts(cfg: Config, blocks: int, tile: Tile, default: int) -> int:
    """The knob "parts", rounded down to a divisor of the number of panels."""
    counts = sorted({*range(1, min(blocks, _PARTS_PER_CORE * cfg.hardware.cores) + 1), blocks})
    most = cfg.define_knob("parts", counts, default if default in counts else blocks)
    return tiles.largest_divisor(ceil_div(blocks, tile.blocks), most)


def pixels_per_weight(conv: Conv2D) -> int:
    """How often each weight is used."""
    return typical(conv.out_shape[0] * math.prod(conv.out_shape[2:]))


def choose(cfg: Config, conv: Conv2D) -> DirectTiling:
    """Define the knobs, and return the tiling that they describe."""
    cpu, usual = cfg.hardware, typical(conv)
    if "parts" in cfg.knobs:
        default = DirectTiling(cfg["tile"].val, cfg["band_rows"].val, cfg["parts"].val)
    else:
        likely, best = tiles_for(cpu, usual, usual.out_shape[3]), best_tiling(cpu, conv).tile
        default = best_tiling(cpu, conv, (define_tile(cfg, conv, likely, best),))
    rows = cfg.define_knob("band_rows", tiles.divisors(usual.out_shape[2]), default.band_rows)
    parts = define_parts(cfg, out_blocks(cpu, conv), default.tile, default.parts)
    prefetch = tiles.define_prefetch(cfg, microkernel(cpu), pixels_per_weight(conv))
    return with_slabs(cfg, conv, DirectTiling(default.tile, rows, parts, prefetch))


def with_slabs(cfg: Config, conv: Conv2D, tiling: DirectTiling) -> DirectTiling:
    """Define the knob "slabs"."""
    cpu = cfg.hardware
    slabs = cfg.define_knob("slabs", _slab_counts(cpu, conv), _slabs(cpu, typical(conv), tiling))
    return replace(tiling, slabs=slabs)
