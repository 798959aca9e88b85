"""Spreads a parallel loop's tasks evenly over the shares that the pool cuts it into.

TVM gives every share the same number of iterations, rounded up, so that a short loop would fill
only the first shares, which all belong to the first threads.
"""

import tvm
from tvm import tirx
from tvm.ir.transform import PassContext
from tvm_ffi import structural_map

from tvm_ext import targets
from tvm_ext.kernels.lowering.tir import substitute
from tvm_ext.native.pool import SHARES_PER_THREAD


@tirx.transform.prim_func_pass(opt_level=0)
def even_out(func: tirx.PrimFunc, _mod: tvm.IRModule, _context: PassContext) -> tirx.PrimFunc:
    """It comes after TVM's simplifications, which would lose the range of a task's number."""
    cores = targets.hardware(func.attrs["target"]).cores
    if cores == 1:
        return func
    shares = SHARES_PER_THREAD * cores
    return func.with_body(structural_map(func.body, (tirx.For, lambda it: _padded(it, shares))))


def _padded(loop: tirx.For, shares: int) -> tirx.For:
    """The loop over a multiple of `shares` slots, of which evenly spaced ones hold a task."""
    is_even = isinstance(loop.extent, tirx.IntImm) and loop.extent.value % shares == 0
    if loop.kind != tirx.ForKind.PARALLEL or is_even or loop.annotations:
        return loop
    dtype, tasks = loop.loop_var.ty.dtype, loop.extent.astype("int64")
    slots, slot = tirx.truncdiv(tasks + (shares - 1), shares) * shares, tirx.Var("slot", dtype)
    # Rounding up gives the first task to the first slot, and so to the caller.
    starts = ((slot.astype("int64") + at) * tasks + slots - 1 for at in (0, 1))
    first, end = (tirx.truncdiv(each, slots) for each in starts)
    task = tirx.Var(loop.loop_var.name, dtype)
    work = substitute(loop.body, {loop.loop_var: task})
    body = tirx.SeqStmt([tirx.Bind(task, loop.min + first.astype(dtype)), work])
    held = tirx.IfThenElse(first < end, body, None)
    return tirx.For(slot, tirx.const(0, dtype), slots.astype(dtype), loop.kind, held)
