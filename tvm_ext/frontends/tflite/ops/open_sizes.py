"""For named sizes: shape arithmetic, and the operators that are otherwise left to TVM.

TVM's converters would take the shapes that the file declares for the true ones.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite
from tvm import relax

from tvm_ext.frontends.tflite.ops.operator import Converter, Operator, activated
from tvm_ext.ops import size_tensors
from tvm_ext.ops.array import Array, concat, site, stack
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import NotStatic, dims, named
from tvm_ext.support.size_rules import require_equal

#: The input that each of these operators takes as `Sizes`. Others get a tensor of them.
TAKEN_AT = {
    **dict.fromkeys(("FILL", "TRANSPOSE_CONV"), 0),
    **dict.fromkeys(
        ("BROADCAST_TO", "RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TILE"), 1
    ),
}


def evaluate(name: str, op: Operator) -> Sizes | relax.Expr | None:
    """The result of an operator that reads an open shape, or only works on what others read."""
    if name == "SHAPE":
        shape = op.data.array.shape if isinstance(op.data, Sizes) else named(dims(op.data))
        return size_tensors.of(shape, op.dtype())
    # Fixed sizes that were taken from an open shape go on being worked out here.
    if name not in _RULES or op.dtype() not in ("int32", "int64"):
        return None
    try:
        result = _RULES[name](op, *map(size_tensors.elements, op.inputs))
    except NotStatic:
        return None
    return size_tensors.of(result, op.dtype())


def _arithmetic(kind: type, function: Callable[..., object]) -> Callable[..., object]:
    def evaluated(op: Operator, left: np.ndarray, right: np.ndarray) -> object:
        if (options := op.options(kind)) and options.FusedActivationFunction():
            raise NotStatic
        return function(left, right)

    return evaluated


def _slice(op: Operator, x: np.ndarray, *bounds: np.ndarray) -> object:
    options = op.options(tflite.StridedSliceOptions)
    if x.ndim != 1 or options.EllipsisMask() or options.NewAxisMask() or options.Offset():
        raise NotStatic
    begin, end, step = (int(each.item()) for each in bounds)
    first, last = (
        None if mask else at
        for mask, at in ((options.BeginMask(), begin), (options.EndMask(), end))
    )
    return x[first or 0] if options.ShrinkAxisMask() else x[first:last:step]


def _product(op: Operator, x: np.ndarray, axes: np.ndarray) -> object:
    options = op.options(tflite.ReducerOptions)
    return x.prod(tuple(map(int, axes.flat)), keepdims=bool(options and options.KeepDims()))


_RULES: dict[str, Any] = {
    "ADD": _arithmetic(tflite.AddOptions, operator.add),
    "CAST": lambda op, x: x,
    "CONCATENATION": lambda op, *parts: np.concatenate(
        parts, op.options(tflite.ConcatenationOptions).Axis()
    ),
    "FLOOR_DIV": lambda op, left, right: left // np.vectorize(int, [object])(right),
    "GATHER": lambda op, x, at: x.take(
        at.astype(np.int64), op.options(tflite.GatherOptions).Axis()
    ),
    "MUL": _arithmetic(tflite.MulOptions, operator.mul),
    "PACK": lambda op, *parts: np.stack(parts, op.options(tflite.PackOptions).Axis()),
    "REDUCE_PROD": _product,
    "RESHAPE": lambda op, x, shape: x.reshape(list(map(int, shape))),
    "STRIDED_SLICE": _slice,
    "SUB": _arithmetic(tflite.SubOptions, operator.sub),
}


def _concatenation(op: Operator) -> Array:
    options = op.options(tflite.ConcatenationOptions)
    return activated(concat(op.arrays, options.Axis()).expr, options.FusedActivationFunction())


def _depth_to_space(op: Operator) -> Array:
    (n, height, width, depth), side = (
        op.array().shape,
        op.options(tflite.DepthToSpaceOptions).BlockSize(),
    )
    blocks = op.array().reshape(n, height, width, side, side, depth // side**2)
    return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(
        n, height * side, width * side, depth // side**2
    )


def _space_to_depth(op: Operator) -> Array:
    (n, height, width, depth), side = (
        op.array().shape,
        op.options(tflite.SpaceToDepthOptions).BlockSize(),
    )
    blocks = op.array().reshape(n, height // side, side, width // side, side, depth)
    return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(
        n, height // side, width // side, depth * side**2
    )


def _split(op: Operator) -> list[Array]:
    x, axis, count = op.array(1), op.constant(0).item(), op.proto.OutputsLength()
    return x.split(axis, [x.shape[axis] // count] * count)


def _unpack(op: Operator) -> list[Array]:
    axis = op.options(tflite.UnpackOptions).Axis()
    require_equal(site.get().node, op.array().shape[axis], op.proto.OutputsLength())
    return [op.array().select(axis, at) for at in range(op.proto.OutputsLength())]


CONVERTERS: dict[str, Converter] = {
    "BROADCAST_TO": lambda op: op.array().broadcast_to(op.constant(1).tolist()),
    "CONCATENATION": _concatenation,
    "DEPTH_TO_SPACE": _depth_to_space,
    "FILL": lambda op: op.array(1).broadcast_to(op.constant(0).tolist()),
    "PACK": lambda op: stack(op.arrays, op.options(tflite.PackOptions).Axis()),
    "SPACE_TO_DEPTH": _space_to_depth,
    "SPLIT": _split,
    "TRANSPOSE": lambda op: op.array().transpose(*op.constant(1).tolist()),
    "UNPACK": _unpack,
}
