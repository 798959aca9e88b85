"""Where Winograd's inner product applies, how it is cut into tasks, and what that should cost."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import conv2d_pointwise as pointwise
from tvm_ext.schedules.cpu import loops, planning, tiles
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.x86.paired_tile import BLOCKS, LANES, PIXELS, runs_on
from tvm_ext.support.integers import ceil_div
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Conv2D, Dense

Layer: TypeAlias = Conv2D | Dense

#: For a vector of the input and for one of the output, beyond a plain tile's; in FMA issue slots.
_SCALING_COST, _FINISHING_COST = 4, 14
#: Beside a plain tile's, on a Zen 3, which has two adders beside its two FMA pipes.
_SPEED = 1.17
_MOST_BAND_TILES = 64


class Product(NamedTuple):
    """A layer as `rows` of `depth` inputs, in `steps` of two vectors, by `panels` of outputs."""

    rows: int
    depth: int
    steps: int
    panels: int

    @classmethod
    def of(cls, layer: Layer) -> "Product":
        depth = layer.weight_shape[1]
        is_dense = isinstance(layer, Dense)
        rows = math.prod(layer.shape[:-1] if is_dense else (layer.shape[0], *layer.out_shape[2:]))
        panels = ceil_div(layer.out_channels, BLOCKS * LANES)
        return cls(rows, depth, ceil_div(depth, 2 * LANES), panels)

    def bands(self, cpu: Cpu, band_tiles: int, parts: int) -> tuple[int, int]:
        """Enough equal bands to give every core as many tasks, and the tiles of them all."""
        count, step = ceil_div(self.rows, PIXELS), cpu.cores // math.gcd(cpu.cores, parts)
        return ceil_div(count, band_tiles * step) * step, count


@dataclass(frozen=True)
class Tiling:
    """The most register tiles of a band, the parts of the panels, and the slabs of a panel."""

    band_tiles: int
    parts: int
    slabs: int
    prefetch: bool


def applies(cpu: Cpu, layer: Layer) -> bool:
    """Whether `cpu` has the tile, and this is a plain product by known weights, in vectors."""
    if not runs_on(cpu) or is_open(layer.weight_shape) or not layer.constant_weights:
        return False
    if isinstance(layer, Dense):
        return not any(size % LANES for size in layer.weight_shape)
    return layer.groups == 1 and layer.in_channels >= LANES and pointwise.applies(cpu, layer)


def _cost(cpu: Cpu, band_tiles: int, parts: int, layer: Layer) -> float:
    """The busiest core's time, in FMA issue slots."""
    product, far = Product.of(layer), tiles.far_cost(cpu)
    bands, count = product.bands(cpu, band_tiles, parts)
    rows, inputs = ceil_div(count, bands) * PIXELS, product.steps * 2 * LANES
    blocks, waves = ceil_div(product.panels, parts) * BLOCKS, loops.waves(bands * parts, cpu)
    arithmetic = rows * blocks * (inputs / _SPEED + _FINISHING_COST)
    scaling = rows * inputs / LANES * (_SCALING_COST + far)
    own_parts, weights = ceil_div(parts, cpu.cores), inputs * blocks
    stay = weights * cpu.vector_bytes + rows * inputs * FLOAT_BYTES <= cpu.l2 * 0.75
    again = 0 if stay else (waves - own_parts) * weights * far / 6
    work = waves * (arithmetic + scaling) + again
    return tiles.with_weights(microkernel(cpu), work, own_parts * weights)


@functools.lru_cache(maxsize=256)
def _ranked(cpu: Cpu, layer: Layer) -> list[tuple[float, int, int]]:
    """Costs with the tiles of a band and the parts, the cheapest first. A band fits half of L2."""
    product = Product.of(typical(layer))
    most = min(max(cpu.l2 // 2 // (PIXELS * product.depth * FLOAT_BYTES), 1), _MOST_BAND_TILES)
    wishes = range(1, 2 * cpu.cores + 1)
    counts = {ceil_div(product.panels, ceil_div(product.panels, each)) for each in wishes}
    scored = [
        (planning.expected(layer, functools.partial(_cost, cpu, band, parts)), band, parts)
        for band in {ceil_div(most, each) for each in (1, 2, 4)}
        for parts in counts
    ]
    return sorted(scored, key=lambda each: (each[0], -each[1], each[2]))


def choose(cfg: Config, layer: Layer) -> Tiling:
    """Define the knobs, and return the tiling that they describe."""
    cpu, product = cfg.hardware, Product.of(typical(layer))
    _, bands, counts = zip(*_ranked(cpu, layer), strict=True)
    band = cfg.define_shortlist("band_tiles", bands, range(1, _MOST_BAND_TILES + 1))
    parts = cfg.define_shortlist("parts", counts, range(1, product.panels + 1))
    # Sixteen steps of weights fill half of a usual L1.
    steps = cfg.define_knob("slab_steps", (4, 8, 16, 32), 16)
    prefetch = tiles.define_prefetch(cfg, microkernel(cpu), min(band * PIXELS, product.rows))
    return Tiling(band, parts, ceil_div(product.steps, steps), prefetch)
