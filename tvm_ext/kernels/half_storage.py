"""Lets a float32 kernel keep its tensors in float16. It still computes in float32."""

from collections.abc import Collection

import tvm
from tvm import tirx
from tvm_ffi import structural_map, structural_walk

from tvm_ext.support.relax_utils import op_name

HALF = "float16"
_ARITHMETIC = (
    *(tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Mod, tirx.Min, tirx.Max),
    *(tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE),
)


def is_branch(call: tirx.Expr) -> bool:
    return op_name(call).endswith("if_then_else")


def computes_in_halves(func: tirx.PrimFunc) -> bool:
    """Whether it does more with a float16 value than to move, choose or convert it."""
    operands: list[tirx.Expr] = []

    def call(node: tvm.ir.Call) -> None:
        if not is_branch(node):
            operands.extend(node.args)

    visits = [(kind, lambda node: operands.append(node.a)) for kind in _ARITHMETIC]
    structural_walk(func.body, [*visits, (tvm.ir.Call, call)])
    return any(str(getattr(each.ty, "dtype", "")).startswith(HALF) for each in operands)


def narrowed(func: tirx.PrimFunc, positions: Collection[int]) -> tirx.PrimFunc:
    """`func` with these arguments in float16, each rounded as it is stored."""
    halves = {
        old: tirx.decl_buffer(old.ty.shape, HALF, old.name, layout=None)
        for old in (func.params[at] for at in positions)
    }

    def load(node: tvm.ir.TensorLoad) -> tirx.Expr:
        if node.source not in halves:
            return node
        return tirx.BufferLoad(halves[node.source], node.indices).astype("float32")

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        if node.buffer not in halves:
            return node
        return tirx.BufferStore(halves[node.buffer], node.value.astype(HALF), node.indices)

    body = structural_map(func.body, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)])
    # The blocks' lists of what they read and write are left.
    body = structural_map(body, (tirx.Var, lambda var: halves.get(var, var)))
    return tirx.PrimFunc([halves.get(each, each) for each in func.params], body, attrs=func.attrs)
