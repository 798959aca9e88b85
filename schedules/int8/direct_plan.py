"""How the direct algorithm is cut into tasks and tiles, and what that is expected to cost."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import loops, planning
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.dots import Dot
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import excess, results, tile, weights
from tvm_ext.schedules.int8.geometry import Geometry, is_unpadded
from tvm_ext.schedules.int8.staging import evenly
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads.quantized_products import Product

#: Instructions around a tile, around a run of its steps, and around a task.
TILE_COST, _RUN_COST, TASK_COST = 20, 6, 300
#: In instructions, the wait for one byte from beyond L2 that arithmetic does not hide.
FAR_BYTE_COST = 0.15
#: In a row of so many tiles, the last one's overlap costs less than each pixel's own address.
_LONG_ROW = 10


class Plan(NamedTuple):
    """A task is a band of `rows` output rows, and one of `shares` of a part's panels."""

    instruction: str
    pixels: int
    blocks: int
    rows: int
    shares: int

    @property
    def tile(self) -> Tile:
        return Tile(self.pixels, self.blocks)


def dot_named(cpu: Cpu, instruction: str) -> Dot:
    return next(each for each in integer_unit(cpu).dots if each.instruction == instruction)


def choose(cfg: Config, product: Product) -> Plan:
    return cfg.define_knob("plan", [plan for _, plan in ranked(cfg.hardware, product)])


def splits(dot: Dot, product: Product) -> bool:
    """Whether the microkernel is exact only on a band that has given up its `Excess`."""
    is_aligned = Geometry.of(product.layer).depth % dot.depth == 0
    may_pay = bool(dot.pair_bound) and product.rectified and is_aligned
    return may_pay and dot.weight_bound < product.weight_bound and not product.has_weight_zero


def reads_in_place(geometry: Geometry, dot: Dot, product: Product) -> bool:
    """Whether the input already is what staging would make of it."""
    conv = geometry.conv
    is_whole = conv.groups == 1 and is_unpadded(conv.padding) and geometry.runs[2] % dot.depth == 0
    # A tile may reach past the end of an open band.
    is_whole &= not geometry.is_open
    return is_whole and product.dtype == dot.types.pixels and not splits(dot, product)


def stays_in_rows(geometry: Geometry, pixels: int) -> bool:
    """Whether tiles keep within a row. Otherwise each pixel needs an address of its own."""
    width = geometry.conv.out_shape[3]
    if is_open(width):
        return bool(geometry.spread) or typical(width) >= _LONG_ROW * pixels
    return bool(geometry.spread) or (width >= pixels and -width % pixels <= width / 32)


def bands(cpu: Cpu, geometry: Geometry, plan: Plan, at: Geometry | None = None) -> tuple[int, int]:
    """Their count and their rows. Open ones have about as many pixels as at the typical sizes.

    `at` is the open `geometry` at some sizes.
    """
    batch, _, rows, columns = geometry.conv.out_shape
    if not geometry.is_open:
        return ceil_div(rows, plan.rows), plan.rows
    height, width = (at or geometry).conv.out_shape[2:]
    others = plan.shares * geometry.parts * (1 if is_open(batch) else batch)
    multiple = cpu.cores // math.gcd(cpu.cores, others)
    return evenly(height, height * width, plan.rows * typical(columns), multiple)


def tiles_in_band(geometry: Geometry, pixels: int, rows: int) -> int:
    width = geometry.conv.out_shape[3]
    if stays_in_rows(geometry, pixels):
        return rows * ceil_div(width, pixels)
    return ceil_div(rows * width, pixels)


@functools.lru_cache(maxsize=1024)
def ranked(cpu: Cpu, product: Product) -> list[tuple[float, Plan]]:
    """The best plans, each with the instructions of the busiest core."""
    if is_open(product):
        usual = [plan for _, plan in ranked(cpu, typical(product))]
        return sorted(
            (planning.expected(product, functools.partial(_cost_of, cpu, product, it)), it)
            for it in usual
        )
    geometry, found = Geometry.of(product.layer), []
    height, width = geometry.conv.out_shape[2:]
    dots = integer_unit(cpu).dots
    for dot in [*weights.usable(dots, product), *(it for it in dots if splits(it, product))]:
        pixels = width if geometry.spread else height * width
        tiles = tile.candidates(dot, pixels, geometry.channels, product.has_weight_zero)

        def rough(it: Tile, dot: Dot = dot) -> float:
            panels = ceil_div(geometry.channels, it.blocks * dot.lanes)
            return (
                panels * tiles_in_band(geometry, it.pixels, height) * _tile_cost(geometry, dot, it)
            )

        for each in sorted(tiles, key=rough)[:4]:
            plans = _plans(cpu, geometry, dot, each)
            found += sorted((_cost(cpu, product, geometry, dot, plan), plan) for plan in plans)[:4]
    return sorted(found)


def _cost_of(cpu: Cpu, product: Product, plan: Plan, sample: Product) -> float:
    geometry = Geometry.of(sample.layer)
    rows = bands(cpu, Geometry.of(product.layer), plan, geometry)[1]
    return _cost(cpu, sample, geometry, dot_named(cpu, plan.instruction), plan._replace(rows=rows))


def _plans(cpu: Cpu, geometry: Geometry, dot: Dot, it: Tile) -> Iterator[Plan]:
    height, width = geometry.conv.out_shape[2:]
    panels = ceil_div(geometry.channels, it.blocks * dot.lanes)
    counts = {1, *(cpu.cores * round(1.5**power) for power in range(24))}
    counts |= {cpu.cores // 2 or 1, cpu.cores // 4 or 1}
    heights = {ceil_div(height, count) for count in counts}
    if width == 1:
        heights = {min(ceil_div(rows, it.pixels) * it.pixels, height) for rows in heights}
    shares = {min(cpu.cores // divisor or 1, panels) for divisor in (1, 2, 4, cpu.cores)}
    for rows in heights | {ceil_div(it.pixels, width)}:
        if rows * width >= it.pixels:
            yield from (Plan(dot.instruction, *it, rows, each) for each in shares)


def _tile_cost(geometry: Geometry, dot: Dot, it: Tile) -> float:
    rows, runs, length = geometry.runs
    summing = rows * runs * (ceil_div(length, dot.depth) * dot.step_cost(it) + _RUN_COST)
    # Narrowing takes a lone vector as many instructions as a pair.
    finishing = it.pixels * (it.blocks + it.blocks % 2 / 3) * results.COST
    is_flat = geometry.conv.out_shape[3] == 1 or stays_in_rows(geometry, it.pixels)
    return summing + finishing + TILE_COST + (0 if is_flat else 6 * it.pixels)


def _cost(cpu: Cpu, product: Product, geometry: Geometry, dot: Dot, plan: Plan) -> float:
    batch, _, height, width = geometry.conv.out_shape
    lanes = plan.blocks * dot.lanes
    panels = ceil_div(ceil_div(geometry.channels, lanes), plan.shares)
    tasks = loops.waves(batch * ceil_div(height, plan.rows) * geometry.parts * plan.shares, cpu)
    terms = geometry.span(0, plan.rows) * geometry.span(1, width) * geometry.depth
    staged, panel = terms * (1 + (dot.types.pixels == "int16")), math.prod(geometry.runs) * lanes
    summing = panels * tiles_in_band(geometry, plan.pixels, plan.rows)
    summing *= _tile_cost(geometry, dot, plan.tile)  # type: ignore[assignment]
    staging = 0 if reads_in_place(geometry, dot, product) else 4 * staged / cpu.vector_bytes
    if splits(dot, product):
        staging += excess.COST * staged / cpu.vector_bytes + summing / 20
    # Every panel passes over the band's pixels, and writes a part of each line of its results.
    touched = staged + panel + plan.rows * width * panels * lanes
    crowding = 1.0 if touched <= cpu.l1 * 0.8 else 1.03 if touched <= cpu.l2 / 2 else 1.2
    crowding += max(staged / cpu.l2 - 0.5, 0)
    passes = tasks if panels * panel > cpu.l2 / 2 else min(tasks, geometry.parts)
    waiting = FAR_BYTE_COST * (passes * panels * panel + tasks * terms * (plan.shares > 1))
    return tasks * (summing * crowding + staging + TASK_COST) + waiting
