"""Arithmetic, comparisons, casts and activations."""

import functools
import operator
from collections.abc import Callable

from tvm_ext.frontends.onnx.ops import dtypes
from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import arithmetic, tensors
from tvm_ext.ops.array import Array, Operand, full, where
from tvm_ext.support.errors import Error

Binary = Callable[[Array, Array], Array]


def _unary(function: arithmetic.Unary) -> Converter:
    return lambda node: function(node.array())


def _binary(function: Binary) -> Converter:
    def convert(node: Node) -> Array:
        left, right = node.arrays
        # Before opset 7, `axis` says where the second operand lines up with the first.
        if node.attr("axis") is not None and node.attr("broadcast"):
            trailing = left.rank - left.axis(node.attr("axis")) - right.rank
            right = right.reshape(*right.shape, *[1] * trailing)
        return function(left, right)

    return convert


def _variadic(function: Binary) -> Converter:
    return lambda node: functools.reduce(function, node.arrays)


def mod(node: Node) -> Array:
    return (arithmetic.fmod if node.attr("fmod") else arithmetic.remainder)(*node.arrays)


def bit_shift(node: Node) -> Array:
    return arithmetic.shift(*node.arrays, left=node.choice("direction", "LEFT", "RIGHT") == "LEFT")


def is_inf(node: Node) -> Array:
    x = node.array()
    found = full(x.shape, False, "bool")
    for name, sign in (("detect_positive", 1), ("detect_negative", -1)):
        found = found | x.equal(sign * float("inf")) if node.attr(name, 1) else found
    return found


def cast(node: Node) -> Array:
    wanted = node.attr("to")
    kind = dtypes.TensorProto.DataType.Value(wanted) if isinstance(wanted, str) else wanted
    return arithmetic.cast(node.array(), dtypes.dtype(kind))


def cast_like(node: Node) -> Array:
    kind = node.narrow.get(node.proto.input[1]) or dtypes.kind_of(node.array(1).dtype)
    return arithmetic.cast(node.array(), dtypes.dtype(kind))


def clip(node: Node) -> Array:
    def bound(name: str, number: int) -> "Operand | None":
        given = node.optional(number)
        return node.attr(name) if given is None or given.is_empty else given.reshape()

    return arithmetic.clip(node.array(), bound("min", 1), bound("max", 2))


def prelu(node: Node) -> Array:
    x, slope = node.arrays
    if node.opset < 7 and x.rank > 2 and slope.shape == x.shape[1:2]:
        slope = slope.along(1, x.rank)
    return Array(tensors.prelu(x.expr, slope.expr)) if x.is_float else where(x < 0, x * slope, x)


def celu(node: Node) -> Array:
    alpha = node.attr("alpha", 1.0)
    if not alpha:
        raise Error("its alpha is 0.")
    return arithmetic.elu(node.array(), alpha, 1 / alpha)


def selu(node: Node) -> Array:
    alpha, gamma = (1.6732, 1.0507) if node.opset < 6 else (1.67326319217, 1.05070102214)
    return arithmetic.elu(node.array(), node.attr("alpha", alpha)) * node.attr("gamma", gamma)


def gelu(node: Node) -> Array:
    return arithmetic.gelu(node.array(), node.choice("approximate", "none", "tanh") == "tanh")


def biased_gelu(node: Node) -> Array:
    x, bias = node.array(), node.optional(1)
    return arithmetic.gelu(x if bias is None else x + bias, node.proto.op_type == "FastGelu")


def hard_sigmoid(node: Node) -> Array:
    return arithmetic.clip(node.array() * node.attr("alpha", 0.2) + node.attr("beta", 0.5), 0, 1)


def shrink(node: Node) -> Array:
    x, bias, threshold = node.array(), node.attr("bias", 0.0), node.attr("lambd", 0.5)
    real = x if x.is_float else x.astype("float64")
    result = where(real < -threshold, real + bias, where(real > threshold, real - bias, 0))
    return arithmetic.cast(result, x.dtype)


def swish(node: Node) -> Array:
    x, alpha = node.array(), node.attr("alpha", 1.0)
    return x * arithmetic.sigmoid(x if alpha == 1 else x * alpha)


def thresholded_relu(node: Node) -> Array:
    return where(node.array() > node.attr("alpha", 1.0), node.array(), 0)


_SPELLINGS = {"isnan": "IsNaN"}
#: These work half floats out in float32.
FUNCTIONS: dict[str, Converter] = {
    **{
        _SPELLINGS.get(name, name.capitalize()): _unary(f)
        for name, f in arithmetic.UNARY.items()
        if name != "isinf"
    },
    "Celu": celu,
    "com.microsoft.BiasGelu": biased_gelu,
    "com.microsoft.FastGelu": biased_gelu,
    "Elu": lambda node: arithmetic.elu(node.array(), node.attr("alpha", 1.0)),
    "Gelu": gelu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": _unary(arithmetic.hard_swish),
    "IsInf": is_inf,
    "LeakyRelu": lambda node: arithmetic.leaky_relu(node.array(), node.attr("alpha", 0.01)),
    "Mean": lambda node: functools.reduce(operator.add, node.arrays) / len(node.inputs),
    "Mish": _unary(lambda x: x * arithmetic.tanh(arithmetic.softplus(x))),
    "Mod": mod,
    "Pow": _binary(arithmetic.power),
    "Selu": selu,
    "Shrink": shrink,
    "Softplus": _unary(arithmetic.softplus),
    "Softsign": _unary(lambda x: x / (abs(x) + 1)),
    "Sum": _variadic(operator.add),
    "Swish": swish,
}

CONVERTERS: dict[str, Converter] = {
    **{f"{kind}And": _binary(operator.and_) for kind in ("", "Bitwise")},
    **{f"{kind}Or": _binary(operator.or_) for kind in ("", "Bitwise")},
    **{f"{kind}Xor": _binary(operator.xor) for kind in ("", "Bitwise")},
    **{f"{kind}Not": _unary(operator.invert) for kind in ("", "Bitwise")},
    "Add": _binary(operator.add),
    "BitCast": lambda node: arithmetic.reinterpret(node.array(), dtypes.dtype(node.attr("to"))),
    "BitShift": bit_shift,
    "Cast": cast,
    "CastLike": cast_like,
    "Clip": clip,
    "Div": _binary(arithmetic.divide),
    "Equal": _binary(Array.equal),
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "Max": _variadic(Array.maximum),
    "Min": _variadic(Array.minimum),
    "Mul": _binary(operator.mul),
    "PRelu": prelu,
    "Sub": _binary(operator.sub),
    "ThresholdedRelu": thresholded_relu,
    "Where": lambda node: where(*node.arrays),
}
