"""Turns a scheduled CPU PrimFunc into plain loops, doing what TVM's own lowering would not.

The result goes through TVM's TIR pipeline like any other function, so this also works under an
unchanged `tvm.compile`.
"""

import functools
import math
from collections.abc import Callable, Sequence

import tvm
from tvm import s_tir, tirx
from tvm.tirx import Expr
from tvm_ffi import structural_map

from tvm_ext._tvm import stack
from tvm_ext.kernels.lowering import (
    bindings,
    borders,
    halves,
    hints,
    neon,
    open_loops,
    prefetching,
    vector_math,
)
from tvm_ext.kernels.lowering.tir import find
from tvm_ext.support import sizes
from tvm_ext.support.relax_utils import op_name

#: Buffers of up to this many bytes go on the stack, where LLVM can turn them into registers.
_STACK_LIMIT = 8 * 1024
#: A class of nodes, and what replaces each.
_Rewrite = tuple[type, Callable[..., Expr | tirx.Stmt]]


def lower(func: tirx.PrimFunc, shapes: Sequence[tuple[int, ...]] | None = None) -> tirx.PrimFunc:
    """`func` without blocks. With `shapes`, callers pass its arguments under those instead."""
    mod = tvm.IRModule({"main": func.without_attr("global_symbol")})
    is_open = has_open_sizes(func)
    for step in (
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        open_loops.compacted if is_open else s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
    ):
        mod = step(mod)
    func = mod["main"].with_body(structural_map(mod["main"].body, (tirx.Sub, _shifted_ramp)))
    func = halves.rewrite(func)
    first: list[_Rewrite] = [(tirx.For, functools.partial(prefetching.rewrite, func.params))]
    rewrites: list[_Rewrite] = [(tirx.For, borders.rewrite), (tirx.AllocBuffer, _on_stack)]
    if not _has_emulated_floats(func):
        first += [(tirx.Mul, _divide_by_sigmoids_denominator), (tirx.Add, _one_plus_erf)]
        rewrites.append((tvm.ir.Call, _inline_math))
    body = structural_map(func.body, first)
    if is_open or any(hints.VERSION in each.annotations for each in find(body, tirx.For)):
        body = open_loops.rewrite(body)
    body = structural_map(structural_map(body, rewrites), (tirx.BufferStore, bindings.hoist))
    func = neon.rewrite(func.with_body(body))
    if shapes:
        func = called_with(func, shapes)
    return tirx.transform.ConvertSSA()(tvm.IRModule({"main": func}))["main"]


def has_open_sizes(func: tirx.PrimFunc) -> bool:
    """Whether the model has named sizes, and `func` takes some size at run time."""
    return sizes.current.get() is not None and any(map(_is_open, func.params))


def _is_open(param: tirx.Var) -> bool:
    shape = param.ty.shape if tirx.is_buffer_var(param) else [param]
    return not all(isinstance(size, tirx.IntImm) for size in shape)


def _shifted_ramp(index: tirx.Sub) -> Expr:
    """Compacting a buffer leaves a vector's index in a form that compacting it again refuses."""
    if not isinstance(index.a, tirx.Ramp) or not isinstance(index.b, tirx.Broadcast):
        return index
    return tirx.Ramp(index.a.base - index.b.value, index.a.stride, index.a.lanes)


def _has_emulated_floats(func: tirx.PrimFunc) -> bool:
    """TVM's emulation of bfloat16 and float8 overlooks the statements that bind variables."""
    values = (value for cast in find(func.body, tirx.Cast) for value in (cast, cast.value))
    return any(str(value.ty.dtype).startswith(("bfloat", "float8", "float4")) for value in values)


def _inline_math(call: tvm.ir.Call) -> Expr:
    replacement = vector_math.REPLACEMENTS.get(op_name(call))
    return replacement(call.args[0]) if replacement and str(call.ty.dtype) == "float32" else call


def _divide_by_sigmoids_denominator(product: tirx.Mul) -> Expr:
    gate = product.b
    if op_name(gate) != "tirx.sigmoid" or str(gate.ty.dtype) != "float32":
        return product
    return vector_math.over_one_plus_exp(product.a, gate.args[0])


def _one_plus_erf(total: tirx.Add) -> Expr:
    is_one = isinstance(total.b, tirx.FloatImm) and total.b.value == 1
    if not is_one or op_name(total.a) != "tirx.erf" or str(total.ty.dtype) != "float32":
        return total
    return vector_math.one_plus_erf(total.a.args[0])


def _on_stack(allocation: tirx.AllocBuffer) -> tirx.Stmt:
    buffer = allocation.buffer
    if not all(isinstance(size, tirx.IntImm) for size in buffer.ty.shape):
        return allocation
    size = math.prod(map(int, buffer.ty.shape)) * tvm.DataType(buffer.ty.dtype.dtype).itemsize
    return stack.declare(buffer, size) if stack.TVM_LIMIT <= size <= _STACK_LIMIT else allocation


def called_with(func: tirx.PrimFunc, shapes: Sequence[tuple[int, ...]]) -> tirx.PrimFunc:
    """`func`, whose callers pass its tensors under `shapes`."""
    params, views, scalars = [], [], list(func.params)[len(shapes) :]
    for inner, shape in zip(func.params, shapes, strict=False):
        if tuple(map(sizes.whole, inner.ty.shape)) == tuple(shape):
            params.append(inner)
        else:
            with sizes.in_a_kernel():
                outer = tirx.decl_buffer(
                    sizes.expressions(shape), inner.ty.dtype, inner.name, layout=None
                )
            params.append(outer)
            views.append(tirx.DeclBuffer(inner, data=tirx.buffer_data(outer)))
    if not views:
        return func
    return tirx.PrimFunc(params + scalars, tirx.SeqStmt([*views, func.body]), attrs=func.attrs)
