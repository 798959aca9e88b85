"""Division on a GPU, which has no instruction for it. The host finds an open size's reciprocal."""

import functools

import tvm
from tvm import tirx
from tvm.tirx import Expr

from tvm_ext.kernels.lowering.tir import late_operator
from tvm_ext.support.relax_utils import op_name

_ASKED = "tvm_ext_reciprocal"
#: A factor and a shift, without signs.
Reciprocal = tuple[Expr, Expr]


def asked_for(divisor: Expr) -> Reciprocal:
    """In a kernel, these stand for the reciprocal of an open size, which the host then passes."""
    factor, shift = (tirx.call_pure_extern("uint32", _ASKED, divisor, part) for part in (0, 1))
    return factor, shift


def is_asked_for(call: tvm.ir.Call) -> bool:
    return op_name(call) == "tirx.call_pure_extern" and call.args[0].value == _ASKED


def reciprocal(divisor: Expr) -> Reciprocal:
    """The factor is 2^(31 + shift) / divisor, rounded up, which is exact for 31 bits."""
    wide, one = tirx.max(divisor, 1).astype("uint64"), tirx.const(1, "uint64")
    shift = (63 - tirx.clz(2 * wide - one)).astype("uint64")
    factor = tirx.truncdiv(one << (shift + 31), wide) + one
    return factor.astype("uint32"), shift.astype("uint32")


def unsigned(x: Expr, factor: Expr, shift: Expr) -> Expr:
    """The quotient of a uint32 below 2^31."""
    product = (x << tirx.const(1, "uint32")).astype("uint64") * factor.astype("uint64")
    return (product >> tirx.const(32, "uint64")).astype("uint32") >> shift


def floored(x: Expr, factor: Expr, shift: Expr) -> Expr:
    """That of any int32."""
    return tirx.call_intrin("int32", _FLOORED, x, factor, shift)


def is_floored(call: tvm.ir.Call) -> bool:
    return op_name(call) == _FLOORED


def _spelt_out(x: Expr, factor: Expr, shift: Expr) -> Expr:
    """Below zero, ~(~x / d) rounds down."""
    sign = x >> 31
    return unsigned((x ^ sign).astype("uint32"), factor, shift).astype("int32") ^ sign


def refined(quotient: tirx.Div) -> Expr:
    """One of floats may be two units off. A step on its exact remainder rounds it as a CPU does."""
    if str(quotient.ty.dtype) != "float32":
        return quotient
    rest = tirx.call_intrin("float32", _FUSED, -quotient, quotient.b, quotient.a)
    return quotient + rest / quotient.b


# TVM has its own `fma` only for targets that go through LLVM.
_FUSED = late_operator("fma", functools.partial(tirx.call_pure_extern, "float32", "fma"))
tirx.register_intrin_lowering(_FUSED, "rocm", f=lambda call: tirx.op.fma(*call.args))
_FLOORED = late_operator("floor_divide", _spelt_out)
