"""Small tools for loops and expressions."""

from typing import Any

import tvm
from tvm import tirx
from tvm_ffi import structural_map, structural_walk


def find(node: Any, kind: Any) -> list[Any]:
    """Every node of the class `kind` within `node`."""
    found: list[Any] = []
    structural_walk(node, (kind, found.append))
    return found


def uses(expr: Any, var: Any) -> bool:
    """Whether `expr` depends on `var`."""
    return any(var.same_as(used) for used in find(expr, tvm.ir.Var))


def substitute(node: Any, values: dict[Any, Any]) -> Any:
    """`node` with variables replaced."""
    return structural_map(node, (tvm.ir.Var, lambda var: values.get(var, var)))


def with_body(loop: Any, body: Any, done: str) -> Any:
    """`loop` around another body, less the annotation that is `done`."""
    notes = {key: value for key, value in loop.annotations.items() if key != done}
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, annotations=notes)
