"""Mends the condition of a vector `Select` that is one scalar for all its lanes.

In OpenCL, `select` tests each lane's top bit, but TVM broadcasts a true scalar as 1. In CUDA, TVM
declares such a condition with the type of the result. A comparison of vectors is right in both.
"""

import tvm
import tvm_ffi
from tvm import tirx


def mended(kernels: tvm.IRModule) -> tvm.IRModule:
    """The device's functions, with each such condition as a comparison of vectors."""
    functions = {
        var: func.with_body(tvm_ffi.structural_map(func.body, (tirx.Select, _mend)))
        for var, func in kernels.functions.items()
    }
    return tvm.IRModule(functions, attrs=kernels.attrs)


def _mend(choice: tirx.Select) -> tirx.Select:
    condition = tvm_ffi.structural_map(choice.condition, (tirx.Broadcast, _mask))
    return tirx.Select(condition, choice.true_value, choice.false_value)


def _mask(spread: tirx.Broadcast) -> tirx.Expr:
    if str(spread.value.ty.dtype) != "bool":
        return spread
    ones = tirx.Broadcast(tirx.Cast("int32", spread.value), spread.lanes)
    return tirx.NE(ones, tirx.Broadcast(tirx.const(0, "int32"), spread.lanes))
