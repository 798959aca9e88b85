"""The batched matrix product under convolutions and dense layers, whose input is never stored.

A work-item keeps a tile of pixels by channel blocks in registers. Neighbouring items take
neighbouring pixels, so their loads of the input coalesce and they read the same weights; the cache
does the sharing, which suits GPUs without local memory too. When the output is too small to fill
the device, the sum is cut into slices, which the items of a group add up through local memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import s_tir, te

from tvm_ext.config import Config
from tvm_ext.gpus import Gpu
from tvm_ext.hardware import FLOAT_BYTES
from tvm_ext.schedules.gpu import items
from tvm_ext.schedules.gpu.items import ceil_div, covering, powers_of_two

_MAX_SLICES = 32


@dataclass(frozen=True)
class Product:
    """`batch` products of `pixels` by `blocks` vectors, each summed over taps and chunks.

    A chunk is the `chunk_size` input channels that one load brings.
    """

    batch: int
    blocks: int
    pixels: int
    chunks: int
    chunk_size: int
    taps: tuple[int, ...] = (1, 1)


@dataclass(frozen=True)
class Plan:
    """A work-item's tile; a work-group's items along pixels, blocks and the sum; the unrolling."""

    pixels: int
    blocks: int
    across: int
    down: int
    slices: int
    unroll: int = 1

    @property
    def threads(self) -> int:
        """The size of a work-group."""
        return self.across * self.down * self.slices


def _grid(product: Product, plan: Plan) -> tuple[int, int, int]:
    """The work-groups along the batch, the blocks and the pixels."""
    panels = ceil_div(product.blocks, plan.blocks * plan.down)
    return product.batch, panels, ceil_div(product.pixels, plan.pixels * plan.across)


def _tiles(gpu: Gpu, product: Product) -> list[tuple[int, int]]:
    sizes = itertools.product(
        powers_of_two(min(8, covering(product.pixels))),
        powers_of_two(min(4, covering(product.blocks))),
    )
    return [(pixels, blocks) for pixels, blocks in sizes if pixels * blocks <= gpu.accumulators]


def _slice_counts(gpu: Gpu, product: Product) -> list[int]:
    most = min(_MAX_SLICES, gpu.max_threads) if gpu.local_memory else 1
    return [count for count in range(1, most + 1) if product.chunks % count == 0]


def _shapes(gpu: Gpu, product: Product) -> list[tuple[int, int]]:
    sizes = itertools.product(
        powers_of_two(min(64, covering(product.pixels))),
        powers_of_two(min(32, covering(product.blocks))),
    )
    return [(across, down) for across, down in sizes if across * down <= gpu.max_threads]


def _fits(gpu: Gpu, plan: Plan) -> bool:
    shared = plan.threads * plan.pixels * plan.blocks * gpu.lanes * FLOAT_BYTES
    return plan.threads <= gpu.max_threads and (plan.slices == 1 or shared <= gpu.local_memory)


def cost(gpu: Gpu, product: Product, plan: Plan) -> float:
    """The busiest core's time, in issue slots of one warp."""
    groups = ceil_div(math.prod(_grid(product, plan)), gpu.cores)
    warps = groups * ceil_div(plan.threads, gpu.warp)
    steps = math.prod(product.taps) * product.chunks // plan.slices
    tile, weights = plan.pixels * plan.blocks, plan.blocks * product.chunk_size
    arithmetic = tile * product.chunk_size * gpu.lanes
    # A load takes a turn of the cache for each line that the warp touches.
    rows = max(gpu.warp // plan.across, 1)
    input_lines = max(plan.across / 8, 1) * max(rows / plan.down, 1)
    loads = 4 * (plan.pixels * max(input_lines, 2) + weights * max(rows / 2, 2))
    ending = 30 * (2 + tile) + 20 * tile * (plan.slices > 1) + 20 * math.prod(product.taps)
    issue = warps * (steps * max(arithmetic + 4 * plan.pixels, loads) + ending)
    # What a group reads is shared within it, and comes from beyond the core once.
    fetched = plan.across * plan.pixels + plan.down * weights
    traffic = 2 * groups * steps * plan.slices * fetched
    # Few warps cannot hide the wait for each step's loads.
    waiting = steps * (600 + 2 * arithmetic) if gpu.warp > 1 else 0
    return math.hypot(issue, traffic, waiting * max(warps * gpu.warp / (2 * gpu.resident), 1))


@functools.lru_cache(maxsize=1024)
def best_plan(gpu: Gpu, product: Product) -> Plan:
    """The plan that `cost` likes best."""
    choices = itertools.product(
        _tiles(gpu, product), _shapes(gpu, product), _slice_counts(gpu, product)
    )
    plans = (Plan(*tile, *shape, slices) for tile, shape, slices in choices)
    return min((p for p in plans if _fits(gpu, p)), key=lambda plan: cost(gpu, product, plan))


def choose(cfg: Config, product: Product) -> Plan:
    """Define the knobs, and return the plan that they describe, shrunk to the device's limits."""
    gpu = items.gpu_of(cfg)
    best = best_plan(gpu, product)
    pixels, blocks = cfg.define_knob("tile", _tiles(gpu, product), (best.pixels, best.blocks))
    across, down = cfg.define_knob("group", _shapes(gpu, product), (best.across, best.down))
    most = cfg.define_knob("slices", _slice_counts(gpu, product), best.slices)
    unroll = cfg.define_knob("unroll", [1, 2, 4], 1 if gpu.warp == 1 else 2)
    plan = Plan(pixels, blocks, across, down, 1, unroll)
    sliced = (replace(plan, slices=n) for n in _slice_counts(gpu, product)[::-1] if n <= most)
    return next(each for each in sliced if _fits(gpu, each))


def sums(
    cfg: Config, product: Product, read: Callable[..., Any], weight: Callable[..., Any]
) -> Callable[..., Any]:
    """The stages "patch", "sums" and "partial". Returns the total at (batch, block, pixel, lane).

    The input is `read(batch, pixel, tap_y, tap_x, chunk, channel in the chunk)`, and its factor is
    `weight(batch, block, tap_y, tap_x, chunk, channel in the chunk, lane)`.
    """
    plan, lanes = choose(cfg, product), items.gpu_of(cfg).lanes
    batch, panels, strips = _grid(product, plan)
    steps = product.chunks // plan.slices

    def gather(image: Any, strip: Any, part: Any, x: Any, *rest: Any) -> Any:
        tap_y, tap_x, step, pixel, channel = rest
        at = te.min((strip * plan.pixels + pixel) * plan.across + x, product.pixels - 1)
        return read(image, at, tap_y, tap_x, part * steps + step, channel)

    depth = (*product.taps, steps)
    shape = (batch, strips, plan.slices, plan.across, *depth, plan.pixels, product.chunk_size)
    patch = te.compute(shape, lambda *at: gather(*at), "patch")
    names = ("tap_y", "tap_x", "step", "channel")
    axes = [
        te.reduce_axis((0, n), name) for n, name in zip((*depth, shape[-1]), names, strict=True)
    ]

    def term(*at: Any) -> Any:
        image, panel, strip, part, block, pixel, y, x, lane = at
        tap_y, tap_x, step, channel = axes
        column = te.min((panel * plan.down + y) * plan.blocks + block, product.blocks - 1)
        factor = weight(image, column, tap_y, tap_x, part * steps + step, channel, lane)
        value = patch[image, strip, part, x, tap_y, tap_x, step, pixel, channel]
        return te.sum(value * factor, axis=axes)

    in_group = (plan.slices, plan.blocks, plan.pixels, plan.down, plan.across, lanes)
    own = te.compute((batch, panels, strips, *in_group), term, "sums")
    partial = te.compute(own.shape, lambda *at: own[at], "partial")

    def total(image: Any, block: Any, pixel: Any, lane: Any) -> Any:
        group = (image, block // (plan.blocks * plan.down), pixel // (plan.pixels * plan.across))
        tile = (block % plan.blocks, pixel // plan.across % plan.pixels)
        item = (block // plan.blocks % plan.down, pixel % plan.across)
        return items.tree([partial(*group, n, *tile, *item, lane) for n in range(plan.slices)])

    return total


def schedule(cfg: Config, product: Product, sch: s_tir.Schedule, loops: Sequence[Any]) -> None:
    """Schedule `sums`, given the loops (batch, block, pixel, lane) of the stage that reads it."""
    plan = choose(cfg, product)
    image, block, pixel, lane = loops
    panel, y, block = sch.split(block, [None, plan.down, plan.blocks])
    strip, pixel, x = sch.split(pixel, [None, plan.pixels, plan.across])
    sch.reorder(image, panel, strip, y, x, block, pixel, lane)
    partial = items.place(sch, "partial", strip, "shared" if plan.slices > 1 else "local")
    for loop, axis in ((image, "z"), (panel, "y"), (strip, "x")):
        sch.bind(loop, f"blockIdx.{axis}")
    tile = [block, pixel]
    if plan.slices > 1:
        # Idle slices stay out of the indices. Past the tile's end, TVM would enlarge "partial".
        finishers = math.gcd(plan.slices, plan.blocks * plan.pixels)
        turn, part = sch.split(sch.fuse(block, pixel), [None, finishers])
        sch.reorder(part, y, x, turn)
        _, idle = sch.split(sch.add_unit_loop(part), [1, plan.slices // finishers])
        sch.bind(sch.fuse(idle, part), "threadIdx.z")
        tile = [turn]
    sch.bind(y, "threadIdx.y")
    sch.bind(x, "threadIdx.x")
    items.flatten(sch, [*tile, lane])

    *_, part, block, pixel, y, x, lane = partial
    sch.reorder(part, y, x, block, pixel, lane)
    if plan.slices > 1:
        items.bind(sch, part, plan.slices, "z")
    items.bind(sch, y, plan.down, "y")
    own = items.place(sch, "sums", items.bind(sch, x, plan.across, "x"))
    items.flatten(sch, [block, pixel, lane])

    *_, block, pixel, y, x, lane, tap_y, tap_x, step, channel = own
    sch.reorder(y, x, tap_y, tap_x, step, channel, block, pixel, lane)
    if product.chunks == plan.slices and product.taps[1] <= 7:
        sch.unroll(tap_x)
    _, step = items.unroll_by(sch, step, plan.unroll * (4 if product.chunk_size == 1 else 1))
    items.flatten(sch, items.place(sch, "patch", step)[-2:])
    items.flatten(sch, [channel, block, pixel, lane])
    sch.decompose_reduction("sums", tap_y)
