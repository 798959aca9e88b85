"""Obeys `hints.prefetch` and `hints.look_ahead`."""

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
_MIN_AHEAD_BYTES = 4096
_FOR_READING, _INTO_L2, _AS_DATA = 0, 2, 1


def rewrite(arguments: Sequence[tirx.Buffer], loop: tirx.For) -> tirx.For:
    """`loop` with the prefetches that it asks for."""
    if hints.LOOK_AHEAD in loop.annotations:
        loop = _looking_ahead(arguments, loop)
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
    nest = [each for each in find(piece_loop.body, tirx.For) if _leads_to_the_spot(each)]
    nest.sort(key=lambda each: -len(find(each, tirx.For)))
    load = _loads(nest[-1], arguments[int(piece_loop.annotations[hints.PREFETCH])])[0]
    inside = [*nest, *find(nest[-1].body, tirx.For)]
    moving = [each for each in inside if uses(load, each.loop_var)]
    piece = tvm.DataType(load.ty.dtype).itemsize * math.prod(int(each.extent) for each in moving)
    start = substitute(load, {each.loop_var: each.min for each in inside})

    iteration: int | Expr = 0
    for each in nest:
        iteration = iteration * each.extent + each.loop_var
    stride = math.ceil(piece / math.prod(typical(whole(each.extent)) for each in nest))
    # A prefetch never faults, so it may point past the end.
    requests = [
        _prefetch(start, iteration * stride + max(piece, _MIN_AHEAD_BYTES) + line)
        for line in range(0, stride, hints.LINE_BYTES)
    ]

    def insert(loop: tirx.For) -> tirx.For:
        if hints.PREFETCH_HERE not in loop.annotations:
            return loop
        return with_body(loop, tirx.SeqStmt([*requests, loop.body]), hints.PREFETCH_HERE)

    return with_body(
        piece_loop, structural_map(piece_loop.body, (tirx.For, insert)), hints.PREFETCH
    )


def _loads(loop: tirx.For, buffer: tirx.Buffer) -> list[tvm.ir.TensorLoad]:
    return [load for load in find(loop, tvm.ir.TensorLoad) if load.source.same_as(buffer)]


def _leads_to_the_spot(loop: tirx.For) -> bool:
    return any(hints.PREFETCH_HERE in each.annotations for each in find(loop, tirx.For))


def _prefetch(element: tvm.ir.TensorLoad, offset: int | Expr) -> tirx.Stmt:
    address = tirx.handle_add_byte_offset(tirx.address_of(element), offset)
    call = tirx.call_intrin("void", "tirx.prefetch", address, _FOR_READING, _INTO_L2, _AS_DATA)
    return tirx.Evaluate(call)
