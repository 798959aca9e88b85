"""Arithmetic, comparisons and activations, with PyTorch's rules for mixed types."""

import functools
import math
import operator
from collections.abc import Callable

from tvm import relax, tirx

from tvm_ext.frontends.refusals import training_mode
from tvm_ext.frontends.torch.ops.call import Converter, Result, Rule, as_array, rules
from tvm_ext.ops import arithmetic, tensors
from tvm_ext.ops.array import Array, call, full, pointwise, where


def _unary(function: arithmetic.Unary) -> Converter:
    return lambda x: function(x)


def _binary(function: Callable[[Array, Array], Array]) -> Converter:
    return lambda x, other: function(x, other)


def _logical(function: Callable[[Array, Array], Array]) -> Converter:
    return lambda x, other: function(arithmetic.cast(x, "bool"), arithmetic.cast(other, "bool"))


def _times(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def _trunc(x: Array) -> Array:
    return call(relax.op.trunc, x) if x.is_float else x


def divide(x: Array, other: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return arithmetic.floor_divide(x, other)
    quotient = arithmetic.divide(x, other)
    return _trunc(quotient) if rounding_mode else quotient


def round_(x: Array, decimals: int = 0) -> Array:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return arithmetic.rint(x / scale) * scale
    return arithmetic.rint(x * scale) / scale if decimals else arithmetic.rint(x)


def elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return _times(arithmetic.elu(x, alpha, input_scale), scale)


def prelu(x: Array, weight: Array) -> relax.Expr:
    slope = weight.reshape() if weight.size == 1 else weight.along(1, x.rank)
    return tensors.prelu(x.expr, slope.expr)


def choose(condition: Array, self: Array, other: Array, result: Result) -> Array:
    chosen, other = (as_array(each, result.dtype) for each in (self, other))
    return where(arithmetic.cast(condition, "bool"), chosen, other)


def dropout(x: Array, p: float, train: bool | None) -> list[Array]:
    if train is not False and p:
        raise training_mode()
    return [x, full(x.shape, True, "bool")]


_ON_ANY_TYPE = ("isinf", "isnan")
_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Array.equal,
    "ne": Array.differs,
}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_ARITHMETIC: dict[str, Converter] = {
    **{name: _unary(f) for name, f in arithmetic.UNARY.items() if name not in _ON_ANY_TYPE},
    **{f"bitwise_{name}": _binary(function) for name, function in _BITWISE.items()},
    "add": lambda x, other, alpha: x + _times(other, alpha),
    "atan2": _binary(functools.partial(call, relax.op.atan2)),
    "bitwise_left_shift": _binary(functools.partial(arithmetic.shift, left=True)),
    "bitwise_right_shift": _binary(functools.partial(arithmetic.shift, left=False)),
    "clamp": lambda x, min, max: arithmetic.clip(x, min, max),
    "div": divide,
    "elu": elu,
    "fmod": _binary(arithmetic.fmod),
    "gelu": lambda x, approximate: arithmetic.gelu(x, approximate == "tanh"),
    "hardtanh": lambda x, min_val, max_val: arithmetic.clip(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope: arithmetic.leaky_relu(x, negative_slope),
    "log10": lambda x: arithmetic.log(x) / math.log(10),
    "log2": _unary(functools.partial(pointwise, "log2", tirx.log2)),
    "maximum": _binary(Array.maximum),
    "minimum": _binary(Array.minimum),
    "mul": _binary(operator.mul),
    "pow": lambda x, exponent: arithmetic.power(x, exponent),
    "prelu": prelu,
    "remainder": _binary(arithmetic.remainder),
    "round": round_,
    "rsqrt": _unary(functools.partial(call, relax.op.rsqrt)),
    # Unlike ONNX's, PyTorch's sign of a NaN is 0.
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "silu": _unary(functools.partial(call, relax.op.nn.silu)),
    "sub": lambda x, other, alpha: x - _times(other, alpha),
    "trunc": _trunc,
}

RULES: dict[str, Rule] = {
    **rules("operands", _ARITHMETIC),
    **rules("compared", {name: _binary(function) for name, function in _COMPARISONS.items()}),
    **rules("widened", {name: _unary(arithmetic.UNARY[name]) for name in _ON_ANY_TYPE}),
    **rules("", {f"logical_{name}": _logical(function) for name, function in _BITWISE.items()}),
    "bitwise_not": Rule(_unary(operator.invert)),
    "logical_not": Rule(lambda x: ~arithmetic.cast(x, "bool")),
    "native_dropout": Rule(dropout),
    "where": Rule(choose),
}
