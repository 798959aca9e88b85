"""exp and its relatives as plain arithmetic. LLVM would call libm once for each lane."""

import math
from collections.abc import Callable

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

# Adding 1.5 * 2^23 rounds to a whole number, which is then the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = int(np.float32(_ROUNDER).view(np.int32))
# ln 2 in two parts; the first has few enough bits for its multiples to be exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Below this the result would be subnormal, which is slow, so it is flushed to zero.
_UNDERFLOW = -86.5


def _series(degree: int) -> list[float]:
    """q, highest power first, such that exp(r) = 1 + r * q(r) for |r| <= ln(2) / 2."""
    nodes = np.polynomial.chebyshev.chebpts1(2 * degree) * math.log(2) / 2
    return [float(c) for c in np.polyfit(nodes, np.expm1(nodes) / nodes, degree - 1)]


def _log_erfc(degree: int) -> list[float]:
    """q, highest power first, such that erfc(z) = 2^(z * q(z)), fitted for the error of erfc."""
    nodes = np.linspace(0.01, _ERF_IS_ONE, 200)
    tails = np.array(list(map(math.erfc, nodes)))
    weights = nodes * (tails + 1e-5)
    return [float(c) for c in np.polyfit(nodes, np.log2(tails) / nodes, degree - 1, w=weights)]


_ERF_IS_ONE = 4.0
_LOG_ERFC = _log_erfc(7)
_EXP = _series(5)
_EXP2 = [c * math.log(2) ** (len(_EXP) - index) for index, c in enumerate(_EXP)]


def _real(value: float) -> Expr:
    # TVM would keep a double's digits, the last of which depend on the CPU that fitted a series.
    return tirx.const(float(np.float32(value)), "float32")


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """`body(value)`, without repeating the expression at each use."""
    var = tirx.Var("t", value.ty)
    return tirx.Let(var, value, body(var))


def _at_most(x: Expr, limit: float) -> Expr:
    return tirx.Select(x > _real(limit), _real(limit), x)


def _at_least(x: Expr, limit: float) -> Expr:
    return tirx.Select(x < _real(limit), _real(limit), x)


def _scaled_exp(x: Expr, shift: int) -> Expr:
    """exp(x) / 2^shift, where that is a normal number. `x` is a variable; a NaN stays one."""

    def with_power(power: Expr) -> Expr:
        whole = power.astype("float32")
        scale = tirx.reinterpret("float32", tirx.shift_left(power + (127 - shift), 23))
        rest = whole * _real(-_LN2_LOW) + (whole * _real(-_LN2_HIGH) + x)
        return _let(rest, lambda r: _polynomial(_EXP, r) * scale)

    rounded = tirx.reinterpret("int32", x * _real(1 / math.log(2)) + _real(_ROUNDER))
    return _let(rounded - _ROUNDER_BITS, with_power)


def _polynomial(series: list[float], r: Expr, constant: float = 1) -> Expr:
    value = _real(series[0])
    for coefficient in [*series[1:], constant]:
        value = value * r + _real(coefficient)
    return value


def exp(value: Expr) -> Expr:
    """exp, within 3e-7 of the result; it overflows to infinity and underflows to zero."""

    def of(x: Expr) -> Expr:
        # 2^128 has no float32, so half of the result is computed and then doubled.
        half = _let(_at_least(_at_most(x, 89.0), _UNDERFLOW), lambda y: _scaled_exp(y, shift=1))
        return tirx.Select(x < _real(_UNDERFLOW), _real(0), half * _real(2))

    return _let(value, of)


def exp_up_to_one(value: Expr) -> Expr:
    """exp of a value that is not positive, as in a softmax, at about half the cost of `exp`."""
    rounder = _real(_ROUNDER + 127)

    def with_sum(x: Expr, rounded: Expr) -> Expr:
        # The sum's low bits are the biased exponent. At -88 it is that of zero.
        scale = tirx.reinterpret("float32", tirx.shift_left(tirx.reinterpret("int32", rounded), 23))
        rest = (rounded - rounder) * _real(-math.log(2)) + x
        return _let(rest, lambda r: _polynomial(_EXP, r)) * scale

    def clamped(x: Expr) -> Expr:
        return _let(x * _real(1 / math.log(2)) + rounder, lambda rounded: with_sum(x, rounded))

    return _let(value, lambda x: _let(_at_least(x, -88.0), clamped))


def over_one_plus_exp(numerator: Expr, value: Expr) -> Expr:
    """numerator / (1 + exp(-value)): a sigmoid, or a product with one.

    Where the exponential is large enough for the rounding of its argument to show, the quotient
    is negligible. So this works in base 2, which needs one FMA to split off the whole part.
    """
    to_base_two, rounder = _real(-1 / math.log(2)), _real(_ROUNDER + 127)

    def with_sum(x: Expr, rounded: Expr) -> Expr:
        # The sum's low bits are the biased exponent. At -88.5 it is that of infinity.
        scale = tirx.reinterpret("float32", tirx.shift_left(tirx.reinterpret("int32", rounded), 23))
        fraction = x * to_base_two + (rounder - rounded)
        return numerator / (_let(fraction, lambda f: _polynomial(_EXP2, f)) * scale + _real(1))

    def clamped(x: Expr) -> Expr:
        return _let(x * to_base_two + rounder, lambda rounded: with_sum(x, rounded))

    return _let(value, lambda x: _let(_at_least(_at_most(x, -_UNDERFLOW), -88.5), clamped))


def sigmoid(value: Expr) -> Expr:
    """1 / (1 + exp(-value))."""
    return over_one_plus_exp(_real(1), value)


def tanh(value: Expr) -> Expr:
    """2 * sigmoid(2x) - 1, but near zero, where that cancels, Lambert's continued fraction."""

    def of(x: Expr) -> Expr:
        def fraction(square: Expr) -> Expr:
            above = (square + _real(105)) * square + _real(945)
            return x * above / ((square * _real(15) + _real(420)) * square + _real(945))

        far = over_one_plus_exp(_real(2), x * _real(2)) - _real(1)
        return _let(x * x, lambda square: tirx.Select(square < _real(1), fraction(square), far))

    return _let(value, of)


def _tail(z: Expr) -> Expr:
    """erfc(|z|), within 2e-7, as a power of 2. `z` is a variable."""
    rounder = _real(_ROUNDER + 127)

    def with_sum(power: Expr, rounded: Expr) -> Expr:
        scale = tirx.reinterpret("float32", tirx.shift_left(tirx.reinterpret("int32", rounded), 23))
        return _let(power + (rounder - rounded), lambda f: _polynomial(_EXP2, f)) * scale

    def of(size: Expr) -> Expr:
        power = _polynomial(_LOG_ERFC, size, 0)
        tail = _let(power, lambda p: _let(p + rounder, lambda rounded: with_sum(p, rounded)))
        return tirx.Select(size > _real(_ERF_IS_ONE), _real(0), tail)

    return _let(tirx.abs(z), of)


def one_plus_erf(value: Expr) -> Expr:
    """As in a GELU, where no digits of a small erf count."""

    def of(z: Expr) -> Expr:
        return _let(_tail(z), lambda tail: tirx.Select(z < _real(0), tail, _real(2) - tail))

    return _let(value, of)


def erf(value: Expr) -> Expr:
    """1 - erfc, but near zero, where that cancels, its Taylor series."""
    series = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5, 0, -1)]

    def of(z: Expr) -> Expr:
        near = _let(z * z, lambda s: _polynomial(series, s)) * z * _real(2 / math.sqrt(math.pi))
        far = _let(_real(1) - _tail(z), lambda size: tirx.Select(z < _real(0), -size, size))
        return tirx.Select(tirx.abs(z) < _real(0.4), near, far)

    return _let(value, of)


REPLACEMENTS = {"tirx.erf": erf, "tirx.exp": exp, "tirx.sigmoid": sigmoid, "tirx.tanh": tanh}
