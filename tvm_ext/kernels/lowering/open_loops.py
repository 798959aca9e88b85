"""Loops of kernels whose sizes are open: sharing them among cores, and their tails and borders.

Nothing here needs a proof. A test that leaves an inner loop is made at run time, for the worst
case within that loop.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import tvm
from tvm import s_tir, sym, tirx
from tvm.tirx import Expr
from tvm_ffi import structural_equal, structural_map

from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.lowering.borders import terms
from tvm_ext.kernels.lowering.tir import find, marked_nest, substitute, uses, with_body
from tvm_ext.support.relax_utils import op_name
from tvm_ext.support.sizes import NotStatic, at_most, in_a_kernel, whole

#: On a lowered function: TVM's passes that would take long over its formulas, and gain nothing.
NEEDLESS = "tvm_ext.needless_passes"
_NEEDLESS = (
    "s_tir.CompactBufferAllocation s_tir.RenormalizeSplitPattern tirx.RemoveNoOp "
    "tirx.CommonSubexprElim"
)
_HIDDEN = "tvm_ext_hidden"


def compacted(mod: tvm.IRModule) -> tvm.IRModule:
    """`CompactBufferAllocation`, blind to conditions and to the buffers' whole shapes.

    Those would cut a tile's buffer to a length that depends on the image's, or on its place there.
    """

    def hide(condition: Expr) -> Expr:
        return (
            condition
            if isinstance(condition, tirx.IntImm)
            else tirx.call_pure_extern("bool", _HIDDEN, condition)
        )

    def in_block(node: s_tir.SBlockRealize) -> tirx.Stmt:
        ends = [x for x in terms(node.predicate) if not _is_endless(x)] or [tirx.const(True)]
        return s_tir.SBlockRealize(node.iter_values, hide(tirx.all(*ends)), node.block)

    def in_choice(call: tvm.ir.Call) -> Expr:
        is_choice = op_name(call).endswith("if_then_else")
        return tirx.if_then_else(hide(call.args[0]), *call.args[1:]) if is_choice else call

    def shown(call: tvm.ir.Call) -> Expr:
        is_hidden = op_name(call) == "tirx.call_pure_extern" and call.args[0].value == _HIDDEN
        return call.args[1] if is_hidden else call

    func = mod["main"]
    choices = [(tirx.Min, _settled), (tirx.Max, _settled)]
    body = structural_map(func.body, choices)
    body = structural_map(body, [(s_tir.SBlockRealize, in_block), (tvm.ir.Call, in_choice)])
    compact = s_tir.transform.CompactBufferAllocation(is_strict=False)
    func = compact(tvm.IRModule({"main": func.with_body(body)}))["main"]
    buffers = (each for block in find(func.body, s_tir.SBlock) for each in block.alloc_buffers)
    # The formula of a scaled size has large numbers of its own.
    shapes = [size for it in buffers for size in it.ty.shape if "float32" not in str(size)]
    lengths = [x.value for size in shapes for x in find(size, tirx.IntImm)]
    marks = (x for x in find(func.body, tirx.IntImm) if abs(abs(x.value) - hints.ENDLESS) < 64)
    if max(lengths, default=0) >= hints.ENDLESS or list(marks):
        raise NotStatic("TVM finds no bound for a kernel's scratch memory")
    body = structural_map(func.body, [(tvm.ir.Call, shown), *choices])
    return tvm.IRModule({"main": func.with_body(body).with_attr(NEEDLESS, _NEEDLESS)})


def _settled(choice: tirx.Min | tirx.Max) -> Expr:
    """TVM does not know that sizes are positive."""
    with contextlib.suppress(NotStatic), in_a_kernel():
        if str(choice.ty.dtype) == "int32":
            sides = (choice.a, whole(choice.a)), (choice.b, whole(choice.b))
            for (low, least), (high, most) in (sides, sides[::-1]):
                if at_most(least, most):
                    return low if isinstance(choice, tirx.Min) else high
    return choice


def _is_endless(term: Expr) -> bool:
    return isinstance(term, tirx.LT) and getattr(term.b, "value", 0) == hints.ENDLESS


def rewrite(body: tirx.Stmt) -> tirx.Stmt:
    for step in (_skipping, _versioned):
        body = structural_map(body, (tirx.For, step))
    return structural_map(_shared(body), (tirx.For, _with_wide_scalars))


def _with_wide_scalars(loop: tirx.For) -> tirx.For:
    """In 32 bits, LLVM works out the address of each of a tile's pixels anew at an open stride."""

    def widened(load: tvm.ir.TensorLoad) -> Expr:
        is_fixed = all(isinstance(size, tirx.IntImm) for size in list(load.source.ty.shape)[1:])
        if is_fixed or uses(load, loop.loop_var):
            return load
        return tirx.BufferLoad(load.source, [each.astype("int64") for each in load.indices])

    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    return with_body(loop, structural_map(loop.body, (tvm.ir.TensorLoad, widened)), "")


def _shared(body: tirx.Stmt) -> tirx.Stmt:
    """Each nest of `hints.share` as one parallel loop."""

    def fused(loop: tirx.For) -> tirx.For:
        nest, inner = marked_nest(loop, hints.SHARE)
        if not nest:
            return loop
        assert not any(hints.SHARE in each.annotations for each in find(inner, tirx.For))
        dtype = max(str(each.loop_var.ty.dtype) for each in nest)
        task, extents = tirx.Var("task", dtype), [each.extent.astype(dtype) for each in nest]
        # Through memory, or TVM would spell out each position in every index, and then be slow.
        positions = tirx.decl_buffer([len(nest)], dtype, "positions", layout=None)
        start, rest = [tirx.AllocBuffer(positions)], task
        for at, each in reversed(list(enumerate(nest))):
            start.append(tirx.BufferStore(positions, tirx.truncmod(rest, extents[at]), [at]))
            position = tirx.BufferLoad(positions, [at]).astype(each.loop_var.ty.dtype)
            start += [] if _is_one(each.extent) else [tirx.Bind(each.loop_var, position)]
            rest = tirx.truncdiv(rest, extents[at])
        inner = substitute(inner, {x.loop_var: x.min for x in nest if _is_one(x.extent)})
        zero, count = tirx.const(0, dtype), functools.reduce(operator.mul, extents)
        return tirx.For(task, zero, count, tirx.ForKind.PARALLEL, tirx.SeqStmt([*start, inner]))

    return structural_map(body, (tirx.For, fused), order="pre")


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value == 1


def _excess(term: Expr) -> Expr | None:
    """What is at most 0 exactly where a comparison of indices holds."""
    is_order = isinstance(term, tirx.LT | tirx.LE | tirx.GT | tirx.GE)
    if not is_order or "int" not in str(term.a.ty.dtype)[:3] or find(term, tvm.ir.TensorLoad):
        return None
    low, high = (term.a, term.b) if isinstance(term, tirx.LT | tirx.LE) else (term.b, term.a)
    return low - high + int(isinstance(term, tirx.LT | tirx.GT))


class _Iteration:
    """Bounds of expressions over one iteration of `loop`."""

    def __init__(self, loop: tirx.For) -> None:
        self._var, self._analyzer = loop.loop_var, sym.Analyzer()
        inner = find(loop.body, tirx.For)
        self._ranges = {x.loop_var: sym.IntervalSet(x.min, x.min + x.extent - 1) for x in inner}
        named = [*find(loop.body, tirx.Bind), *find(loop.body, tirx.Let)]
        self._own = [*self._ranges, *(each.var for each in named)]

    def bound(self, excess: Expr | None, end: str) -> Expr | None:
        """Its "min_value" or "max_value", if it depends on the loop and has one."""
        if excess is None or not uses(excess, self._var):
            return None
        found = getattr(self._analyzer.int_set(excess, self._ranges), end)
        is_index = str(found.ty.dtype).startswith("int") if tvm.ir.is_prim_expr(found) else False
        if not is_index or any(uses(found, var) for var in self._own):
            return None
        return self._analyzer.simplify(found)


def _all(bounds: Sequence[Expr]) -> Expr:
    distinct: list[Expr] = []
    for each in bounds:
        distinct += [each] * (not any(structural_equal(each, other) for other in distinct))
    return tirx.all(*(each <= 0 for each in distinct))


def _stores(stmt: tirx.Stmt, guards: Sequence[Expr]) -> Iterator[tuple[tirx.Var, Sequence[Expr]]]:
    """Each store's buffer, and conditions that hold there."""
    if isinstance(stmt, tirx.SeqStmt):
        for each in stmt.seq:
            yield from _stores(each, guards)
    elif isinstance(stmt, tirx.For):
        yield from _stores(stmt.body, guards)
    elif isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None:
        yield from _stores(stmt.then_case, [*guards, *terms(stmt.condition)])
    else:
        yield from ((each.buffer, guards) for each in find(stmt, tirx.BufferStore))


def _skipping(loop: tirx.For) -> tirx.For:
    """Skip an iteration that lies past the end: all that it would hand on is guarded by a test."""
    is_rolled = loop.kind in (tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL)
    if not is_rolled or not find(loop.body, tirx.For) or find(loop.body, tirx.AssertStmt):
        return loop
    if hints.SHARE in getattr(loop.body, "annotations", ()):
        return loop
    own = {each.buffer for each in find(loop.body, tirx.AllocBuffer)}
    first, *others = [x for buffer, x in _stores(loop.body, ()) if buffer not in own] or [()]
    common = [x for x in first if all(any(structural_equal(x, y) for y in it) for it in others)]
    if not common:
        return loop
    iteration = _Iteration(loop)
    bounds = [
        x for term in common if (x := iteration.bound(_excess(term), "min_value")) is not None
    ]
    return with_body(loop, tirx.IfThenElse(_all(bounds), loop.body, None), "") if bounds else loop


def _versioned(loop: tirx.For) -> tirx.Stmt:
    """An iteration in which no test fails and no clamp binds runs a copy without them."""
    if hints.VERSION not in loop.annotations:
        return loop
    iteration, bounds = _Iteration(loop), []

    def holds(excess: Expr | None) -> bool:
        if (most := iteration.bound(excess, "max_value")) is not None:
            bounds.append(most)
        return most is not None

    def rest_of(condition: Expr) -> Expr | None:
        left = [term for term in terms(condition) if not holds(_excess(term))]
        return tirx.all(*left) if left else None

    def branch(node: tirx.IfThenElse) -> tirx.Stmt:
        if (rest := rest_of(node.condition)) is None:
            return node.then_case
        return tirx.IfThenElse(rest, node.then_case, node.else_case)

    def choice(call: tvm.ir.Call) -> Expr:
        if not op_name(call).endswith("if_then_else"):
            return call
        rest = rest_of(call.args[0])
        return call.args[1] if rest is None else tirx.if_then_else(rest, *call.args[1:])

    def selection(node: tirx.Select) -> Expr:
        rest = rest_of(node.condition)
        return (
            node.true_value
            if rest is None
            else tirx.Select(rest, node.true_value, node.false_value)
        )

    def clamp(order: Callable[[Expr, Expr], Expr]) -> Callable[[tirx.Min | tirx.Max], Expr]:
        def free(node: tirx.Min | tirx.Max) -> Expr:
            index, limit = sorted((node.a, node.b), key=lambda x: not uses(x, loop.loop_var))
            return index if holds(_excess(order(index, limit))) else node

        return free

    clamps = [(tirx.Select, selection), (tirx.Min, clamp(tirx.LE)), (tirx.Max, clamp(tirx.GE))]
    inside = structural_map(loop.body, [(tirx.IfThenElse, branch), (tvm.ir.Call, choice), *clamps])
    if bounds and all(each.kind != tirx.ForKind.UNROLLED for each in find(loop.body, tirx.For)):
        with contextlib.suppress(NotStatic):
            return _in_three(with_body(loop, loop.body, hints.VERSION), inside, bounds)
    body = tirx.IfThenElse(_all(bounds), inside, loop.body) if bounds else loop.body
    return with_body(loop, body, hints.VERSION)


def _in_three(loop: tirx.For, inside: tirx.Stmt, bounds: Sequence[Expr]) -> tirx.Stmt:
    """For a body too short to repay a test: a loop before, within and after the `bounds`."""
    if loop.kind != tirx.ForKind.SERIAL or loop.annotations:
        raise NotStatic
    first, end = loop.min, loop.extent
    for bound in bounds:
        line = sym.detect_linear_equation(bound, [loop.loop_var])
        slope = line[0].value if line and isinstance(line[0], tirx.IntImm) else 0
        if not slope:
            raise NotStatic
        if slope > 0:
            end = tirx.min(end, (0 - line[1]) // slope + 1)
        else:
            first = tirx.max(first, (line[1] - slope - 1) // -slope)
    first = tirx.min(first, loop.extent)
    cuts = [loop.min, first, tirx.max(end, first), loop.extent]
    parts = []
    for body, (start, stop) in zip(
        (loop.body, inside, loop.body), itertools.pairwise(cuts), strict=True
    ):
        var = tirx.Var(loop.loop_var.name, loop.loop_var.ty)
        shifted = substitute(body, {loop.loop_var: var + start})
        parts.append(tirx.For(var, loop.min, stop - start, loop.kind, shifted))
    return tirx.SeqStmt(parts)
