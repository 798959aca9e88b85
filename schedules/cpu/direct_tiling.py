"""How a direct convolution is cut into tasks and tiles, and what each way should cost."""

import functools
import math
from dataclasses import dataclass, replace

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import loops, padding, planning, tiles
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Conv2D

#: Starting a task or a panel: its address arithmetic and its first cache misses.
_START_COST = 100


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


def tile_candidates(cpu: Cpu, conv: Conv2D) -> tuple[Tile, ...]:
    """The register tiles worth trying, the cheapest first. A panel stays within one group."""
    per_group = out_blocks(cpu, conv) // conv.groups
    found = tiles.candidates(microkernel(cpu), conv.out_shape[3], per_group)
    if conv.groups > 1:
        found = tuple(tile for tile in found if per_group % tile.blocks == 0)
    return found or tiles.candidates(microkernel(cpu), conv.out_shape[3], 1)


def _band_bytes(conv: Conv2D, tiling: DirectTiling) -> float:
    rows_read = (tiling.band_rows - 1) * conv.strides[0] + conv.window[0]
    channels_read = conv.in_channels / min(conv.groups, tiling.parts)
    return rows_read * padding.span(conv, 1) * channels_read * FLOAT_BYTES


def _slabs(cpu: Cpu, conv: Conv2D, tiling: DirectTiling) -> int:
    """If a long panel and its band crowd each other out of L2, enough for L1 to hold one."""
    panel_bytes = math.prod(conv.weight_shape[1:]) * tiling.tile.blocks * cpu.vector_bytes
    crowded = panel_bytes > cpu.l2 / 4 and panel_bytes + _band_bytes(conv, tiling) > cpu.l2 * 0.75
    if not crowded or conv.groups > 1 or conv.in_channels % cpu.lanes:
        return 1
    chunks = conv.in_channels // cpu.lanes
    return chunks // tiles.largest_divisor(chunks, chunks * cpu.l1 / panel_bytes)


def cost(cpu: Cpu, conv: Conv2D, tiling: DirectTiling) -> float:
    """The busiest core's time, in FMA issue slots."""
    batch, _, height, width = conv.out_shape
    depth = math.prod(conv.weight_shape[1:])
    panels = ceil_div(out_blocks(cpu, conv), tiling.tile.blocks) // tiling.parts
    blocks = panels * tiling.tile.blocks
    waves = loops.waves(batch * ceil_div(height, tiling.band_rows) * tiling.parts, cpu)
    arithmetic = (
        tiling.band_rows * depth * tiles.row_cost(microkernel(cpu), tiling.tile, width, blocks)
    )

    band_bytes, far = _band_bytes(conv, tiling), tiles.far_cost(cpu)
    band = band_bytes / cpu.vector_bytes
    # Each panel reads the band again, as does the first from a padded copy. The larger the band,
    # the more of it has left L2 by then.
    evicted = min(max(band_bytes / cpu.l2 - 1 / 3, 0), 1)
    reread = 0.0 if band_bytes <= cpu.l1 / 2 else 0.25 + evicted * far
    rereads = (panels - 1) / conv.groups + padding.is_needed(conv)
    inputs = band * (far / 2 + rereads * reread)
    # The weights come from memory once, and again from the last cache if L2 cannot keep them.
    own_parts = ceil_div(tiling.parts, cpu.cores)
    stay = depth * blocks * cpu.vector_bytes <= cpu.l2 / 2
    again = 0 if stay else (waves - own_parts) * depth * blocks * far / 3
    starts = _START_COST * (1 + panels + ceil_div(conv.in_channels, cpu.lanes) / 4)
    work = waves * (arithmetic + inputs + starts) + again
    return tiles.with_weights(microkernel(cpu), work, own_parts * depth * blocks)


def expected_cost(cpu: Cpu, conv: Conv2D, tiling: DirectTiling) -> float:
    return planning.expected(conv, lambda each: cost(cpu, each, tiling))


@functools.lru_cache(maxsize=1024)
def best_tiling(cpu: Cpu, conv: Conv2D, tile_choices: tuple[Tile, ...] = ()) -> DirectTiling:
    """The tiling that `cost` likes best."""
    usual = typical(conv)
    tilings = [
        DirectTiling(tile, rows, parts)
        for tile in tile_choices or tile_candidates(cpu, usual)
        for rows in tiles.divisors(usual.out_shape[2])
        for parts in tiles.divisors(ceil_div(out_blocks(cpu, conv), tile.blocks))
    ]
    return min(tilings, key=lambda tiling: expected_cost(cpu, conv, tiling))


def define_parts(cfg: Config, blocks: int, tile: Tile, default: int) -> int:
    """The knob "parts", rounded down to a divisor of the number of panels."""
    most = cfg.define_knob("parts", range(1, min(blocks, 4 * cfg.hardware.cores) + 1), default)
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
        likely, best = tile_candidates(cpu, usual), best_tiling(cpu, conv).tile
        group = out_blocks(cpu, conv) // conv.groups if conv.groups > 1 else 0
        default = best_tiling(cpu, conv, (tiles.define_tile(cfg, likely, best, within=group),))
    rows = cfg.define_knob("band_rows", tiles.divisors(usual.out_shape[2]), default.band_rows)
    parts = define_parts(
        cfg, out_blocks(cpu, conv), default.tile, min(default.parts, 4 * cpu.cores)
    )
    prefetch = tiles.define_prefetch(cfg, microkernel(cpu), pixels_per_weight(conv))
    tiling = DirectTiling(default.tile, rows, parts, prefetch)
    return replace(tiling, slabs=_slabs(cpu, usual, tiling))
