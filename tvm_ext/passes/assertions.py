"""Has the guards of `ops.guards` raise their errors, which only a CPU's kernels can do."""

import tvm
from tvm import tirx
from tvm_ffi import structural_map

from tvm_ext.ops.guards import MESSAGE


def enforce(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` with an assertion before each guard's store."""
    mod = mod.clone()
    for var, func in list(mod.functions.items()):
        if isinstance(func, tirx.PrimFunc) and MESSAGE in func.attrs:
            mod[var] = _asserting(func)
    return mod


def _asserting(func: tirx.PrimFunc) -> tirx.PrimFunc:
    kind, message = tvm.ir.StringImm("IndexError"), tvm.ir.StringImm(str(func.attrs[MESSAGE]))

    def check(store: tirx.BufferStore) -> tirx.Stmt:
        if not isinstance(store.value, tirx.Select):  # No value of this type is a bad one.
            return store
        return tirx.SeqStmt([tirx.AssertStmt(store.value.condition, kind, [message]), store])

    # It stays serial: an error could not leave a worker thread.
    checked = func.with_body(structural_map(func.body, (tirx.BufferStore, check)))
    return checked.without_attr(MESSAGE).with_attr("tirx.is_scheduled", True)
