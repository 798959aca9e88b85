"""Evaluates shape arithmetic, so that reshapes and resizes see constants."""

from collections.abc import Callable

import numpy as np
import tflite
from numpy.typing import ArrayLike
from tvm import relax

from tvm_ext.frontends.tflite.ops.operator import Operator, tensor_dtype
from tvm_ext.ops.tensors import NotStatic, const, dims, static, value_of

# Anything larger is no shape, and is left to run as a kernel.
_SHAPE_SIZED = 64


def fold(name: str, op: Operator) -> relax.Expr | None:
    """The result of operator `name` as a constant, if it is arithmetic on known shapes."""
    dtype = tensor_dtype(op.declared_output())
    if name == "SHAPE":
        try:
            return const(static(dims(op.data)), dtype)
        except NotStatic:
            return None
    if name not in _EVALUATORS:
        return None
    for value in op.inputs:
        if value is None or np.prod(dims(value)) > _SHAPE_SIZED or value_of(value) is None:
            return None
    result = _EVALUATORS[name](op, *map(value_of, op.inputs))
    return None if result is None else const(result, dtype)


def _arithmetic(
    kind: type, function: Callable[..., np.ndarray | None]
) -> Callable[..., np.ndarray | None]:
    def evaluate(op: Operator, left: np.ndarray, right: np.ndarray) -> np.ndarray | None:
        options = op.options(kind)
        return None if options and options.FusedActivationFunction() else function(left, right)

    return evaluate


def _concatenate(op: Operator, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, op.options(tflite.ConcatenationOptions).Axis())


def _pack(op: Operator, *parts: np.ndarray) -> np.ndarray:
    return np.stack(parts, op.options(tflite.PackOptions).Axis())


_EVALUATORS: dict[str, Callable[..., ArrayLike | None]] = {
    "ADD": _arithmetic(tflite.AddOptions, np.add),
    "CONCATENATION": _concatenate,
    "DIV": _arithmetic(
        tflite.DivOptions, lambda left, right: left / right if right.all() else None
    ),
    "FLOOR_DIV": lambda op, left, right: left // right if right.all() else None,
    "MUL": _arithmetic(tflite.MulOptions, np.multiply),
    "PACK": _pack,
    "SUB": _arithmetic(tflite.SubOptions, np.subtract),
}

FOLDED = frozenset({"SHAPE", *_EVALUATORS})
