"""Reads a `Reduction` out of the loops that `hints.assemble` marks."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.ir import TensorLoad
from tvm.tirx import Expr

from tvm_ext.kernels.half_storage import is_branch
from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.lowering.borders import terms
from tvm_ext.kernels.lowering.neon.products import PASSED, Loop, Reduction, Start
from tvm_ext.kernels.lowering.tir import find, substitute, uses

_LANES = {"float32": 4, "float16": 8}
_Values = dict[tirx.Var, Expr]


class Match(NamedTuple):
    reduction: Reduction
    pipeline: str
    sums: tirx.Buffer
    #: As `Assembly.function` takes them, and as the function that it makes does.
    places: list[int]
    arguments: list[Expr]


class _IrregularError(Exception):
    pass


def match(loop: tirx.For, before: tirx.Stmt | None, analyzer: tvm.sym.Analyzer) -> Match | None:
    """If `loop` starts a regular reduction. `before` is the statement that precedes it."""
    try:
        return _Nest(loop, analyzer).matched(before)
    except _IrregularError:
        return None


def _require(holds: object) -> None:
    if not holds:
        raise _IrregularError


class _Nest:
    """Loops of the reduction, around those of pixels, blocks and lanes, around one statement."""

    def __init__(self, node: tirx.Stmt, analyzer: tvm.sym.Analyzer) -> None:
        self._analyzer, self._prefetches = analyzer, False
        loops, self._guards = [], list[Expr]()
        while not isinstance(node, tirx.BufferStore):
            if isinstance(node, tirx.For):
                loops.append(node)
                node = node.body
            elif isinstance(node, tirx.IfThenElse) and node.else_case is None:
                self._guards += terms(node.condition)
                node = node.then_case
            else:
                _require(isinstance(node, tirx.SeqStmt))
                *requests, node = node.seq
                _require(all(isinstance(each, tirx.Evaluate) for each in requests))
                self._prefetches = True
        marked = [at for at, each in enumerate(loops) if hints.ASSEMBLE in each.annotations]
        _require(marked and marked[0] < len(loops) - 1 and isinstance(node.value, tirx.Add))
        self._steps = [x for x in loops[: marked[0]] if getattr(x.extent, "value", 0) != 1]
        self._pixel = loops[marked[0]]
        *self._blocks, self._lane = loops[marked[0] + 1 :]
        self._origin: _Values = {each.loop_var: each.min for each in loops}
        self._sums, product = node.value.a, node.value.b
        if is_branch(product) and _is_zero(product.args[2]):
            self._guards += terms(product.args[0])
            product = product.args[1]
        _require(isinstance(product, tirx.Mul))
        self._pixels, self._weights = product.a, product.b
        _require(all(isinstance(x, TensorLoad) for x in (self._sums, self._pixels, self._weights)))
        #: The floats of a block of channels, and those of a register.
        self._width, self._lanes = int(self._lane.extent), _LANES.get(str(product.ty.dtype), 0)
        _require(self._lanes and self._width % self._lanes == 0)
        _require(self._steps and not any(uses(self._sums, each.loop_var) for each in self._steps))

    def matched(self, before: tirx.Stmt | None) -> Match:
        known = [(self._pixel, 0), (self._lane, 1), *((each, self._width) for each in self._blocks)]
        in_weights = self._strides(self._weights, self._steps, known)
        moves = dict(zip(self._steps, in_weights, strict=True))
        # The weights' order lets a plain input's taps share loads. Halves round as scheduled.
        steps = sorted(self._steps, key=lambda each: -moves[each] if self._lanes == 4 else 0)
        inner = (self._pixel.loop_var, steps[-1].loop_var)
        beside = [each for each in self._guards if any(uses(each, var) for var in inner)]
        rows, first_row, row_count = self._rows([x for x in self._guards if not _among(x, beside)])
        _require(not steps[-1].same_as(rows))
        steps.sort(key=lambda each: not each.same_as(rows))

        is_lanewise = uses(self._pixels, self._lane.loop_var)
        inside, offsets, strides = self._reads(steps, beside, is_lanewise)
        loops = [
            Loop(PASSED if each.same_as(rows) else int(each.extent), stride, moves[each])
            for each, stride in zip(steps, strides, strict=True)
        ]
        _require(loops[-1].pixels >= 0 and (self._width == self._lanes or not is_lanewise))
        pairs = itertools.product(enumerate(offsets), range(loops[-1].extent))
        padding = frozenset((at, step) for (at, x), step in pairs if (x, step) not in inside)
        start, bias = self._start(before)
        across, *down = self._strides(self._sums, [self._pixel, *self._blocks], [(self._lane, 1)])
        blocks = range(int(self._blocks[0].extent) if self._blocks else 1)
        vectors = [x * sum(down) + at for x in blocks for at in range(0, self._width, self._lanes)]
        places = [x * across + at for x in offsets for at in vectors]
        tile = tuple(offsets.values()), len(vectors), tuple(loops)
        reduction = Reduction(*tile, self._prefetches, start, is_lanewise, padding, self._lanes)

        # Each pointer starts at the first float that is read.
        origin = self._origin | first_row
        pixel, step = min(
            inside, key=lambda x: offsets.get(x[0], math.inf) + x[1] * loops[-1].pixels
        )
        loads = [
            substitute(self._sums, origin),
            substitute(self._pixels, origin | _at(inner, pixel, step)),
            substitute(self._weights, origin | _at(inner, 0, min(x for _, x in inside))),
        ]
        arguments = [*map(tirx.address_of, [*loads, loads[0] if bias is None else bias]), row_count]
        pipeline = str(self._pixel.annotations[hints.ASSEMBLE])
        return Match(reduction, pipeline, self._sums.source, places, arguments)

    def _rows(self, guards: Sequence[Expr]) -> tuple[tirx.For | None, _Values, Expr]:
        """The loop that a border or the end of a run cuts short, its first step and its count."""
        if uneven := [x for x in self._steps if not isinstance(x.extent, tirx.IntImm)]:
            _require(
                len(uneven) == 1 and not guards and self._analyzer.can_prove(uneven[0].extent > 0)
            )
            return uneven[0], {}, uneven[0].extent.astype("int64")
        if not guards:
            return None, {}, tirx.const(0, "int64")
        loops = [each for each in self._steps if any(uses(x, each.loop_var) for x in guards)]
        _require(len(loops) == 1)
        (rows,), guard = loops, tirx.all(*guards)
        runs = [substitute(guard, {rows.loop_var: rows.min + at}) for at in range(int(rows.extent))]
        _require(
            self._analyzer.can_prove(tirx.any(*runs)) or any(map(self._analyzer.can_prove, runs))
        )
        first = rows.min + len(runs) - 1
        for at in reversed(range(len(runs) - 1)):
            first = tirx.Select(runs[at], rows.min + at, first)
        return rows, {rows.loop_var: first}, sum(each.astype("int64") for each in runs)

    def _reads(
        self, steps: Sequence[tirx.For], guards: Sequence[Expr], is_lanewise: bool
    ) -> tuple[set[tuple[int, int]], dict[int, int], tuple[int, ...]]:
        """The pairs of pixel and last step that count, the pixels' offsets, the steps' strides."""
        inner, guard = (self._pixel.loop_var, steps[-1].loop_var), tirx.all(True, *guards)
        pairs = itertools.product(range(int(self._pixel.extent)), range(int(steps[-1].extent)))
        inside = {x for x in pairs if not guards or self._number(substitute(guard, _at(inner, *x)))}
        by_offset, strides = dict[int, int](), set()
        for pixel in sorted({pixel for pixel, _ in inside}):
            this = {self._pixel.loop_var: self._pixel.min + pixel}
            load = substitute(self._pixels, this)
            strides.add(tuple(self._strides(load, steps, [(self._lane, int(is_lanewise))])))
            by_offset.setdefault(self._distance(self._pixels, this), pixel)
        # Only a clamp's repeats go unused.
        are_distinct = len(by_offset) == len({pixel for pixel, _ in inside})
        _require(len(strides) == 1 and (are_distinct or find(self._pixels, tirx.Min)))
        return inside, {pixel: offset for offset, pixel in by_offset.items()}, strides.pop()

    def _start(self, node: tirx.Stmt | None) -> tuple[Start, TensorLoad | None]:
        """What `node` sets all the sums to, and the first float of a bias."""
        loops: list[tirx.For] = []
        while isinstance(node, tirx.For):
            loops, node = [*loops, node], node.body
        if not isinstance(node, tirx.BufferStore) or not node.buffer.same_as(self._sums.source):
            return None, None
        if math.prod(int(x.extent) for x in loops) != math.prod(map(int, node.buffer.ty.shape)):
            return None, None
        if not isinstance(node.value, TensorLoad):
            return "zero" if _is_zero(node.value) else None, None
        first = substitute(node.value, {each.loop_var: each.min for each in loops})
        pairs = list(zip(self._sums.indices, node.indices, strict=True))
        blocks = (at for own, at in pairs for each in self._blocks if own.same_as(each.loop_var))
        offset = next(blocks, 0) * self._width + node.indices[-1]
        is_adjacent = self._analyzer.can_prove_equal(_flat(node.value) - _flat(first), offset)
        return ("bias", first) if is_adjacent else (None, None)

    def _strides(
        self, load: TensorLoad, loops: Sequence[tirx.For], known: Sequence[tuple[tirx.For, int]]
    ) -> list[int]:
        """How far `load` moves in each of `loops`. It must move evenly, and else as is `known`."""
        strides = [self._distance(load, {each.loop_var: each.min + 1}) for each in loops]
        moves = (each.loop_var * by for each, by in [*zip(loops, strides, strict=True), *known])
        _require(self._number(_flat(load) - sum(moves, substitute(_flat(load), self._origin))) == 0)
        return strides

    def _distance(self, load: TensorLoad, values: _Values) -> int:
        there, here = (substitute(_flat(load), self._origin | each) for each in (values, {}))
        return self._number(there - here)

    def _number(self, expr: Expr) -> int:
        simple = self._analyzer.simplify(expr)
        _require(isinstance(simple, tirx.IntImm))
        return int(simple)


def _is_zero(expr: Expr) -> bool:
    return isinstance(expr, tirx.FloatImm) and expr.value == 0


def _among(expr: Expr, others: Sequence[Expr]) -> bool:
    return any(expr.same_as(each) for each in others)


def _at(variables: Sequence[tirx.Var], *values: int) -> _Values:
    return {var: tirx.const(x, var.ty.dtype) for var, x in zip(variables, values, strict=True)}


def _flat(load: TensorLoad) -> Expr:
    index = tirx.const(0, "int32")
    for size, at in zip(load.source.ty.shape, load.indices, strict=True):
        index = index * size + at
    return index
