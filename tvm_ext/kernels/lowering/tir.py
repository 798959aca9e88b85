"""Small tools for loops and expressions."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import tvm
from tvm import tirx
from tvm.tirx import Expr
from tvm_ffi import structural_map, structural_walk

_Node = TypeVar("_Node")


def find(node: Expr | tirx.Stmt, kind: type[_Node]) -> list[_Node]:
    """Every node of the class `kind` within `node`."""
    found: list[_Node] = []
    structural_walk(node, (kind, found.append))
    return found


def uses(expr: Expr, var: tirx.Var) -> bool:
    """Whether `expr` depends on `var`."""
    return any(var.same_as(used) for used in find(expr, tvm.ir.Var))


def substitute(node: _Node, values: Mapping[tirx.Var, Expr]) -> _Node:
    """`node` with variables replaced."""
    return structural_map(node, (tvm.ir.Var, lambda var: values.get(var, var)))


def with_body(loop: tirx.For, body: tirx.Stmt, done: str) -> tirx.For:
    """`loop` around another body, less the annotation that is `done`."""
    notes = {key: value for key, value in loop.annotations.items() if key != done}
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, annotations=notes)


def marked_nest(loop: tirx.For, mark: str) -> tuple[list[tirx.For], tirx.Stmt]:
    """The loops with this annotation that lie directly within each other, and their body."""
    nest, inner = list[tirx.For](), loop
    while mark in getattr(inner, "annotations", ()):
        nest, inner = [*nest, inner], inner.body
    return nest, inner


def late_operator(name: str, meaning: Callable[..., Expr], is_pure: bool = True) -> str:
    """Registers an operator that TVM spells out only after all its analyses."""
    full, pure, reads_state = f"tirx.tvm_ext_{name}", 1, 2
    tvm.ir.register_op_attr(full, "TCallEffectKind", pure if is_pure else reads_state)
    tvm.ir.register_op_attr(full, "TScriptPrinterName", name)
    tirx.register_intrin_lowering(full, "default", f=lambda call: meaning(*call.args))
    return full
