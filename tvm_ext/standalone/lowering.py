"""Frees a kernel's TIR of TVM's runtime: of its allocator, its errors and its aligned tensors.

A kernel becomes `int kernel(tensors..., sizes..., scratch, spare, team)`, which returns 0 unless a
guard fails. It keeps its serial buffers, and those of each parallel loop's first share, in
`scratch`. The other shares have theirs one after the other, from `spare` bytes beyond that.
`team` is for `llvm_ir`.
"""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.target import Target
from tvm_ffi import structural_map

from tvm_ext.codegen import call_list, objects
from tvm_ext.hardware.systems import System, system_of
from tvm_ext.kernels.lowering.tir import find, substitute, uses
from tvm_ext.support import sizes
from tvm_ext.support.named_sizes import Named
from tvm_ext.support.relax_utils import byte_count, op_name
from tvm_ext.support.size_rules import Rules
from tvm_ext.support.sizes import Size

#: The last argument, and a function that stands for the number of the running share.
TEAM, SHARE = "tvm_ext_team", "tvm_ext_share"


class Lowered(NamedTuple):
    module: tvm.IRModule
    #: Both may be open, in the names that `numbers_of` gives the kernel's variables.
    scratch_bytes: Size
    #: What each share but the first needs.
    share_bytes: Size


def numbers_of(func: tirx.PrimFunc) -> Rules:
    """A name for each of its open sizes, in order."""
    count = sum(not tirx.is_buffer_var(each) for each in func.params)
    return Rules(Named(f"size{at}") for at in range(count))


class _Numbers:
    """Sizes in a function's variables, and back."""

    def __init__(self, names: Rules, func: tirx.PrimFunc) -> None:
        own = list(func.params)[len(func.params) - len(names.names) :]
        self._variables = {
            name: var.astype("int64") for name, var in zip(names.names, own, strict=True)
        }
        self._bound = dict(zip(own, map(names.size, names.names), strict=True))
        # TVM names the expressions that occur twice.
        pending = find(func.body, tirx.Bind) if own else []
        for each in pending * 2:
            with contextlib.suppress(sizes.NotStatic):
                self._bound[each.var] = self._size(each.value)

    def _size(self, expr: tirx.Expr) -> Size:
        """TVM counts a buffer's vectors with C's division, which is exact there."""

        def floored(it: tirx.Div) -> tirx.Expr:
            return it.a // it.b if "int" in str(it.ty.dtype) else it

        return sizes.whole(structural_map(expr, (tirx.Div, floored)), self._bound)

    def bytes_of(self, allocation: tirx.AllocBuffer) -> Size:
        """0 for a buffer that is better on the stack."""
        ty = allocation.buffer.ty
        with contextlib.suppress(sizes.NotStatic):
            shape = [self._size(size) for size in ty.shape]
            if not all(isinstance(size, tirx.IntImm) for size in ty.shape):
                return byte_count(shape, ty.dtype)
        return call_list.scratch_bytes(allocation)

    def expression(self, size: Size) -> tirx.Expr:
        return (
            tirx.const(size, "int64")
            if isinstance(size, int)
            else sizes.in_tir(size, self._variables)
        )


def taking_any_address(func: tirx.PrimFunc, positions: Collection[int]) -> tirx.PrimFunc:
    """`func`, of which the tensors at `positions` need be aligned only as their elements are."""
    buffers = [func.params[at] for at in positions]
    for view in find(func.body, tirx.DeclBuffer):
        if any(uses(view.data, buffer) for buffer in buffers):
            buffers.append(view.buffer)
    relaxed = {buffer: _aligned_by_element(buffer) for buffer in buffers}
    params = [relaxed.get(param, param) for param in func.params]
    return tirx.PrimFunc(params, substitute(func.body, relaxed), attrs=func.attrs)


def _aligned_by_element(buffer: tirx.Buffer) -> tirx.Buffer:
    ty = buffer.ty
    return tirx.decl_buffer(
        ty.shape,
        ty.dtype,
        buffer.name,
        strides=ty.strides,
        elem_offset=ty.elem_offset,
        data_alignment=-(-tvm.DataType(ty.dtype.dtype).bits // 8),
        layout=ty.layout,
    )


def lower(name: str, func: tirx.PrimFunc, target: Target) -> Lowered:
    """`func` under the symbol `name`, ready for LLVM."""
    names = numbers_of(func)
    passes, finish, _ = tirx.get_tir_pipeline(objects.PIPELINE)
    mod = tvm.IRModule({name: objects.taking_pointers(func).with_attr("global_symbol", name)})
    func = passes(tirx.transform.BindTarget(target.with_host(target))(mod))[name]

    pointer = tvm.ir.PointerType(tvm.ir.PrimType("uint8"), "global")
    scratch, team = tirx.Var("scratch", pointer), tirx.Var(TEAM, pointer)
    spare = tirx.Var("spare", "int64")
    if system_of(str(target.attrs["mtriple"])) is System.BARE_METAL:
        func = func.with_body(structural_map(func.body, (tirx.DeclBuffer, _off_the_stack)))
    # Only now are the buffers final: TVM's passes shrink, merge and move them.
    numbers = _Numbers(names, func)
    body, share_bytes = _with_share_buffers(func.body, scratch, spare, numbers)
    body, scratch_bytes = _placed(body, scratch, share_bytes, numbers)
    body = structural_map(body, [(tirx.AssertStmt, _returning_failure), (tirx.Cast, _by_float32)])
    func = tirx.PrimFunc([*func.params, scratch, spare, team], body, func.ret_type, func.attrs)
    return Lowered(finish()(tvm.IRModule({name: func})), scratch_bytes, share_bytes)


def _off_the_stack(declared: tirx.DeclBuffer) -> tirx.Stmt:
    """A stack is reserved beside the workspace, where the buffer can use bytes that lie idle."""
    calls = find(declared.data, tvm.ir.Call)
    on_stack = any(op_name(call) == "tirx.tvm_stack_alloca" for call in calls)
    return tirx.AllocBuffer(declared.buffer) if on_stack else declared


def _with_share_buffers(
    body: tirx.Stmt, scratch: tirx.Var, spare: tirx.Var, numbers: _Numbers
) -> tuple[tirx.Stmt, Size]:
    """`body` with the buffers within its parallel loops placed, and the most that a share needs."""
    most = 0

    def place(loop: tirx.For) -> tirx.Stmt:
        nonlocal most
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        own = tirx.Var("own", scratch.ty)
        inner, size = _placed(loop.body, own, 0, numbers)
        if size == 0:
            return loop
        most = sizes.larger(most, size)
        share = tirx.call_pure_extern("int32", SHARE).astype("int64")
        start = tirx.Select(
            share == 0, tirx.const(0, "int64"), spare + (share - 1) * numbers.expression(size)
        )
        inner = tirx.SeqStmt([tirx.Bind(own, _at(scratch, start, scratch.ty)), inner])
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, inner)

    return structural_map(body, (tirx.For, place)), most


def _placed(
    body: tirx.Stmt, base: tirx.Var, start: Size, numbers: _Numbers
) -> tuple[tirx.Stmt, Size]:
    """`body` with what TVM would allocate laid out from `base` + `start`, and where that ends."""
    end = start

    def place(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        nonlocal end
        if (size := numbers.bytes_of(allocation)) == 0:
            return allocation
        buffer = allocation.buffer
        data = _at(base, numbers.expression(end), tirx.buffer_data_pointer_type(buffer))
        end += call_list.padded(size)
        return tirx.DeclBuffer(buffer, data=data)

    return structural_map(body, (tirx.AllocBuffer, place)), end


def _at(base: tirx.Var, offset: tirx.Expr, ty: tvm.ir.Type) -> tirx.Expr:
    return tirx.reinterpret(ty, tirx.handle_add_byte_offset(base, offset))


def _returning_failure(check: tirx.AssertStmt) -> tirx.Stmt:
    failure = tirx.Evaluate(tirx.tvm_throw_last_error())  # It only returns -1.
    return tirx.IfThenElse(tirx.Not(check.condition), failure, None)


def _by_float32(cast: tirx.Cast) -> tirx.Expr:
    """From float64 to float16 there is no instruction, and most systems have no helper."""
    source, result = str(cast.value.ty.dtype), str(cast.ty.dtype)
    if not (source.startswith("float64") and result.startswith("float16")):
        return cast
    return tirx.Cast(result, tirx.Cast(source.replace("64", "32", 1), cast.value))
