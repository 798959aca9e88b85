"""Functions of one element that TIR lacks, or loses digits or a NaN in."""

import math
from collections.abc import Sequence

from tvm import tirx


def dtype_of(x: tirx.Expr) -> str:
    return str(tirx.convert(x).ty.dtype)


def number(value: float, like: tirx.Expr) -> tirx.Expr:
    """`value` in the type of `like`."""
    return tirx.const(value, dtype_of(like))


def or_zero(condition: tirx.Expr, value: tirx.Expr) -> tirx.Expr:
    """`value` or zero, without a branch. It is computed either way, so clamp its reads."""
    # Within the selection, TVM would drop a clamp that the condition implies.
    named = tirx.Var("value", dtype_of(value))
    return tirx.Let(named, value, tirx.Select(condition, named, number(0, value)))


def _near_zero(x: tirx.Expr, terms: Sequence[float], elsewhere: tirx.Expr) -> tirx.Expr:
    """x * (terms[0] + terms[1] * x + ...) below 1/8, where 1 + x would round x's digits away."""
    terms = terms if dtype_of(x) == "float64" else terms[:8]
    series = number(terms[-1], x)
    for term in reversed(terms[:-1]):
        series = series * x + number(term, x)
    return tirx.Select(tirx.abs(x) < number(0.125, x), series * x, elsewhere)


def log1p(x: tirx.Expr) -> tirx.Expr:
    return _near_zero(x, [(-1) ** n / (n + 1) for n in range(18)], tirx.log(x + number(1, x)))


def expm1(x: tirx.Expr) -> tirx.Expr:
    terms = [1 / math.factorial(n + 1) for n in range(12)]
    return _near_zero(x, terms, tirx.exp(x) - number(1, x))


def atanh(x: tirx.Expr) -> tirx.Expr:
    far = tirx.log((number(1, x) + x) / (number(1, x) - x)) * number(0.5, x)
    return _near_zero(x, [(n + 1) % 2 / (n + 1) for n in range(19)], far)


def clip(x: tirx.Expr, low: float | None, high: float | None = None) -> tirx.Expr:
    """`x` held between the bounds. Unlike `te.max` and `te.min`, this keeps a NaN."""
    x = tirx.convert(x)
    for bound, is_low in ((low, True), (high, False)):
        if bound is not None and bound != (-math.inf if is_low else math.inf):
            limit = tirx.const(bound, x.ty.dtype)
            x = tirx.Select(x < limit if is_low else limit < x, limit, x)
    return x


def relu(x: tirx.Expr) -> tirx.Expr:
    """`max(x, 0)`, which keeps a NaN."""
    return clip(x, 0)


def isnan(x: tirx.Expr) -> tirx.Expr:
    """TIR's own refuses bfloat16."""
    return tirx.isnan(x.astype("float32") if dtype_of(x) == "bfloat16" else x)


def maximum(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """The larger float, or a NaN if either is one."""
    return tirx.Select(tirx.any(a > b, isnan(a)), a, b)


def minimum(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    return tirx.Select(tirx.any(a < b, isnan(a)), a, b)


def equal(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """a == b for floats. TVM takes x == x for true, and that is how models test for a NaN."""
    return tirx.Select(isnan(a), tirx.const(False, "bool"), tirx.EQ(a, b))


def differs(a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """a != b for floats. On a CPU, TIR's own is false for a NaN."""
    return negation(equal(a, b))


def negation(holds: tirx.Expr) -> tirx.Expr:
    """Not `holds`, in a form that TVM does not turn into the opposite comparison."""
    return tirx.Select(holds, tirx.const(False, "bool"), tirx.const(True, "bool"))


def bits(x: tirx.Expr) -> tirx.Expr:
    """A float32 or float64 as the signed integer of the same bits."""
    return tirx.reinterpret(dtype_of(x).replace("float", "int"), x)


def copysign(size: tirx.Expr, sign: tirx.Expr) -> tirx.Expr:
    rest = tirx.max_value(dtype_of(bits(size)))
    return tirx.reinterpret(dtype_of(size), (bits(size) & rest) | (bits(sign) & ~rest))


def sort_key(x: tirx.Expr, nan_first: bool) -> tirx.Expr:
    """An integer that orders as the float does, with both zeros equal and a NaN at one end."""
    key = bits(x)
    top = tirx.max_value(dtype_of(key))
    ordered = tirx.Select(key < 0, number(0, key) - (key & top), key)
    return tirx.Select(isnan(x), -top if nan_first else top, ordered)


def balanced_sum(terms: Sequence[tirx.Expr]) -> tirx.Expr:
    """As a tree, which stays shallow however many terms there are."""
    half = len(terms) // 2
    return balanced_sum(terms[:half]) + balanced_sum(terms[half:]) if half else terms[0]
