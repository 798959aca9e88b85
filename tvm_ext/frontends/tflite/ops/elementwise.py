"""Arithmetic, comparisons, activations and reductions."""

import functools
import operator
from collections.abc import Callable

import tflite
from tvm import relax

from tvm_ext.frontends.tflite.ops.operator import Converter, Operator, activated
from tvm_ext.ops import arithmetic, reductions
from tvm_ext.ops.array import Array, call, full, where


def _plain(function: Callable[..., Array]) -> Converter:
    return lambda op: function(*op.arrays)


def _activated(function: Callable[[Array, Array], Array], kind: type) -> Converter:
    def convert(op: Operator) -> Array:
        result, options = function(*op.arrays), op.options(kind)
        return activated(result, options.FusedActivationFunction()) if options else result

    return convert


def gelu(op: Operator) -> Array:
    options = op.options(tflite.GeluOptions)
    return arithmetic.gelu(op.array(), bool(options and options.Approximate()))


def select(condition: Array, chosen: Array, other: Array) -> Array:
    """A vector of conditions chooses whole rows."""
    return where(
        condition.along(0, chosen.rank) if condition.rank == 1 else condition, chosen, other
    )


def bucketize(op: Operator) -> Array:
    edges = op.array().like(op.options(tflite.BucketizeOptions).BoundariesAsNumpy())
    return reductions.total((op.array().unsqueeze(-1) >= edges).astype("int32"), [-1])


def _reduce(reduction: Callable[..., Array]) -> Converter:
    def convert(op: Operator) -> Array:
        options = op.options(tflite.ReducerOptions)
        return reduction(
            op.array(), op.constant(1).ravel().tolist(), bool(options and options.KeepDims())
        )

    return convert


def _place_of(name: str) -> Converter:
    return lambda op: reductions.place_of(name, op.array(), op.constant(1).item()).astype(
        op.dtype()
    )


def cumsum(op: Operator) -> Array:
    options, axis = op.options(tflite.CumsumOptions), op.constant(1).item()
    exclusive, backwards = options.Exclusive(), options.Reverse()
    return reductions.running("cumsum", op.array(), axis, exclusive=exclusive, backwards=backwards)


def top_k(op: Operator) -> list[Array]:
    values, places = reductions.top(op.array(), op.constant(1).item(), -1)
    return [values, places.astype(op.dtype(1))]


def l2_norm(op: Operator) -> Array:
    x = op.array()
    return x / arithmetic.sqrt(reductions.total(x * x, [-1], True)).maximum(1e-6)


def local_response_norm(op: Operator) -> Array:
    x, options = op.array(), op.options(tflite.LocalResponseNormalizationOptions)
    sums = reductions.window_sums(x * x, -1, options.Radius(), options.Radius())
    return x * arithmetic.power(sums * options.Alpha() + options.Bias(), x.like(-options.Beta()))


def batch_matmul(op: Operator) -> Array:
    (left, right), options = op.arrays, op.options(tflite.BatchMatMulOptions)
    left = left.moveaxis(-1, -2) if options.AdjX() else left
    return left @ (right.moveaxis(-1, -2) if options.AdjY() else right)


_OF_ARRAYS: dict[str, Callable[..., Array]] = {
    **{
        name.upper(): arithmetic.UNARY[name]
        for name in (
            "abs",
            "ceil",
            "cos",
            "exp",
            "floor",
            "log",
            "neg",
            "relu",
            "round",
            "sign",
            "sin",
            "sqrt",
            "tanh",
        )
    },
    "ADD_N": lambda *terms: functools.reduce(operator.add, terms),
    "ATAN2": functools.partial(call, relax.op.atan2),
    "BITWISE_XOR": operator.xor,
    "ELU": arithmetic.elu,
    "EQUAL": Array.equal,
    "FLOOR_DIV": lambda a, b: (
        arithmetic.floor(a / b) if a.is_float else arithmetic.floor_divide(a, b)
    ),
    "FLOOR_MOD": arithmetic.remainder,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "HARD_SWISH": arithmetic.hard_swish,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "LOG_SOFTMAX": functools.partial(call, relax.op.nn.log_softmax),
    "LOGICAL_AND": operator.and_,
    "LOGICAL_NOT": operator.invert,
    "LOGICAL_OR": operator.or_,
    "LOGISTIC": arithmetic.sigmoid,
    "MAXIMUM": Array.maximum,
    "MINIMUM": Array.minimum,
    "NOT_EQUAL": Array.differs,
    "POW": arithmetic.power,
    "RELU6": lambda x: arithmetic.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: arithmetic.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: arithmetic.clip(x, -1, 1),
    "RIGHT_SHIFT": lambda x, by: arithmetic.shift(x, by.maximum(0), left=False),
    "RSQRT": functools.partial(call, relax.op.rsqrt),
    "SELECT": select,
    "SELECT_V2": where,
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: arithmetic.power(a - b, a.like(2)),
    "STABLEHLO_ADD": operator.add,
    "STABLEHLO_AND": operator.and_,
    "STABLEHLO_MAXIMUM": Array.maximum,
    "STABLEHLO_MINIMUM": Array.minimum,
    "STABLEHLO_MULTIPLY": operator.mul,
    "STABLEHLO_SHIFT_LEFT": functools.partial(arithmetic.shift, left=True),
    "ZEROS_LIKE": lambda x: full(x.shape, 0, x.dtype),
}

CONVERTERS: dict[str, Converter] = {
    **{name: _plain(function) for name, function in _OF_ARRAYS.items()},
    "ADD": _activated(operator.add, tflite.AddOptions),
    "ARG_MAX": _place_of("max"),
    "ARG_MIN": _place_of("min"),
    "BATCH_MATMUL": batch_matmul,
    "BUCKETIZE": bucketize,
    "CAST": lambda op: arithmetic.cast(op.array(), op.dtype()),
    "CUMSUM": cumsum,
    "DIV": _activated(arithmetic.divide, tflite.DivOptions),
    "GELU": gelu,
    "L2_NORMALIZATION": l2_norm,
    "LEAKY_RELU": lambda op: arithmetic.leaky_relu(
        op.array(), op.options(tflite.LeakyReluOptions).Alpha()
    ),
    "LOCAL_RESPONSE_NORMALIZATION": local_response_norm,
    "MEAN": _reduce(reductions.mean),
    "MUL": _activated(operator.mul, tflite.MulOptions),
    "REDUCE_ALL": _reduce(reductions.smallest),
    "REDUCE_ANY": _reduce(reductions.largest),
    "REDUCE_MAX": _reduce(reductions.largest),
    "REDUCE_MIN": _reduce(reductions.smallest),
    "REDUCE_PROD": _reduce(reductions.product),
    "SUB": _activated(operator.sub, tflite.SubOptions),
    "SUM": _reduce(reductions.total),
    "TOPK_V2": top_k,
}
