"""Elementwise operators, exact for integers and right for infinities and NaNs."""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import relax, tirx

from tvm_ext.ops import guards, serial
from tvm_ext.ops.array import Array, Operand, broadcast_shape, call, full, pointwise, where
from tvm_ext.support import scalar
from tvm_ext.support.code import Code, Ref

Unary = Callable[[Array], Array]


def _relax(name: str) -> Unary:
    return functools.partial(call, getattr(relax.op, name))


def _rounding(name: str) -> Unary:
    return lambda x: _relax(name)(x) if x.is_float else x


def _test(name: str, of_integers: bool) -> Unary:
    def test(x: Array) -> Array:
        if not x.is_float:
            return full(x.shape, of_integers, "bool")
        return _relax(name)(x.astype("float32") if x.dtype == "bfloat16" else x)

    return test


exp, log, sqrt, tanh, sigmoid = map(_relax, ("exp", "log", "sqrt", "tanh", "sigmoid"))
floor, rint = _rounding("floor"), _rounding("round")
isnan, isinf = _test("isnan", False), _test("isinf", False)
log1p: Unary = functools.partial(pointwise, "log1p", scalar.log1p)
expm1: Unary = functools.partial(pointwise, "expm1", scalar.expm1)


def sign(x: Array) -> Array:
    """A NaN stays one."""
    if x.dtype.startswith(("uint", "bool")):
        return (x > 0).astype(x.dtype)
    return where(x > 0, 1, where(x < 0, -1, x))


def relu(x: Array) -> Array:
    return call(relax.op.nn.relu, x)


# fmt: off
#: The functions of one argument that the formats share, by their usual names.
UNARY: dict[str, Unary] = {
    **{name: _relax(name) for name in (
        "acos", "acosh", "asin", "asinh", "atan", "cos", "cosh", "erf", "exp", "log", "sigmoid",
        "sin", "sinh", "sqrt", "tan", "tanh",
    )},
    **{name: _rounding(name) for name in ("ceil", "floor", "round")},
    "abs": abs, "atanh": functools.partial(pointwise, "atanh", scalar.atanh), "expm1": expm1,
    "isinf": isinf, "isnan": isnan, "log1p": log1p, "neg": Array.__neg__,
    "reciprocal": lambda x: 1 / x, "relu": relu, "sign": sign,
}
# fmt: on


def cast(x: Array, dtype: str) -> Array:
    """C's conversion, but that a float too large for an integer type wraps, as on x86."""
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return x.widened().differs(0)
    if x.is_float and "int" in dtype and dtype not in ("int64", "uint64"):
        x = x.widened().astype("int64" if dtype == "uint32" else "int32")
    return x.astype(dtype)


def clip(x: Array, low: "Operand | None", high: "Operand | None") -> Array:
    """min(max(x, low), high)."""
    bounds = [-math.inf if low is None else low, math.inf if high is None else high]
    numbers = [each for each in map(_number, bounds) if each is not None]
    if x.is_float and len(numbers) == 2 and numbers[0] <= numbers[1]:
        return call(relax.op.clip, x, *map(float, numbers))
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def _number(operand: Operand) -> float | None:
    if not isinstance(operand, Array):
        return operand
    return operand.known().item() if operand.is_constant and not operand.shape else None


def softplus(x: Array) -> Array:
    return clip(x, 0, None) + log1p(exp(-abs(x)))


def elu(x: Array, alpha: float = 1.0, stretch: float = 1.0) -> Array:
    """x, or alpha * (exp(stretch * x) - 1) below zero."""
    return where(x > 0, x, expm1(x * stretch) * alpha)


def gelu(x: Array, by_tanh: bool) -> Array:
    return call(relax.op.nn.gelu_tanh if by_tanh else relax.op.nn.gelu, x)


def leaky_relu(x: Array, slope: float) -> Array:
    return call(relax.op.nn.leakyrelu, x, float(slope))


def hard_swish(x: Array) -> Array:
    return x * clip(x * (1 / 6) + 0.5, 0, 1)


def copysign(size: Array, sign: Array) -> Array:
    return pointwise("copysign", scalar.copysign, size.widened(), sign.widened()).astype(size.dtype)


def _of_integers(name: str, operation: Callable[..., tirx.Expr], a: Array, b: Array) -> Array:
    """A quotient or a remainder. The lowest integer over -1 would trap, so -1 is a case apart."""

    def function(x: tirx.Expr, y: tirx.Expr) -> tirx.Expr:
        zero, one = scalar.number(0, x), scalar.number(1, x)
        special = zero - x if name == "divide" else zero
        return tirx.Select(y == -1, special, operation(x, tirx.Select(y == -1, one, y)))

    may_trap = a.dtype.startswith("int") and (not b.is_constant or (b.known() == -1).any())
    return pointwise(name, function if may_trap else operation, a, guards.nonzero(b))


def divide(a: Array, b: Array) -> Array:
    """C's division: integers round towards zero."""
    return a / b if a.is_float else _of_integers("divide", tirx.truncdiv, a, b)


def fmod(a: Array, b: Array) -> Array:
    """The remainder with the sign of `a`."""
    if a.is_float:
        return pointwise("fmod", tirx.Mod, a, b)
    return _of_integers("fmod", tirx.truncmod, a, b)


def remainder(a: Array, b: Array) -> Array:
    """The remainder with the sign of `b`."""
    if not a.is_float:
        return _of_integers("remainder", tirx.floormod, a, b)
    rest = fmod(a, b)
    return copysign(where(_is_past(rest, b), rest + b, rest), b)


def floor_divide(a: Array, b: Array) -> Array:
    """Python's `//`, which for floats is not quite floor(a / b): that quotient is rounded."""
    if not a.is_float:
        return _of_integers("divide", tirx.floordiv, a, b)
    rest = fmod(a, b)
    whole = rint((a - rest) / b) - _is_past(rest, b).astype(a.dtype)
    return where(b.equal(0), a / b, whole)


def _is_past(rest: Array, divisor: Array) -> Array:
    return ((rest < 0) & (divisor > 0)) | ((rest > 0) & (divisor < 0))


def power(base: Array, exponent: Array) -> Array:
    """In the type of `base`. An integer to a negative power rounds towards zero."""
    if _number(exponent) in (2, 3):
        return base * base if _number(exponent) == 2 else base * base * base
    if base.is_float:  # Of a number for its exponent, Relax's own operator would warn.
        return pointwise("power", tirx.pow, base, exponent.astype(base.dtype))
    if exponent.is_float:
        return cast(power(base.astype("float64"), exponent), base.dtype)
    shape = broadcast_shape(base.shape, exponent.shape)
    count = math.prod(shape)
    base, exponent = (
        x.broadcast_to(shape).reshape(count) for x in (base, exponent.astype("int64"))
    )
    (result,) = serial.kernel("power", _by_squaring, [base, exponent], [((count,), base.dtype)])
    return result.reshape(*shape)


def _by_squaring(code: Code, base: Ref, exponent: Ref, out: Ref) -> None:
    square = code.scratch([1], out.dtype)
    with code.loop(out.shape[0]) as at:
        square[0] = base[at]
        is_unit = tirx.abs(base[at].astype("int64")) == 1
        out[at] = tirx.any(exponent[at] >= 0, is_unit).astype(out.dtype)
        with code.loop(63) as bit:
            with code.when(((exponent[at] >> bit) & 1) != 0):
                out[at] = out[at] * square[0]
            square[0] = square[0] * square[0]


def shift(x: Array, count: Array, *, left: bool) -> Array:
    """A count that is negative, or the width or more, shifts everything out."""
    width = np.iinfo(x.dtype).bits

    def function(value: tirx.Expr, by: tirx.Expr) -> tirx.Expr:
        fits = tirx.all(by.astype("int64") >= 0, by.astype("int64") < width)
        safe = tirx.Select(fits, by, scalar.number(width - 1, by))
        if not left and x.dtype.startswith("int"):
            return value >> safe
        return tirx.Select(fits, value << safe if left else value >> safe, scalar.number(0, value))

    return pointwise("shift", function, x, count)


def reinterpret(x: Array, dtype: str) -> Array:
    """The same bits as another type of the same width."""
    if "bool" in (x.dtype, dtype):
        return cast(x, dtype)
    return pointwise("reinterpret", functools.partial(tirx.reinterpret, dtype), x)
