"""Obeys `hints.prefetch`, `hints.fetch_input` and `hints.look_ahead`."""

import functools
import math
from collections.abc import Sequence

import tvm
from tvm import tirx
from tvm.tirx import Expr
from tvm_ffi import structural_map

from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.lowering.tir import find, substitute, uses, with_body
from tvm_ext.support import size_rules
from tvm_ext.support.sizes import expressions, in_a_kernel, typical, whole

#: Far enough ahead to cover the latency of memory, however small a piece is.
MIN_AHEAD_BYTES = 4096
#: More requests at once would only wait for one another.
_MOST_REQUESTS = 16
_FOR_READING, _INTO_L2, _AS_DATA = 0, 2, 1


def rewrite(arguments: Sequence[tirx.Buffer], loop: tirx.For) -> tirx.For:
    """`loop` with the prefetches that it asks for."""
    if hints.LOOK_AHEAD in loop.annotations:
        loop = _looking_ahead(arguments, loop)
    if hints.FETCH in loop.annotations:
        loop = _fetching(arguments[hints.INPUT], loop)
    return _streaming(arguments, loop) if hints.PREFETCH in loop.annotations else loop


def _looking_ahead(arguments: Sequence[tirx.Buffer], loop: tirx.For) -> tirx.For:
    rules, texts = size_rules.active(), str(loop.annotations[hints.LOOK_AHEAD]).split()
    with in_a_kernel():
        position, *offsets = expressions(list(map(rules.parsed if rules else int, texts)))
    loads = _loads(loop, arguments[position])
    if not loads:
        return with_body(loop, loop.body, hints.LOOK_AHEAD)
    start = substitute(loads[0], {each.loop_var: each.min for each in find(loop.body, tirx.For)})
    requests = [_prefetch(start, offset) for offset in offsets]
    return with_body(loop, tirx.SeqStmt([*requests, loop.body]), hints.LOOK_AHEAD)


def _streaming(arguments: Sequence[tirx.Buffer], piece_loop: tirx.For) -> tirx.For:
    nest = _nest(piece_loop, hints.PREFETCH_HERE)
    load = _loads(nest[-1], arguments[int(piece_loop.annotations[hints.PREFETCH])])[0]
    inside = [*nest, *find(nest[-1].body, tirx.For)]
    moving = [each for each in inside if uses(load, each.loop_var)]
    piece = tvm.DataType(load.ty.dtype).itemsize * _iterations(moving)
    start = substitute(load, {each.loop_var: each.min for each in inside})

    stride = math.ceil(piece / _iterations(nest))
    iteration = _iteration(nest)
    # A prefetch never faults, so it may point past the end.
    requests = [
        _prefetch(start, iteration * stride + max(piece, MIN_AHEAD_BYTES) + line)
        for line in range(0, stride, hints.LINE_BYTES)
    ]
    return _inserted(piece_loop, hints.PREFETCH, hints.PREFETCH_HERE, requests)


def _fetching(source: tirx.Buffer, loop: tirx.For) -> tirx.For:
    nest, inner = _nest(loop, hints.FETCH_HERE), find(loop.body, tirx.For)
    load = substitute(_loads(loop, source)[0], {loop.loop_var: loop.loop_var + 1})
    requests = _box_requests(load, inner, nest, int(loop.annotations[hints.FETCH]))
    return _inserted(loop, hints.FETCH, hints.FETCH_HERE, requests)


def _box_requests(
    load: tvm.ir.TensorLoad, inner: Sequence[tirx.For], nest: Sequence[tirx.For], most: int
) -> list[tirx.Stmt]:
    """One iteration's part, of those of `nest`, of the box that `load` covers in `inner`."""
    first = substitute(load, {each.loop_var: each.min for each in inner})
    last = substitute(load, {each.loop_var: each.min + each.extent - 1 for each in inner})
    simplify = tvm.sym.Analyzer().simplify
    sides = [simplify(b - a + 1) for a, b in zip(first.indices, last.indices, strict=True)]
    if not all(isinstance(each, tirx.IntImm) for each in sides) or not _is_fixed(nest):
        return []
    counts, run = list(map(int, sides)), tvm.DataType(load.ty.dtype).itemsize
    if run * math.prod(counts) > most:
        return []
    for size in reversed(list(load.source.ty.shape)):
        run *= (count := counts.pop())
        if getattr(size, "value", None) != count:
            break
    lines, runs = math.ceil(run / hints.LINE_BYTES), math.prod(counts)
    each = min(math.ceil(lines * runs / _iterations(nest)), _MOST_REQUESTS)
    pieces = math.ceil(lines / each)
    taken, requests = min(math.ceil(pieces * runs / _iterations(nest)), each), []
    for number in (_iteration(nest) * taken + at for at in range(taken)):
        rest, indices = number // pieces, list(first.indices)
        for axis, count in reversed(list(enumerate(counts))):
            indices[axis], rest = indices[axis] + rest % count, rest // count
        start, length = tirx.BufferLoad(load.source, indices), math.ceil(lines / pieces)
        offsets = ((number % pieces * length + at) * hints.LINE_BYTES for at in range(length))
        fetches = tirx.stmt_seq(*(_prefetch(start, offset) for offset in offsets))
        requests.append(tirx.IfThenElse(number < pieces * runs, fetches, None))
    return requests


def _loads(loop: tirx.For, buffer: tirx.Buffer) -> list[tvm.ir.TensorLoad]:
    return [load for load in find(loop, tvm.ir.TensorLoad) if load.source.same_as(buffer)]


def _nest(loop: tirx.For, mark: str) -> list[tirx.For]:
    """The loops within `loop` that lead to the one with `mark`, the outermost first."""
    inner = find(loop.body, tirx.For)
    nest = [x for x in inner if any(mark in each.annotations for each in find(x, tirx.For))]
    return sorted(nest, key=lambda each: -len(find(each, tirx.For)))


def _is_fixed(nest: Sequence[tirx.For]) -> bool:
    return all(isinstance(each.extent, tirx.IntImm) for each in nest)


def _iterations(nest: Sequence[tirx.For]) -> int:
    """A loop whose last pass is cut short counts with its full length."""
    cut = (x.extent for x in nest)
    full = (x.b if isinstance(x, tirx.Min) and isinstance(x.b, tirx.IntImm) else x for x in cut)
    return math.prod(typical(whole(each)) for each in full)


def _iteration(nest: Sequence[tirx.For]) -> Expr:
    return functools.reduce(lambda number, each: number * each.extent + each.loop_var, nest, 0)


def _inserted(loop: tirx.For, key: str, mark: str, requests: Sequence[tirx.Stmt]) -> tirx.For:
    """`loop` less its annotation `key`, with `requests` atop the loop that has `mark`."""

    def insert(spot: tirx.For) -> tirx.For:
        if mark not in spot.annotations:
            return spot
        return with_body(spot, tirx.stmt_seq(*requests, spot.body), mark)

    return with_body(loop, structural_map(loop.body, (tirx.For, insert)), key)


def _prefetch(element: tvm.ir.TensorLoad, offset: int | Expr) -> tirx.Stmt:
    address = tirx.handle_add_byte_offset(tirx.address_of(element), offset)
    call = tirx.call_intrin("void", "tirx.prefetch", address, _FOR_READING, _INTO_L2, _AS_DATA)
    return tirx.Evaluate(call)
