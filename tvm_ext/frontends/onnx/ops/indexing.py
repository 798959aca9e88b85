"""Gathers, scatters, and results whose length depends on the data."""

import math

from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import arithmetic, guards, indexing, selection
from tvm_ext.ops.array import Array, concat, constant, iota, where
from tvm_ext.ops.suppression import Suppression
from tvm_ext.ops.tensors import static


def _elements(node: Node) -> list[Array]:
    data, axis = node.array(), node.attr("axis", 0)
    return indexing.along_axis(data, guards.positions(node.array(1), data.shape[axis]), axis)


def gather_nd(node: Node) -> Array:
    return indexing.index(
        node.array(), indexing.columns(node.array(), node.array(1), node.attr("batch_dims", 0))
    )


def _scatter(node: Node, places: list[Array]) -> Array:
    combine = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    data, updates = node.array(), node.array(2)
    if combine == "none":
        return indexing.scatter(data, places, updates)
    return indexing.scatter(data.widened(), places, updates.widened(), combine).astype(data.dtype)


def scatter_elements(node: Node) -> Array:
    return _scatter(node, _elements(node))


def scatter_nd(node: Node) -> Array:
    return _scatter(node, indexing.columns(node.array(), node.array(1)))


def tensor_scatter(node: Node) -> Array:
    cache, update, starts = node.array(), node.array(1), node.optional(2)
    axis = cache.axis(node.attr("axis", -2))
    (extent,) = static([cache.shape[axis]])
    steps = iota(update.shape[axis]) + (0 if starts is None else starts.along(0, axis + 1))
    if node.choice("mode", "linear", "circular") == "circular":
        steps = arithmetic.remainder(steps, steps.like(extent))
    outer = [iota(size).along(at, axis + 1) for at, size in enumerate(cache.shape[:axis])]
    return indexing.scatter(
        cache, [*outer, guards.positions(steps, extent, from_end=False)], update
    )


def one_hot(node: Node) -> Array:
    indices, depth, values = node.array().astype("int64"), node.integer("depth", 1), node.array(2)
    indices = where(indices < 0, indices + depth, indices)
    chosen = indexing.one_hot(indices, depth, node.attr("axis", -1))
    return where(chosen, values.select(0, 1), values.select(0, 0))


def reverse_sequence(node: Node) -> Array:
    axes = node.attr("batch_axis", 1), node.attr("time_axis", 0)
    return indexing.reverse_prefixes(node.array(), node.array(1), *axes)


def compress(node: Node) -> Array:
    data, axis = node.array(), node.attr("axis")
    return selection.compress(
        data.reshape(data.size) if axis is None else data, node.array(1), axis or 0
    )


def unique(node: Node) -> list[Array]:
    data, axis = node.array(), node.attr("axis")
    data = data.reshape(data.size) if axis is None else data
    return selection.distinct(data, axis or 0, in_order=bool(node.attr("sorted", 1)))


def non_max_suppression(node: Node) -> Array:
    boxes, scores = node.array().widened(), node.array(1).widened()
    if node.attr("center_point_box"):
        centres, sizes = boxes.split(2, [2, 2])
        boxes = concat([centres - sizes / 2, centres + sizes / 2], 2)

    def setting(number: int, default: Array) -> Array:
        given = node.optional(number)
        return default if given is None or given.is_empty else given.astype(default.dtype)

    limit, overlap = setting(2, constant(0, "int64")), setting(3, boxes.like(0))
    rows, count = Suppression()(boxes, scores, limit, overlap, setting(4, boxes.like(-math.inf)))
    return selection.first_rows(rows, count)


CONVERTERS: dict[str, Converter] = {
    "Compress": compress,
    "Gather": lambda node: indexing.take(node.array(), node.array(1), node.attr("axis", 0)),
    "GatherElements": lambda node: indexing.index(node.array(), _elements(node)),
    "GatherND": gather_nd,
    "NonMaxSuppression": non_max_suppression,
    "NonZero": lambda node: selection.coordinates(node.array(), 0),
    "OneHot": one_hot,
    "ReverseSequence": reverse_sequence,
    "Scatter": scatter_elements,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "TensorScatter": tensor_scatter,
    "Unique": unique,
}
