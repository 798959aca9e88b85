"""Indices in 64 bits, once TVM has narrowed them to 32.

LLVM forgets that a 32-bit sum cannot overflow. It then extends each index by itself, and neither
folds a constant into the instruction nor pairs two loads.
"""

import tvm
from tvm import tirx
from tvm.tirx import Expr
from tvm_ffi import structural_map

from tvm_ext.kernels.lowering.tir import find

_WIDE = "int64"


def widened(body: tirx.Stmt) -> tirx.Stmt:
    """Of a function whose buffers are flat."""
    named = {x.var: x.value for x in find(body, tirx.Bind) if not find(x.value, tvm.ir.TensorLoad)}
    known: dict[Expr, Expr] = {}

    def wide(index: Expr) -> Expr:
        if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
            return type(index)(wide(index.a), wide(index.b))
        if isinstance(named.get(index), tirx.Add | tirx.Sub | tirx.Mul):
            if index not in known:
                known[index] = wide(named[index])
            return known[index]
        return index.astype(_WIDE)

    def position(index: Expr) -> Expr:
        if isinstance(index, tirx.Ramp):
            return tirx.Ramp(wide(index.base), wide(index.stride), index.lanes)
        return wide(index) if str(index.ty.dtype) == "int32" else index

    def load(node: tvm.ir.TensorLoad) -> Expr:
        return tirx.BufferLoad(node.source, list(map(position, node.indices)))

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(node.buffer, node.value, list(map(position, node.indices)))

    return structural_map(body, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store)])
