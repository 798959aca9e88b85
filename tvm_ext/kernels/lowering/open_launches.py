"""Lowers GPU kernels whose sizes are open.

TVM is slow on formulas of sizes, and may divide by zero on their quotients. So the host works each
one out, and all that TVM sees of it is a variable, which becomes a parameter of the kernels.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import tvm
from tvm import s_tir, te, tirx
from tvm.tirx import Expr
from tvm_ffi import structural_equal, structural_hash, structural_map

from tvm_ext.kernels.lowering import division, open_loops
from tvm_ext.kernels.lowering.tir import find, late_operator, marked_nest, substitute
from tvm_ext.ops import resize_taps
from tvm_ext.support import sizes
from tvm_ext.support.named_sizes import Named
from tvm_ext.support.relax_utils import op_name

LAUNCH = "thread_extent"
#: On each loop of a nest whose iterations are work-items: the size of their groups.
SPREAD = "tvm_ext.spread"
_RING: dict[type, Callable[[Expr, Expr], Expr]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
}
_Node = TypeVar("_Node")
_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)
_FORMULAS = (tvm.ir.Var, *_RING, *_DIVISIONS, tirx.Min, tirx.Max, tirx.Cast)
_ORDERS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)
#: TVM would try to solve a branch's inequalities, which can take it minutes.
_TEST = late_operator("test", lambda condition: condition)
#: TVM would spell out a pure value wherever its variable is used.
_HELD = late_operator("held", lambda value: value, is_pure=False)


def compacted(mod: tvm.IRModule) -> tvm.IRModule:
    """`open_loops.compacted`, which leaves the tensors between kernels as they are."""
    func = mod["main"]
    own = list(func.body.block.alloc_buffers)
    func = _with_root(
        func, func.body.block.body, [each for each in own if each.scope() != "global"]
    )
    func = open_loops.compacted(tvm.IRModule({"main": func}))["main"]
    kept = [each for each in own if each.scope() == "global"]
    return tvm.IRModule(
        {"main": _with_root(func, func.body.block.body, [*kept, *func.body.block.alloc_buffers])}
    )


def _with_root(func: tirx.PrimFunc, body: tirx.Stmt, buffers: list[tirx.Var]) -> tirx.PrimFunc:
    root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=buffers)
    return func.with_body(s_tir.SBlockRealize([], True, root))


def narrow_extents(func: tirx.PrimFunc) -> list[Expr]:
    """Its launches' groups along y and z, by the function's own variables."""
    held = (each for each in find(func.body, tirx.Bind) if op_name(each.value) == _HELD)
    values = {each.var: each.value.args[0] for each in held}
    axes = (each for each in find(func.body, tirx.AttrStmt) if each.attr_key == LAUNCH)
    narrow = ("blockIdx.y", "blockIdx.z")
    return [substitute(each.value, values) for each in axes if each.node.thread_tag in narrow]


class Host:
    """What one function works out before its launches."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        shapes = (x.ty.shape if tirx.is_buffer_var(x) else [x] for x in func.params)
        found = (var for shape in shapes for size in shape for var in find(size, tvm.ir.Var))
        self._variables = {f"size{at}": var for at, var in enumerate(dict.fromkeys(found))}
        space = sizes.Space({name: Named(name) for name in self._variables})
        self._sizes = {var: space.size(name) for name, var in self._variables.items()}
        self._start: list[tirx.Stmt] = []
        self._passed: dict[sizes.Size, tirx.Var] = {}
        self._reciprocals: dict[sizes.Size, division.Reciprocal] = {}

    def hiding(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        """`func` with a variable for each formula."""
        root = func.body.block
        body = structural_map(root.body, [(kind, self._divided) for kind in _DIVISIONS])
        body = structural_map(body, [(tvm.ir.Call, self._answered), (s_tir.SBlock, _exactly)])
        return _with_root(func, self._with_variables(body), list(root.alloc_buffers))

    def finished(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        """`func` has no blocks. Its buffers become flat, which spells out each index."""
        func = tirx.transform.FlattenBuffer()(tvm.IRModule({"main": func}))["main"]
        body = structural_map(func.body, (tirx.For, self._spread), order="pre")
        body = structural_map(body, (tirx.AttrStmt, self._launch))
        body = _with_hidden_tests(tirx.stmt_seq(*self._start, body))
        body = structural_map(body, [(tvm.ir.TensorLoad, _load), (tirx.BufferStore, _store)])
        return func.with_body(body)

    def _launch(self, axis: tirx.AttrStmt) -> tirx.Stmt:
        if axis.attr_key != LAUNCH:
            return axis
        body = axis.body
        if getattr(body, "attr_key", "") != LAUNCH:
            body = self._with_own_copies(_with_quotients_first(self._with_variables(body)))
        return tirx.AttrStmt(axis.node, LAUNCH, self._with_variables(axis.value), body)

    def _with_own_copies(self, body: tirx.Stmt) -> tirx.Stmt:
        """TVM would move what two kernels share to the host, even of a type that it cannot pass."""
        used, start = set(find(body, tvm.ir.Var)), list[tirx.Stmt]()
        passed = (each.var for each in self._start if each.var in used)
        copies = {var: _held(start, var.name, var, str(var.ty.dtype)) for var in passed}
        return tirx.stmt_seq(*start, substitute(body, copies))

    def _size(self, expr: Expr) -> sizes.Open | None:
        """`expr`, if it follows from the sizes alone."""
        used = find(expr, tvm.ir.Var)
        if not used or not all(var in self._sizes for var in used):
            return None
        try:
            size = sizes.whole(expr, self._sizes)
        except sizes.NotStatic:
            return None
        return size if isinstance(size, sizes.Open) else None

    def _formula(self, size: sizes.Open) -> Expr:
        return sizes.in_tir(size, self._variables)

    def _with_variables(self, body: _Node) -> _Node:
        def hidden(expr: Expr) -> Expr:
            # A formula in 64 bits may be a tensor's value, and need them all.
            fits = isinstance(expr, tvm.ir.Var) or str(expr.ty.dtype) == "int32"
            if not fits or (size := self._size(expr)) is None:
                return expr
            # TVM must still see that an index is a multiple of a vector.
            rest = size.terms.get((), 0)
            factor = math.gcd(*sizes.terms(size - rest).values())
            if (core := (size - rest) // factor) not in self._passed:
                self._passed[core] = _held(self._start, "size", self._formula(core), "int32")
                self._sizes[self._passed[core]] = core
            return (self._passed[core] * factor + rest).astype(expr.ty.dtype)

        return structural_map(body, [(kind, hidden) for kind in _FORMULAS], order="pre")

    def _reciprocal(self, size: sizes.Open) -> division.Reciprocal:
        if size not in self._reciprocals:
            factor, shift = division.reciprocal(tirx.convert(self._formula(size)))
            held = _held(self._start, "factor", factor), _held(self._start, "shift", shift)
            self._reciprocals[size] = held
        return self._reciprocals[size]

    def _answered(self, call: tvm.ir.Call) -> Expr:
        if not division.is_asked_for(call):
            return call
        return self._reciprocal(sizes.whole(call.args[1], self._sizes))[int(call.args[2])]

    def _divided(self, node: tirx.FloorDiv | tirx.FloorMod) -> Expr:
        divisor = self._size(node.b) if str(node.ty.dtype) == "int32" else None
        if divisor is None or self._size(node) is not None:
            return node
        quotient = division.floored(node.a, *self._reciprocal(divisor))
        return quotient if isinstance(node, tirx.FloorDiv) else node.a - quotient * node.b

    def _spread(self, loop: tirx.For) -> tirx.Stmt:
        """A nest of `SPREAD` as one launch."""
        nest, inner = marked_nest(loop, SPREAD)
        if not nest:
            return loop
        threads, extents = int(loop.annotations[SPREAD]), [_narrowed(x.extent) for x in nest]
        count = functools.reduce(operator.mul, extents)
        group, item = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
        number, start, positions = group.var * threads + item.var, list[tirx.Stmt](), {}
        rest = number.astype("uint32")
        for each, extent in reversed(list(zip(nest, extents, strict=True))):
            own = rest
            if structural_equal(extent, tirx.const(1, "int32")):
                own = each.min
            elif not each.same_as(nest[0]):
                rest = _held(start, "rest", self._quotient(own, extent))
                own = _held(start, "position", own - rest * extent.astype("uint32"))
            positions[each.loop_var] = own.astype("int32").astype(each.loop_var.ty.dtype)
        body = tirx.stmt_seq(*start, _with_quotients_first(substitute(inner, positions)))
        body = tirx.AttrStmt(item, LAUNCH, threads, tirx.IfThenElse(number < count, body, None))
        return tirx.AttrStmt(group, LAUNCH, (count + threads - 1) // threads, body)

    def _quotient(self, x: Expr, divisor: Expr) -> Expr:
        if (size := self._size(divisor)) is None:
            return tirx.truncdiv(x, divisor.astype("uint32"))
        return division.unsigned(x, *self._reciprocal(size))


def _exactly(stage: s_tir.SBlock) -> s_tir.SBlock:
    """A resize's ties must round as on a CPU."""

    def by_its_bits(number: tirx.FloatImm) -> Expr:
        """TVM would write only seven digits."""
        bits = tirx.const(int(np.float32(number.value).view("uint32")), "uint32")
        return tirx.reinterpret("float32", bits) if str(number.ty.dtype) == "float32" else number

    is_table = stage.name_hint.startswith(resize_taps.STAGE)
    return (
        structural_map(stage, [(tirx.Div, division.refined), (tirx.FloatImm, by_its_bits)])
        if is_table
        else stage
    )


def _held(statements: list[tirx.Stmt], name: str, value: Expr, dtype: str = "uint32") -> tirx.Var:
    var = tirx.Var(name, dtype)
    statements.append(tirx.Bind(var, tirx.call_intrin(dtype, _HELD, value.astype(dtype))))
    return var


def _with_quotients_first(body: tirx.Stmt) -> tirx.Stmt:
    """Each that is the same throughout `body` is worked out once."""
    own = {each.loop_var for each in find(body, tirx.For)}
    own |= {each.var for kind in (tirx.Bind, tirx.Let) for each in find(body, kind)}
    start: list[tirx.Stmt] = []
    known: dict[int, list[tuple[Expr, tirx.Var]]] = {}

    def named(call: tvm.ir.Call) -> Expr:
        if not division.is_floored(call) or find(call, tvm.ir.TensorLoad):
            return call
        if own & set(find(call, tvm.ir.Var)):
            return call
        alike = known.setdefault(structural_hash(call), [])
        if not any(structural_equal(call, other) for other, _ in alike):
            alike.append((call, _held(start, "quotient", call, "int32")))
        return next(var for other, var in alike if structural_equal(call, other))

    body = structural_map(body, (tvm.ir.Call, named))
    return tirx.stmt_seq(*start, body)


def _with_hidden_tests(body: tirx.Stmt) -> tirx.Stmt:
    """Those that differ between a vector's lanes must stay in view."""
    lanes = {x.loop_var for x in find(body, tirx.For) if x.kind == tirx.ForKind.VECTORIZED}
    held = {each.var for each in find(body, tirx.Bind)}

    def hidden(test: tirx.LT) -> Expr:
        used = set(find(test, tvm.ir.Var))
        is_plain = not used & lanes and not find(test, tvm.ir.TensorLoad)
        return tirx.call_intrin("bool", _TEST, test) if is_plain and used & held else test

    return structural_map(body, [(kind, hidden) for kind in _ORDERS])


def _load(node: tvm.ir.TensorLoad) -> Expr:
    return tirx.BufferLoad(node.source, list(map(_narrowed, node.indices)))


def _store(node: tirx.BufferStore) -> tirx.Stmt:
    return tirx.BufferStore(node.buffer, node.value, list(map(_narrowed, node.indices)))


def _narrowed(index: Expr) -> Expr:
    """An index fits 32 bits. Its sums and products need no more, but its quotients may."""
    if str(index.ty.dtype) != "int64":
        return index
    if type(index) in _RING:
        return _RING[type(index)](_narrowed(index.a), _narrowed(index.b))
    if isinstance(index, _DIVISIONS) and isinstance(index.b, tirx.IntImm) and _is_short(index.a):
        return type(index)(_narrowed(index.a), index.b.astype("int32"))
    return (index.value if isinstance(index, tirx.Cast) else index).astype("int32")


def _is_short(index: Expr) -> bool:
    """Whether it is a position along one axis, or a part of that."""
    if isinstance(index, _DIVISIONS):
        return _is_short(index.a)
    return isinstance(index, tirx.Cast) and str(index.value.ty.dtype) == "int32"
