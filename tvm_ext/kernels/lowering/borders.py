"""Takes the checks for borders and tails out of inner loops."""

import itertools
from collections.abc import Iterator

import tvm
from tvm import tirx
from tvm.tirx import Expr

from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.lowering.tir import find, substitute, uses, with_body
from tvm_ext.support.relax_utils import op_name


def rewrite(loop: tirx.For) -> tirx.Stmt:
    """`loop` with its hints obeyed."""
    if loop.kind == tirx.ForKind.VECTORIZED:
        return _guard_tail(loop)
    if hints.SKIP in loop.annotations:
        loop = _skip_border(loop)
    return _peel(loop) if hints.PEEL in loop.annotations else loop


def _guard_tail(loop: tirx.For) -> tirx.Stmt:
    """Test a split's bound once for a whole vector: TVM would make every iteration scalar."""
    guard = loop.body
    if not isinstance(guard, tirx.IfThenElse) or guard.else_case is not None:
        return loop
    lane = loop.loop_var
    if not uses(guard.condition, lane) or not _is_interval(guard.condition, lane):
        return loop
    ends = [substitute(guard.condition, {lane: at}) for at in (loop.min, loop.extent - 1)]
    whole = tirx.For(lane, loop.min, loop.extent, loop.kind, guard.then_case)
    partial = tirx.For(lane, loop.min, loop.extent, tirx.ForKind.SERIAL, guard)
    return tirx.IfThenElse(tirx.all(*ends), whole, partial)


def _is_interval(expr: Expr, var: tirx.Var) -> bool:
    """Whether a condition that holds at two values of `var` also holds between them."""
    if expr.same_as(var) or not uses(expr, var):
        return True
    if isinstance(expr, tirx.Mul) and uses(expr.a, var) and uses(expr.b, var):
        return False
    linear = tirx.And | tirx.LT | tirx.LE | tirx.GT | tirx.GE | tirx.Add | tirx.Sub | tirx.Mul
    return isinstance(expr, linear) and _is_interval(expr.a, var) and _is_interval(expr.b, var)


def terms(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, tirx.And):
        yield from terms(condition.a)
        yield from terms(condition.b)
    else:
        yield condition


def _skip_border(loop: tirx.For) -> tirx.For:
    """Test once what the body would test everywhere. TVM then drops the inner tests."""
    conditions = [branch.condition for branch in find(loop.body, tirx.IfThenElse)]
    calls = find(loop.body, tvm.ir.Call)
    conditions += [call.args[0] for call in calls if op_name(call).endswith("if_then_else")]
    inner = [each.loop_var for each in find(loop.body, tirx.For)]
    invariant = [
        term
        for condition in conditions
        for term in terms(condition)
        if uses(term, loop.loop_var) and not any(uses(term, var) for var in inner)
    ]
    body = tirx.IfThenElse(tirx.all(*invariant), loop.body, None) if invariant else loop.body
    return with_body(loop, body, hints.SKIP)


def _peel(loop: tirx.For) -> tirx.Stmt:
    first, last = map(int, str(loop.annotations[hints.PEEL]).split())
    loop, extent = with_body(loop, loop.body, hints.PEEL), int(loop.extent)
    cuts = sorted({0, min(first, extent), max(extent - last, 0), extent})
    parts = [_span(loop, start, stop) for start, stop in itertools.pairwise(cuts)]
    return parts[0] if len(parts) == 1 else tirx.SeqStmt(parts)


def _span(loop: tirx.For, start: int, stop: int) -> tirx.For:
    """The iterations of `loop` from `start` to `stop`."""
    old = loop.loop_var
    new = tirx.Var(old.name, old.ty)
    body = substitute(loop.body, {old: new + start})
    zero, count = (tirx.const(value, old.ty.dtype) for value in (0, stop - start))
    return tirx.For(new, zero, count, loop.kind, body, annotations=loop.annotations)
