"""Winograd's 3 x 3 convolution in integers, with exactly the direct algorithm's sums.

The transforms have whole coefficients, and give a multiple of each sum: 4 times for F(2, 3), and
576 = 9 * 64 times for F(4, 3). All arithmetic is modulo 2**32, where 9 has an inverse. So a sum
comes back whole if it fits the bits that the power of two leaves, and input channels are taken in
slabs that are thin enough for that.

Weights stay one byte each. A task transforms them as it goes, which its tiles repay.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules import vectors
from tvm_ext.schedules.cpu import loops, planning, written
from tvm_ext.schedules.cpu.tiles import ceil_div, divisors
from tvm_ext.schedules.dots import WORDS, Dot
from tvm_ext.schedules.instruction_sets import integer_unit
from tvm_ext.schedules.int8 import direct_plan, results, staging, tile, weights
from tvm_ext.schedules.int8.results import Writer
from tvm_ext.schedules.int8.staging import Conversion, Stager, start
from tvm_ext.schedules.int8.transforms import Transform, times
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support.code import Index, Ref
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Conv2D, Workload
from tvm_ext.workloads.quantized_products import Product

VERSION = 1

#: Planes whose distance is a power of two would all fall into one set of the cache.
_SKEW = 32
#: The most input channels in a slab, whose transformed weights should stay near the core.
_DEEPEST = 256


class Plan(NamedTuple):
    """A task has `tiles` tiles and one of `shares` of the panels, `slab` steps at a time."""

    instruction: str
    pixels: int
    blocks: int
    tiles: int
    shares: int
    slab: int


def applies(product: Product) -> bool:
    conv = product.layer
    if not isinstance(conv, Conv2D) or conv.transposed or conv.groups > 1 or is_open(conv.padding):
        return False
    return conv.kernel == (3, 3) and conv.strides == conv.dilation == (1, 1)


def _grid(transform: Transform, product: Product) -> tuple[int, int, int]:
    """The images, and the rows and columns of tiles in each."""
    batch, _, height, width = product.layer.out_shape
    return batch, ceil_div(height, transform.outputs), ceil_div(width, transform.outputs)


def _cut(transform: Transform, cpu: Cpu, product: Product, plan: Plan) -> tuple[int, int]:
    """The count of bands and the tiles in each, for a layer whose sizes were open when planned."""
    total = math.prod(_grid(transform, product))
    return staging.evenly(total, total, plan.tiles, cpu.cores // math.gcd(cpu.cores, plan.shares))


@functools.lru_cache(maxsize=1024)
def ranked(transform: Transform, cpu: Cpu, product: Product) -> list[tuple[float, Plan]]:
    """The best plans, each with the instructions of the busiest core."""
    dot = next(each for each in integer_unit(cpu).dots if each.types == WORDS)
    if is_open(product):

        def cost(plan: Plan, sample: Product) -> float:
            tiles = _cut(transform, cpu, sample, plan)[1]
            return _cost(transform, cpu, sample, dot, plan._replace(tiles=tiles))

        usual = [plan for _, plan in ranked(transform, cpu, typical(product))]
        return sorted((planning.expected(product, functools.partial(cost, it)), it) for it in usual)
    total, channels = math.prod(_grid(transform, product)), product.layer.out_channels
    steps = ceil_div(product.layer.shape[1], dot.depth)
    deepest = (2 ** (31 - transform.shift) - 1) // (9 * 128 * product.weight_bound)
    slabs = [each for each in divisors(steps) if each * dot.depth <= min(deepest, _DEEPEST)]
    counts = {1, cpu.cores // 2 or 1, *(cpu.cores * round(1.4**power) for power in range(24))}
    plans = {
        Plan(dot.instruction, *it, tiles, min(shares, ceil_div(channels, it[1] * dot.lanes)), slab)
        for tiles in {ceil_div(total, count) for count in counts}
        for it in sorted(tile.candidates(dot, tiles, channels), key=_by_speed(dot, tiles))[:3]
        for shares in {1, cpu.cores // 2 or 1, cpu.cores}
        for slab in slabs[-3:]
    }
    return sorted((_cost(transform, cpu, product, dot, plan), plan) for plan in plans)[:24]


def _step_cost(dot: Dot, tiles: int, it: Tile) -> float:
    """For all the tiles, of which the last few make a lower register tile."""
    whole, tail = divmod(tiles, it.pixels)
    return whole * dot.step_cost(it) + (tail and dot.step_cost(Tile(tail, it.blocks)))


def _by_speed(dot: Dot, tiles: int) -> Callable[[Tile], float]:
    return lambda it: _step_cost(dot, tiles, it) / it.blocks


def _cost(transform: Transform, cpu: Cpu, product: Product, dot: Dot, plan: Plan) -> float:
    planes, depth, width = transform.side**2, product.layer.shape[1], plan.blocks * dot.lanes
    it, steps = Tile(plan.pixels, plan.blocks), ceil_div(depth, dot.depth)
    panels = ceil_div(ceil_div(product.layer.out_channels, width), plan.shares)
    bands = ceil_div(math.prod(_grid(transform, product)), plan.tiles)
    vectors_wide = width / integer_unit(cpu).lanes
    around = direct_plan.TILE_COST * ceil_div(plan.tiles, it.pixels) + 7 * plan.tiles * vectors_wide
    summing = planes * (steps * _step_cost(dot, plan.tiles, it) + steps / plan.slab * around)
    of_weights = planes * depth * vectors_wide / 2 * 7
    finishing = transform.outputs**2 * (results.COST + 2)
    of_inputs = plan.tiles * planes * ceil_div(2 * depth, cpu.vector_bytes) * 14
    scratch = planes * (plan.tiles * (2 * depth + 6 * width) + 2 * plan.slab * dot.depth * width)
    # Transformed inputs are read in order, so a part of them may lie in the next cache.
    crowding = 1 + max(scratch / cpu.l2 - 0.6, 0) / 4 + max(scratch / cpu.l2 - 1.5, 0) * 2
    panel = summing + of_weights + plan.tiles * vectors_wide * finishing
    task = (of_inputs + panels * panel) * crowding + direct_plan.TASK_COST
    waiting = direct_plan.FAR_BYTE_COST * panels * width * product.terms
    return loops.waves(bands * plan.shares, cpu) * (task + waiting)


def _choose(transform: Transform, cfg: Config, product: Product) -> tuple[Plan, Dot]:
    plan = cfg.define_knob("plan", [each for _, each in ranked(transform, cfg.hardware, product)])
    return plan, direct_plan.dot_named(cfg.hardware, plan.instruction)


def _signed(product: Product) -> Conversion:
    """Centred bytes halve the largest sum."""
    return Conversion("int16", -128 if product.dtype == "uint8" else 0)


@dataclass(frozen=True)
class Winograd:
    """The template of one transform."""

    transform: Transform

    def pack(
        self, cfg: Config, workload: Workload, given: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """The weights become (panel, step, row, column, lane, depth)."""
        product = results.product_of(workload)
        plan, dot = _choose(self.transform, cfg, product)
        channels = weights.panel_channels(product.layer.out_channels, plan.blocks * dot.lanes)

        def arrange(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            by_taps = weights.in_steps(np.moveaxis(weight[channels], 2, -1), dot.depth)
            return np.moveaxis(by_taps, 3, 1), channels

        return weights.packed(product, given, _signed(product).shift, arrange)

    def compute(self, cfg: Config, workload: Workload, *inputs: te.Tensor) -> te.Tensor:
        kernel = functools.partial(_Kernel, self.transform)
        return results.product_kernel(cfg, workload, inputs, lambda *it: kernel(*it).write())


class _Kernel:
    def __init__(self, transform: Transform, cfg: Config, product: Product, writer: Writer) -> None:
        assert isinstance(product.layer, Conv2D)
        self.transform, self.product, self.conv = transform, product, product.layer
        self.writer, self.code, self.given = writer, writer.code, writer.tensors[0]
        self.plan, self.dot = _choose(transform, cfg, product)
        self.width, self.planes = self.plan.blocks * self.dot.lanes, transform.side**2
        self.steps = ceil_div(self.conv.in_channels, self.dot.depth)
        #: The elements of one tile's transformed inputs, of a plane of those, and of weights.
        self.depth = self.steps * self.dot.depth
        self.input_plane = self.plan.tiles * self.depth + _SKEW
        self.weight_plane = self.plan.slab * self.width * self.dot.depth + _SKEW
        self.sum_plane = self.plan.tiles * self.width + _SKEW // 2
        grid, held = _grid(transform, product), self.code.held
        cut = ceil_div(math.prod(grid), self.plan.tiles), self.plan.tiles
        if is_open(product):
            cut = _cut(transform, cfg.hardware, product, self.plan)
        self.grid, self.shape, self.out_shape, (self.bands, self.tiles) = (
            list(map(held, each)) for each in (grid, self.conv.shape, self.conv.out_shape, cut)
        )

    def write(self) -> None:
        code, plan = self.code, self.plan
        total, bands = math.prod(self.grid), self.bands
        panels = ceil_div(self.conv.out_channels, self.width)
        share = ceil_div(panels, plan.shares)
        work = loops.planned_work(self.conv.flops) / 8 / self.dot.lanes
        with written.spread(code, ceil_div(panels, share) * bands, work) as task:
            first_tile = code.let(code.index(start(task % bands, self.tiles, total)))
            inputs = code.local(self.planes * self.input_plane, dtype="int16")
            factors = code.local(self.planes * self.weight_plane, dtype="int16")
            sums = code.local(self.planes * self.sum_plane, dtype="int32")
            totals = code.local(plan.tiles * self.transform.outputs**2 * self.width, dtype="int32")
            with code.loop(self.tiles) as at:
                self._transform_input(inputs, at, first_tile + at)
            first = task // bands * share
            with code.loop(tirx.min(panels - first, share)) as at:
                number = first + at
                panel = weights.Panel.load(
                    code, self.product, self.given, self.dot, plan.blocks, number
                )
                with code.loop(self.steps // plan.slab) as slab:
                    self._transform_weights(factors, panel, number * self.steps + slab * plan.slab)
                    self._multiply(inputs, factors, sums, slab)
                    with code.loop(self.tiles) as each, code.loop(plan.blocks) as block:
                        self._transform_output(sums, totals, each, block, slab)
                channel = code.let(code.index(start(number, self.width, self.conv.out_channels)))
                with code.loop(self.tiles) as each:
                    self._finish(totals, each, first_tile + each, panel, channel)

    def _corner(self, number: Index) -> list[Index]:
        """The image of a tile, and the row and the column of its first output."""
        _, rows, columns = self.grid
        at = (number // columns % rows, number % columns)
        found = [number // (rows * columns), *(each * self.transform.outputs for each in at)]
        let = self.code.held if is_open(self.conv) else self.code.let
        return [let(self.code.index(each)) for each in found]

    def _transform_input(self, inputs: Ref, at: Index, number: Index) -> None:
        code, side, (_, channels, height, width) = self.code, self.transform.side, self.shape
        image, top, left = self._corner(number)
        patch, zero = code.local(self.planes * self.depth, dtype="int16"), self.given["zero"][0]
        stager = Stager(
            code, patch, self.given["data"], zero, _signed(self.product), self.writer.unit
        )
        with code.loop(side) as down, code.loop(side) as across:
            row, column = top + down - self.conv.padding[0], left + across - self.conv.padding[1]
            inside = tirx.all(row >= 0, row < height, column >= 0, column < width)
            to = (down * side + across) * self.depth
            with stager.unless_padding(inside, to, channels):
                stager.copy(to, ((image * height + row) * width + column) * channels, channels)
            stager.fill(to + channels, self.depth - channels)
        for first, lanes in staging.covering(code, self.depth, 2 * self.writer.unit.lanes):
            half = code.local(self.planes * lanes, dtype="int16")
            with code.loop(side) as across:
                places = ((row * side + across) * self.depth + first for row in range(side))
                column = [code.let(patch.load(each, lanes)) for each in places]
                for row, value in enumerate(self.transform.of_inputs(*column)):
                    half.store((row * side + across) * lanes, value)
            with code.loop(side) as down:
                line = [code.let(half.load((down * side + i) * lanes, lanes)) for i in range(side)]
                for i, value in enumerate(self.transform.of_inputs(*line)):
                    plane = (down * side + i) * self.input_plane
                    inputs.store(plane + at * self.depth + first, value)

    def _transform_weights(self, factors: Ref, panel: weights.Panel, first: Index) -> None:
        code, transform, size = self.code, self.transform, self.dot.lanes * self.dot.depth
        with code.loop(self.plan.slab) as step:
            for block in range(self.plan.blocks):
                taps = [code.let(panel.weights((first + step) * 9 + i, block)) for i in range(9)]
                columns = [transform.of_weights(*taps[i::3]) for i in range(3)]
                for down, line in enumerate(zip(*columns, strict=True)):
                    for across, value in enumerate(transform.of_weights(*map(code.let, line))):
                        plane = (down * transform.side + across) * self.weight_plane
                        factors.store(plane + (step * self.plan.blocks + block) * size, value)

    def _multiply(self, inputs: Ref, factors: Ref, sums: Ref, slab: Index) -> None:
        code, plan, dot = self.code, self.plan, self.dot
        size = dot.lanes * dot.depth
        with code.loop(self.planes) as plane:

            def factor(step: Index, block: int) -> Expr:
                at = plane * self.weight_plane + (step * plan.blocks + block) * size
                return factors.load(at, size)

            for first, count in code.pieces(self.tiles, plan.pixels):
                zeros = results.zeros(dot.lanes)
                totals = tile.Sums(code, dot, Tile(count, plan.blocks), [zeros] * plan.blocks)
                origin = plane * self.input_plane + slab * plan.slab * dot.depth
                places = [origin + (first + pixel) * self.depth for pixel in range(count)]
                totals.add(inputs, places, plan.slab, factor)
                for pixel in range(count):
                    to = plane * self.sum_plane + (first + pixel) * self.width
                    for block, value in enumerate(totals.of(pixel)):
                        sums.store(to + block * dot.lanes, value)

    def _transform_output(
        self, sums: Ref, totals: Ref, at: Index, block: Index, slab: Index
    ) -> None:
        """Add a slab's sums for one block of one tile to the totals."""
        code, transform, lanes = self.code, self.transform, self.dot.lanes
        side, outputs = transform.side, transform.outputs
        half = code.local(outputs * side * lanes, dtype="int32")
        with code.loop(side) as across:
            planes = ((row * side + across) * self.sum_plane for row in range(side))
            column = [sums.load(each + at * self.width + block * lanes, lanes) for each in planes]
            for row, value in enumerate(transform.of_outputs(*map(code.let, column))):
                half.store((row * side + across) * lanes, value)
        inverse = int(results.wrapped(np.array(pow(transform.odd, -1, 2**32))))
        with code.loop(outputs) as down:
            line = [code.let(half.load((down * side + i) * lanes, lanes)) for i in range(side)]
            for across, multiple in enumerate(transform.of_outputs(*line)):
                value = code.let(times(multiple, inverse))
                value = value >> vectors.like(transform.shift, value)
                to = ((at * outputs + down) * outputs + across) * self.width + block * lanes
                if self.plan.slab < self.steps:
                    value += tirx.Select(slab > 0, totals.load(to, lanes), results.zeros(lanes))
                totals.store(to, value)

    def _finish(
        self, totals: Ref, at: Index, number: Index, panel: weights.Panel, channel: Index
    ) -> None:
        code, outputs, lanes = self.code, self.transform.outputs, self.dot.lanes
        (_, channels, height, width), (image, top, left) = self.out_shape, self._corner(number)
        with (
            code.loop(tirx.min(height - top, outputs)) as down,
            code.loop(tirx.min(width - left, outputs)) as across,
        ):
            first = ((at * outputs + down) * outputs + across) * self.width
            sums = [totals.load(first + i * lanes, lanes) + it for i, it in enumerate(panel.starts)]
            to = ((image * height + top + down) * width + left + across) * channels + channel
            self.writer.write(sums, panel.scales, to, channel, min(self.width, channels))
