"""TIR's scalar expressions as C++, for a layer's indexing and its epilogue."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tvm
from tvm import tirx

from tvm_ext.kernels.epilogue import apply_step
from tvm_ext.support.sizes import NotStatic, Open, current, whole
from tvm_ext.workloads.base import CHANNEL
from tvm_ext.workloads.epilogue import Epilogue

Scalar: TypeAlias = "tirx.Expr | int | bool"

_INFIX = {
    **{tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.Div: "/", tirx.And: "&&"},
    **{tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">", tirx.GE: ">=", tirx.EQ: "==", tirx.NE: "!="},
}
#: A quotient is used only where its dividend is not negative, and without a sign it is cheaper.
_UNSIGNED = {tirx.FloorDiv: "/", tirx.FloorMod: "%"}
_BY_OPEN = {tirx.FloorDiv: "quotient", tirx.FloorMod: "rest"}
_CALLS = {"sigmoid": "(1.0f / (1.0f + expf(-{})))"}
_QUICK_CALLS = _CALLS | {"erf": "quick_erf({})"}


def number(value: float) -> str:
    if math.isfinite(value) and abs(value) < 1e38:
        return f"{float(value)!r}f"
    return f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]:#x}u)"


def _within(node: tirx.Expr) -> tirx.LT | None:
    """x < size, if it is `work_items.within`, for which one comparison without a sign will do."""
    if not isinstance(node, tirx.And) or (type(node.a), type(node.b)) != (tirx.GE, tirx.LT):
        return None
    return node.b if node.a.a.same_as(node.b.a) and getattr(node.a.b, "value", None) == 0 else None


def _open(node: Scalar) -> Open | None:
    """`node`, if it follows from named sizes alone."""
    try:
        size = whole(node) if current.get() and not isinstance(node, tirx.FloatImm) else None
    except NotStatic:
        return None
    return size if isinstance(size, Open) else None


def text(
    expr: Scalar, calls: Mapping[str, str] = _CALLS, member: Callable[[Open], str] = Open.refuse
) -> str:
    """A variable stands as its name, and an open size as its `member`.

    Functions other than `calls` are those of C's math.h.
    """

    def of(node: Scalar) -> str:
        if (size := _open(node)) is not None:
            return f"{member(size)}.value"
        if isinstance(node, int | tirx.IntImm):
            return str(int(node))
        if type(node) in _BY_OPEN and (size := _open(node.b)) is not None:
            return f"int({_BY_OPEN[type(node)]}({of(node.a)}, {member(size)}))"
        if isinstance(node, tirx.FloatImm):
            return f"({number(node.value)})"
        if isinstance(node, tirx.Var):
            return str(node.name)
        if (within := _within(node)) is not None:
            return f"(unsigned({of(within.a)}) < {of(within.b)})"
        if type(node) in _INFIX:
            return f"({of(node.a)} {_INFIX[type(node)]} {of(node.b)})"
        if type(node) in _UNSIGNED:
            return f"int(unsigned({of(node.a)}) {_UNSIGNED[type(node)]} {of(node.b)})"
        if isinstance(node, tirx.Min | tirx.Max):
            return f"{type(node).__name__.lower()}({of(node.a)}, {of(node.b)})"
        if isinstance(node, tirx.Select):
            return f"({of(node.condition)} ? {of(node.true_value)} : {of(node.false_value)})"
        assert isinstance(node, tvm.ir.Call), node
        name = node.op.name.rpartition(".")[2]
        return calls.get(name, name + "f({})").format(*map(of, node.args))

    return of(expr)


def epilogue(steps: Epilogue, exact: bool) -> str:
    """The member that `finish` in values.h calls. Unless `exact`, it may be off by 1e-6."""
    x, lines = tirx.Var("x", "float32"), []
    for at, step in enumerate(steps):
        earlier: Sequence[str] = [each.role for each in steps[:at]]
        source = "channel" if step.role == CHANNEL else "element"
        operand = tirx.Var(f"{source}[{earlier.count(step.role)}][lane]", "float32")
        value = apply_step(step, x, operand)
        lines.append(f"x = {text(value, _CALLS if exact else _QUICK_CALLS)};")
    return (
        "template <class C, class E> static DEVICE float epilogue(float x, const C* channel, "
        f"const E* element, int lane) {{ {' '.join(lines)} return x; }}"
    )
