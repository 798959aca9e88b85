"""Moves each `Let` in a stored expression to the front, so that it stands once.

A clip repeats its operand, and so do TVM's own rewrites. A `Let` that is repeated binds its
variable twice, which TVM refuses. Statements that bind would not do: TVM loses track of their
variables in a loop that it cannot vectorise.
"""

import tvm
from tvm import tirx
from tvm_ffi import structural_map

from tvm_ext.kernels.lowering.tir import find
from tvm_ext.support.relax_utils import op_name


def hoist(store: tirx.BufferStore) -> tirx.Stmt:
    """`store`, with its outermost `Let`s first."""
    bound: dict[tirx.Expr, tirx.Var] = {}

    def bind(expr: tirx.Expr) -> tirx.Expr:
        return bound.setdefault(expr, tirx.Var("value", expr.ty))

    def of_call(call: tvm.ir.Call) -> tirx.Expr:
        # What a branch loads may be out of bounds unless it is taken, so it moves as a whole.
        return (
            bind(call) if op_name(call).endswith("if_then_else") and find(call, tirx.Let) else call
        )

    if isinstance(store.value, tirx.Let) or not find(store.value, tirx.Let):
        return store
    value = structural_map(store.value, [(tirx.Let, bind), (tvm.ir.Call, of_call)], order="pre")
    for expr, var in bound.items():
        value = tirx.Let(var, expr, value)
    return tirx.BufferStore(store.buffer, value, store.indices)
