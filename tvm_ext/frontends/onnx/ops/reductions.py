"""Reductions, running totals and rankings."""

import functools
from collections.abc import Callable

from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import arithmetic, indexing, reductions
from tvm_ext.ops.array import Array, stack
from tvm_ext.ops.reductions import Axes, total
from tvm_ext.ops.tensors import NotStatic, static
from tvm_ext.support.errors import Error

Reduction = Callable[[Array, Axes, bool], Array]


def _reduce(reduction: Reduction, *, on_reals: bool = False) -> Converter:
    """With no axes to reduce, what comes before and after the reduction still applies."""

    def convert(node: Node) -> Array:
        x, given = node.array(), node.optional(1)
        axes = None if given is not None and given.is_empty else node.integers("axes", 1)
        if not axes:
            axes = [] if node.attr("noop_with_empty_axes") else list(range(x.rank))
        data = x.astype("float64") if on_reals and not x.is_float else x
        return arithmetic.cast(reduction(data, axes, bool(node.attr("keepdims", 1))), x.dtype)

    return convert


def _place_of(name: str, node: Node) -> Array:
    x, axis, keep = node.array(), node.attr("axis", 0), bool(node.attr("keepdims", 1))
    if not node.attr("select_last_index"):
        return reductions.place_of(name, x, axis, keep)
    (extent,) = static([x.shape[axis]])
    return extent - 1 - reductions.place_of(name, x.flip(axis), axis, keep)


def hardmax(node: Node) -> Array:
    x = rows = node.array()
    axis = x.axis(node.attr("axis", -1 if node.opset >= 13 or x.rank == 1 else 1))
    if node.opset < 13:
        rows = x.reshape(*x.shape[:axis], -1)
    (depth,) = static([rows.shape[axis]])
    chosen = indexing.one_hot(reductions.place_of("max", rows, axis), depth, axis)
    return chosen.astype(x.dtype).reshape(*x.shape)


def _running(name: str, node: Node) -> Array:
    x, exclusive, backwards = node.array(), bool(node.attr("exclusive")), bool(node.attr("reverse"))
    along = functools.partial(reductions.running, name, x, exclusive=exclusive, backwards=backwards)
    try:
        return along(node.integer("axis", 1))
    except NotStatic:
        return indexing.take(
            stack([along(axis) for axis in range(x.rank)], 0), node.array(1).reshape(), 0
        )


def top_k(node: Node) -> list[Array]:
    x, count, axis = node.array(), node.integer("k", 1), node.attr("axis", -1)
    if not 0 <= count <= static([x.shape[axis]])[0]:
        raise Error(f"it takes {count} values from an axis of {x.shape[axis]}.")
    return reductions.top(x, count, axis, bool(node.attr("largest", 1)))


#: All work half floats out in float32.
FUNCTIONS: dict[str, Converter] = {
    "ArgMax": functools.partial(_place_of, "max"),
    "ArgMin": functools.partial(_place_of, "min"),
    "CumProd": functools.partial(_running, "cumprod"),
    "CumSum": functools.partial(_running, "cumsum"),
    "Hardmax": hardmax,
    "ReduceL1": _reduce(lambda x, *how: total(abs(x), *how)),
    "ReduceL2": _reduce(lambda x, *how: arithmetic.sqrt(total(x * x, *how)), on_reals=True),
    "ReduceLogSum": _reduce(lambda x, *how: arithmetic.log(total(x, *how)), on_reals=True),
    "ReduceLogSumExp": _reduce(reductions.log_sum_exp, on_reals=True),
    "ReduceMax": _reduce(reductions.largest),
    "ReduceMean": _reduce(reductions.mean),
    "ReduceMin": _reduce(reductions.smallest),
    "ReduceProd": _reduce(reductions.product),
    "ReduceSum": _reduce(total),
    "ReduceSumSquare": _reduce(lambda x, *how: total(x * x, *how)),
    "TopK": top_k,
}
