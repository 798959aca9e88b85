"""Small tools for loops and expressions."""

from collections.abc import Mapping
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
