"""Attention with a streaming softmax, and with the queries in the lanes.

Scores are worked out transposed, so the softmax runs down the lanes and folds nothing. Keys and
values are the scalar factors of both products, and are read where they lie, whatever their
strides. Only a block of queries is transposed on the way in, and its result on the way out.
"""

import math
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering.vector_math import exp_up_to_one
from tvm_ext.schedules.cpu import loops, written
from tvm_ext.schedules.cpu.tiles import ceil_div, row_cost
from tvm_ext.schedules.cpu.written import ZERO, clamped, each_sum
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.support import code as coding
from tvm_ext.support.code import Code, Index, Ref
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Attention

VERSION = 1

#: A running maximum starts here and not at -inf, so that a hidden score less it is never a NaN.
_LOWEST = float(np.finfo("float32").min)
#: What the softmax costs for each vector of scores, in FMA issue slots.
_SOFTMAX_COST = 14


def applies(cpu: Cpu, attention: Attention) -> bool:
    """Whether the queries fill enough of a vector. Fewer are better served by separate products."""
    has_open_depth = is_open((attention.depth, attention.value_depth))
    return not has_open_depth and 2 * typical(attention.queries) >= cpu.lanes


@dataclass(frozen=True)
class Tiling:
    """`blocks` vectors of queries meet the keys in runs of `run`."""

    blocks: int
    run: int
    #: The heights of the two products' tiles.
    keys: int
    values: int


def choose(cfg: Config, attention: Attention) -> Tiling:
    """Define the knobs."""
    cpu, micro, attention = cfg.hardware, microkernel(cfg.hardware), typical(attention)
    vectors = ceil_div(attention.queries, cpu.lanes)

    def heights(blocks: int) -> tuple[int, int]:
        # The last tile of keys is whole too, so they are taken as a long row.
        keys = written.pixels_for(micro, blocks, attention.keys if attention.keys < 16 else 720)
        return keys, written.pixels_for(micro, blocks, attention.value_depth)

    def cost(blocks: int) -> float:
        keys, values = (Tile(height, blocks) for height in heights(blocks))
        scores = ceil_div(attention.keys, keys.pixels) * micro.step_cost(keys) * attention.depth
        rest = row_cost(micro, values, attention.value_depth, blocks) + blocks * _SOFTMAX_COST
        tasks = attention.heads * ceil_div(vectors, blocks)
        return ceil_div(tasks, cpu.cores) * (scores + rest * attention.keys)

    # Three vectors run at a third of the speed of two.
    widths = [n for n in (1, 2, 4) if n <= vectors and micro.fits(Tile(2, n))]
    blocks = cfg.define_knob("blocks", widths, min(widths, key=cost))
    keys, values = heights(blocks)
    # A run's scores and values share the L1 with the queries and the sums.
    row_bytes = (blocks * cpu.lanes + attention.value_depth) * FLOAT_BYTES
    runs = (32, 64, 128, 256)
    usual = max((n for n in runs if n * row_bytes <= cpu.l1), default=runs[0])
    count = ceil_div(attention.keys, cfg.define_knob("run", runs, usual))
    return Tiling(blocks, ceil_div(ceil_div(attention.keys, count), keys) * keys, keys, values)


def compute(cfg: Config, attention: Attention, *inputs: te.Tensor) -> te.Tensor:
    """Blocks of queries across the cores."""
    tiling, cpu = choose(cfg, attention), cfg.hardware
    per_head = ceil_div(attention.queries, tiling.blocks * cpu.lanes)
    names = [each.name for each in (*attention.inputs, *attention.outputs)]

    def write(code: Code, *tensors: Ref) -> None:
        work = loops.planned_work(attention.flops) / 2 / cpu.lanes
        with written.spread(code, attention.heads * per_head, work) as task:
            named = dict(zip(names, tensors, strict=True))
            _Block(code, cpu, attention, tiling, named, task // per_head, task % per_head).write()

    return coding.written("attention", write, inputs, [(attention.outputs[0].shape, "float32")])


class _Block:
    """Writes the code for one block of one head's queries."""

    def __init__(
        self,
        code: Code,
        cpu: Cpu,
        attention: Attention,
        tiling: Tiling,
        tensors: dict[str, Ref],
        head: tirx.Expr,
        number: tirx.Expr,
    ) -> None:
        self.code, self.attention, self.tiling = code, attention, tiling
        self.micro, self.lanes, self.tensors, self.head = microkernel(cpu), cpu.lanes, tensors, head
        self.width = tiling.blocks * cpu.lanes
        self.first = number * self.width
        self.queries = code.local(attention.depth, self.width)
        self.scores = code.local(tiling.run, self.width)
        self.sums = code.local(attention.value_depth, self.width)
        #: For each query: the largest score so far, that before this run, and the sum of weights.
        self.top, self.before, self.total = (code.local(self.width) for _ in range(3))

    def read(self, name: str, row: Index, column: Index) -> tirx.Expr:
        return self.tensors[name][self.attention.view(name).at(self.head, row, column)]

    def query(self, at: Index) -> Index:
        """Lanes past the last query repeat it."""
        count = self.attention.queries
        return clamped(self.first + at, count, count % self.width != 0)

    def write(self) -> None:
        code, attention, run = self.code, self.attention, self.tiling.run
        with code.loop(self.width) as at, code.loop(attention.depth) as depth:
            self.queries[depth, at] = self.read("query", self.query(at), depth) * attention.scale
        with code.lanes(self.width) as at:
            self.top[at], self.total[at] = _LOWEST, 0
        with code.loop(attention.value_depth) as depth, code.lanes(self.width) as at:
            self.sums[depth, at] = 0
        seen: Index = attention.keys
        if attention.diagonal is not None:
            seen = tirx.min(self.first + self.width + attention.diagonal, seen)
        with code.loop((seen + run - 1) // run) as number:
            start = number * run
            count = tirx.min(seen - start, run)
            self._scores(start, count)
            self._weights(count)
            self._values(start, count)
        self._finish()

    def _scores(self, start: tirx.Expr, count: tirx.Expr) -> None:
        code, lanes, attention = self.code, self.lanes, self.attention
        tile = Tile(self.tiling.keys, self.tiling.blocks)
        with code.lanes(self.width) as at:
            self.before[at] = self.top[at]
        with code.loop((count + tile.pixels - 1) // tile.pixels) as group:

            def key(pixel: Index) -> Index:
                at = start + group * tile.pixels + pixel
                return clamped(at, attention.keys, attention.keys % tile.pixels != 0)

            sums = written.multiply(
                *(code, self.micro, tile, lanes, attention.depth),
                scalar=lambda pixel, depth: self.read("key", key(pixel), depth),
                vector=lambda depth, block, lane: self.queries[depth, block * lanes + lane],
            )
            with each_sum(code, tile, lanes) as (pixel, block, lane):
                at, place = block * lanes + lane, (pixel, block, lane)
                sums[place] = self._masked(sums[place], at, key(pixel))
                self.scores[group * tile.pixels + pixel, at] = sums[place]
                self.top[at] = tirx.Select(sums[place] > self.top[at], sums[place], self.top[at])

    def _masked(self, score: tirx.Expr, at: Index, key: Index) -> tirx.Expr:
        attention = self.attention
        if attention.mask == "add":
            score = score + self.read("mask", self.query(at), key)
        elif attention.mask:
            fill = tirx.const(attention.fill, "float32")
            sides = (score, fill) if attention.mask == "keep" else (fill, score)
            score = tirx.Select(self.read("mask", self.query(at), key), *sides)
        if attention.diagonal is None:
            return score
        visible = key <= self.first + at + attention.diagonal
        return tirx.Select(visible, score, tirx.const(-math.inf, "float32"))

    def _weights(self, count: tirx.Expr) -> None:
        """Scores become weights, and `before` the factor by which the earlier ones shrink."""
        code, total = self.code, self.code.local(self.width)
        with code.lanes(self.width) as at:
            self.before[at] = exp_up_to_one(self.before[at] - self.top[at])
            total[at] = 0
        with code.loop(count) as key, code.lanes(self.width) as at:
            self.scores[key, at] = exp_up_to_one(self.scores[key, at] - self.top[at])
            total[at] = total[at] + self.scores[key, at]
            self._tame(self.scores, key, at)
        with code.lanes(self.width) as at:
            self.total[at] = self.total[at] * self.before[at] + total[at]
            self._tame(self.before, at)

    def _tame(self, weights: Ref, *at: Index) -> None:
        """Where a NaN may yet be zeroed, only the total keeps it."""
        if self.attention.zeroed in ("nan", "given"):
            weights[at] = tirx.Select(weights[at] > ZERO, weights[at], ZERO)

    def _values(self, start: tirx.Expr, count: tirx.Expr) -> None:
        code, lanes = self.code, self.lanes
        for first, height in code.pieces(self.attention.value_depth, self.tiling.values):
            self._value_tile(start, count, first, Tile(height, self.tiling.blocks), lanes)

    def _value_tile(
        self, start: tirx.Expr, count: tirx.Expr, first: Index, tile: Tile, lanes: int
    ) -> None:
        sums = written.multiply(
            *(self.code, self.micro, tile, lanes, count),
            scalar=lambda pixel, key: self.read("value", start + key, first + pixel),
            vector=lambda key, block, lane: self.scores[key, block * lanes + lane],
        )
        with each_sum(self.code, tile, lanes) as (pixel, block, lane):
            at = first + pixel, block * lanes + lane
            self.sums[at] = self.sums[at] * self.before[at[1]] + sums[pixel, block, lane]

    def _finish(self) -> None:
        code, attention, total = self.code, self.attention, self.total
        with code.loop(tirx.min(attention.queries - self.first, self.width)) as at:
            factor = tirx.const(1, "float32") / total[at]
            if attention.zeroed == "given":
                factor = tirx.Select(self.read("zeroed", self.first + at, 0), ZERO, factor)
            elif attention.zeroed == "nan":
                factor = tirx.Select(total[at] > ZERO, factor, ZERO)
            elif attention.zeroed:
                factor = tirx.Select(total[at] <= ZERO, ZERO, factor)
            total[at] = factor
            with code.loop(attention.value_depth) as depth:
                place = attention.view("out").at(self.head, self.first + at, depth)
                self.tensors["out"][place] = self.sums[depth, at] * total[at]
