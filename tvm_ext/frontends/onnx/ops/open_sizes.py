"""Shape arithmetic on named sizes. It is done on import, on expressions instead of numbers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from tvm_ext.frontends.onnx.ops import dtypes
from tvm_ext.frontends.onnx.ops.node import Node, Value
from tvm_ext.ops import size_tensors
from tvm_ext.ops.array import Array, compute, constant, full, site
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import NotStatic, dims
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.sizes import Size

#: From this input on, these operators take sizes as they are. Others get a tensor of them.
_TAKEN_FROM = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Reshape", "Slice", "Split", "Tile"), 1),
    "Resize": 3,
}


def evaluate(node: Node) -> list[Value] | None:
    """The result of a node that reads an open shape, or that only works on what others read."""
    op, given = node.proto.op_type, [each for each in node.inputs if each is not None]
    if op in ("Shape", "Size"):
        shape = node.data.array.shape if isinstance(node.data, Sizes) else dims(node.data)
        part = shape[node.attr("start", 0) : node.attr("end")]
        return [size_tensors.of(math.prod(shape) if op == "Size" else part, "int64")]
    if op not in _RULES or not any(isinstance(each, Sizes) for each in given):
        return None
    try:
        result = _RULES[op](node, *map(size_tensors.elements, given))
    except NotStatic:
        return None
    typed = given[-1] if op == "Where" else given[0]
    dtype = typed.dtype if isinstance(typed, Sizes) else str(typed.ty.dtype)
    dtype = dtypes.dtype(node.attr("to")) if op == "Cast" else dtype
    return [size_tensors.of(result, "bool" if op in _COMPARISONS else dtype)]


def with_tensors(node: Node) -> Node:
    """`node` with tensors in place of the sizes that its converter cannot take."""
    first = _TAKEN_FROM.get(node.proto.op_type, len(node.inputs))
    inputs = [
        size_tensors.computed(each) if at < first else each for at, each in enumerate(node.inputs)
    ]
    return replace(node, inputs=inputs)


def _ints(array: np.ndarray) -> list[int]:
    return list(map(int, array.flat))


def _each(function: Callable[[Size, Size], Size]) -> Callable[..., object]:
    return lambda _, *arrays: functools.reduce(np.frompyfunc(function, 2, 1), arrays)


def _divided(function: Callable[[Size, Size], Size]) -> Callable[..., object]:
    """ONNX rounds towards zero, which is down for what is not negative."""

    def checked(a: Size, b: Size) -> Size:
        size_rules.require_at_least(site.get().node, a, 0)
        size_rules.require_at_least(site.get().node, b, 1)
        return function(a, b)

    def rule(node: Node, *arrays: np.ndarray) -> object:
        typed = next(each for each in node.inputs if isinstance(each, Sizes))
        if "int" not in typed.dtype or any(
            x < 0 for it in arrays for x in sizes.typical([*it.flat])
        ):
            raise NotStatic
        return _each(checked)(node, *arrays)

    return rule


def _equal(a: Size, b: Size) -> bool:
    return bool(a == b or not (a < b or b < a))


def _cast(node: Node, x: np.ndarray) -> np.ndarray:
    if dtypes.dtype(node.attr("to")) not in ("int32", "int64", "float32", "float64"):
        raise NotStatic
    return x


def _slice(node: Node, x: np.ndarray, *_: np.ndarray) -> np.ndarray:
    bounds = node.integers("starts", 1), node.integers("ends", 2), node.integers("steps", 4) or [1]
    if x.ndim != 1:
        raise NotStatic
    start, stop, step = (int(each[0]) for each in bounds if each)
    return x[max(start, -len(x)) : stop : step]


def _reshape(node: Node, x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return x.reshape([n or x.shape[axis] for axis, n in enumerate(_ints(shape))])


def _product(node: Node, x: np.ndarray, *_: np.ndarray) -> object:
    if x.ndim != 1 or node.attr("noop_with_empty_axes"):
        raise NotStatic
    return [math.prod(x)] if node.attr("keepdims", 1) else math.prod(x)


_COMPARISONS = {
    "Equal": _each(_equal),
    "Greater": _each(operator.gt),
    "GreaterOrEqual": _each(operator.ge),
    "Less": _each(operator.lt),
    "LessOrEqual": _each(operator.le),
}
_RULES: dict[str, Callable[..., object]] = {
    **_COMPARISONS,
    **dict.fromkeys(("Ceil", "Floor", "Identity"), lambda _, x: x),
    "Add": _each(operator.add),
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, node.attr("axis", 0)),
    "Div": _divided(operator.floordiv),
    "Gather": lambda node, x, at: x.take(at.astype(np.int64), node.attr("axis", 0)),
    "Max": _each(sizes.larger),
    "Min": _each(sizes.smaller),
    "Mod": _divided(operator.mod),
    "Mul": _each(operator.mul),
    "Neg": lambda _, x: -x,
    "ReduceProd": _product,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda node, x, *_: x.squeeze(tuple(node.integers("axes", 1) or ()) or None),
    "Sub": _each(operator.sub),
    "Unsqueeze": lambda node, x, *_: np.expand_dims(x, tuple(node.integers("axes", 1) or ())),
    "Where": lambda _, chosen, one, other: np.where(chosen.astype(bool), one, other),
}


def constant_of_shape(node: Node) -> Array:
    given = node.attr("value")
    value = np.zeros(1, "float32") if given is None else dtypes.array(given)
    return full(node.integers("shape", 0) or [], value.item(), str(value.dtype))


def range_(node: Node) -> Array:
    start, stop, step = (size_tensors.elements(each).item() for each in node.inputs)
    dtype = next(each.dtype for each in node.inputs if isinstance(each, Sizes))
    count = -((start - stop) // int(step))
    if isinstance(count, int) and count <= 0:
        return constant([], dtype)

    def element(at: Sequence[tirx.Expr], first: Size) -> tirx.Expr:
        return (at[0] * step + first).astype(dtype)

    return compute("range", [count], element, start)


#: For the nodes that are given `Sizes`.
CONVERTERS: dict[str, Callable[[Node], Array]] = {
    "ConstantOfShape": constant_of_shape,
    "Range": range_,
}
