"""What LLVM does not find by itself on AArch64."""

import tvm
from tvm import tirx
from tvm.ir.transform import PassContext
from tvm.tirx import Expr
from tvm_ffi import structural_equal, structural_map

from tvm_ext.kernels.lowering.neon import addresses, tiles

#: On a function that is meant for AArch64.
MARK = "tvm_ext.aarch64"


def rewrite(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Of a function without blocks, whose borders are peeled."""
    if MARK in func.attrs:
        func = func.with_body(structural_map(func.body, (tirx.Select, _as_extreme)))
    return tiles.rewrite(func)


@tirx.transform.prim_func_pass(opt_level=0)
def finish(func: tirx.PrimFunc, _mod: tvm.IRModule, _context: PassContext) -> tirx.PrimFunc:
    """What must follow TVM's own passes. Without it a kernel is right, but slower."""
    return func.with_body(addresses.widened(func.body)) if MARK in func.attrs else func


def _as_extreme(choice: tirx.Select) -> Expr:
    """`fmax` and `fmin` keep a NaN, so one of them does for a clip's comparison and selection."""
    test, limit, value = choice.condition, choice.true_value, choice.false_value
    is_native = str(value.ty.dtype) in ("float32", "float16")
    if is_native and isinstance(test, tirx.LT) and isinstance(limit, tirx.FloatImm):
        for name, sides in (("maximum", [value, limit]), ("minimum", [limit, value])):
            if structural_equal([test.a, test.b], sides):
                return tirx.call_llvm_pure_intrin(value.ty.dtype, f"llvm.{name}", value, limit)
    return choice
