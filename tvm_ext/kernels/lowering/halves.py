"""Has a float32 kernel whose tensors are halves compute in halves too, as far as that is safe.

A sum of more than `run` terms is cut into runs of at most that many. Each is summed in float16,
and the runs are added in float32. Exponentials and quotients are also left in float32.
"""

import math
from collections.abc import Iterator

import numpy as np
import tvm
from tvm import tirx
from tvm.tirx import Expr
from tvm_ffi import structural_map

from tvm_ext.kernels.half_storage import HALF, is_branch
from tvm_ext.kernels.lowering.tir import find, substitute, uses

#: On a function: the longest run.
RUN = "tvm_ext.half_run"


def rewrite(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Of a function with a `RUN` and no blocks. Only long sums' totals stay float32 buffers."""
    if RUN not in func.attrs:
        return func
    body, run, totals = func.body, int(func.attrs[RUN]), set()
    for allocation in find(body, tirx.AllocBuffer):
        if _adds_sums(body, allocation.buffer):
            totals.add(allocation.buffer)
        elif cut := _in_runs(body, allocation.buffer, run):
            body = cut
            totals.add(allocation.buffer)
    buffers = (each.buffer for each in find(body, tirx.AllocBuffer))
    halves = {
        each: tirx.decl_buffer(each.ty.shape, HALF, each.name, scope=each.scope(), layout=None)
        for each in buffers
        if each not in totals and str(each.ty.dtype) == "float32"
    }

    def load(node: tvm.ir.TensorLoad) -> Expr:
        own = halves.get(node.source)
        return node if own is None else tirx.BufferLoad(own, node.indices).astype("float32")

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        buffer, value = halves.get(node.buffer, node.buffer), node.value
        if str(buffer.ty.dtype) == HALF:
            value = value.value if isinstance(value, tirx.Cast) else value
            value = _in_halves(value) if _is_simple(value) else value.astype(HALF)
        return tirx.BufferStore(buffer, value, node.indices)

    def allocate(node: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.AllocBuffer(halves[node.buffer]) if node.buffer in halves else node

    changes = [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    return func.with_body(structural_map(body, changes))


def _is_simple(value: Expr) -> bool:
    numbers = (abs(each.value) for each in find(value, tirx.FloatImm))
    in_range = all(each in (0, math.inf) or 1e-4 < each <= np.finfo(HALF).max for each in numbers)
    calls = (each for each in find(value, tvm.ir.Call) if not is_branch(each))
    return in_range and not find(value, tirx.Div) and not list(calls)


def _in_halves(node: Expr) -> Expr:
    if isinstance(node, tirx.Add | tirx.Sub | tirx.Mul | tirx.LT):
        return type(node)(_in_halves(node.a), _in_halves(node.b))
    if isinstance(node, tirx.Select):
        return tirx.Select(*map(_in_halves, (node.condition, node.true_value, node.false_value)))
    if is_branch(node):
        return tirx.if_then_else(node.args[0], *map(_in_halves, node.args[1:]))
    if str(node.ty.dtype) != "float32":
        return node
    if isinstance(node, tirx.FloatImm):
        return tirx.const(node.value, HALF)
    return (node.value if isinstance(node, tirx.Cast) else node).astype(HALF)


def _adds_to(store: tirx.BufferStore, buffer: tirx.Buffer) -> bool:
    first = store.value.a if isinstance(store.value, tirx.Add) else None
    return isinstance(first, tvm.ir.TensorLoad) and first.source.same_as(buffer)


def _adds_sums(body: tirx.Stmt, buffer: tirx.Buffer) -> bool:
    terms = (each.value.b for each in _stores(body, buffer) if _adds_to(each, buffer))
    return any(isinstance(each, tvm.ir.TensorLoad) for each in terms)


def _stores(node: tirx.Stmt, buffer: tirx.Buffer) -> list[tirx.BufferStore]:
    return [each for each in find(node, tirx.BufferStore) if each.buffer.same_as(buffer)]


def _along_the_sum(body: tirx.Stmt, sums: tirx.Buffer) -> Iterator[tirx.For]:
    """The loops that add terms to one element of `sums`, the innermost first."""
    for loop in find(body, tirx.For):
        stores = _stores(loop, sums)
        adds = len(stores) == 1 and _adds_to(stores[0], sums)
        if adds and not any(uses(index, loop.loop_var) for index in stores[0].indices):
            yield loop


def _in_runs(body: tirx.Stmt, sums: tirx.Buffer, run: int) -> tirx.Stmt | None:
    """`body` with a buffer for the runs of `sums`, unless one run is enough."""
    loops, terms = list(_along_the_sum(body, sums)), 1
    for long in loops:
        if terms * int(long.extent) > run:
            break
        terms *= int(long.extent)
    else:
        return None
    runs = tirx.decl_buffer(sums.ty.shape, "float32", "run", scope=sums.scope(), layout=None)
    (adding,), length = _stores(long, sums), int(long.extent)
    at, count = adding.indices, math.ceil(length / (run // terms))
    each = math.ceil(length / count)

    def once(store: tirx.BufferStore) -> tirx.Stmt:
        """`store` for each of the sums that the loop adds to."""
        return _around(long, adding, store, [loop.loop_var for loop in loops])

    number, step = (tirx.Var(name, long.loop_var.ty) for name in ("run", "step"))
    zero, dtype = tirx.const(0, "float32"), long.loop_var.ty.dtype
    to_run = tirx.BufferStore(runs, tirx.BufferLoad(runs, at) + adding.value.b, at)
    inner = structural_map(
        long.body, (tirx.BufferStore, lambda it: to_run if it.same_as(adding) else it)
    )
    inner = substitute(inner, {long.loop_var: number * each + step})
    steps = tirx.min(length - number * each, each) if length % each else tirx.const(each, dtype)
    kind = tirx.ForKind.SERIAL if length % each else long.kind
    parts = [
        once(tirx.BufferStore(runs, zero, at)),
        tirx.For(step, long.min, steps, kind, inner, annotations=long.annotations),
        once(tirx.BufferStore(sums, tirx.BufferLoad(sums, at) + tirx.BufferLoad(runs, at), at)),
    ]
    cut = tirx.For(
        number, long.min, tirx.const(count, dtype), tirx.ForKind.SERIAL, tirx.SeqStmt(parts)
    )

    def declared(node: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.SeqStmt([node, tirx.AllocBuffer(runs)]) if node.buffer.same_as(sums) else node

    def replaced(loop: tirx.For) -> tirx.Stmt:
        return cut if loop.loop_var.same_as(long.loop_var) else loop

    return structural_map(body, [(tirx.For, replaced), (tirx.AllocBuffer, declared)])


def _around(
    node: tirx.Stmt, old: tirx.BufferStore, new: tirx.BufferStore, dropped: list[tirx.Var]
) -> tirx.Stmt:
    """`new` within the loops and the tests that lead from `node` to `old`, less some loops."""
    if isinstance(node, tirx.SeqStmt):
        (node,) = (each for each in node.seq if _stores(each, old.buffer))
    if isinstance(node, tirx.IfThenElse):
        return tirx.IfThenElse(node.condition, _around(node.then_case, old, new, dropped), None)
    if not isinstance(node, tirx.For):
        return new if isinstance(node, tirx.BufferStore) else _around(node, old, new, dropped)
    inner = _around(node.body, old, new, dropped)
    if any(map(node.loop_var.same_as, dropped)):
        return inner
    return tirx.For(node.loop_var, node.min, node.extent, node.kind, inner)
