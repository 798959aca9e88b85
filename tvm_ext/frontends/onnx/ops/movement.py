"""Operators that read shapes or move elements."""

import contextlib
import itertools
import math

import numpy as np
from tvm import relax

from tvm_ext.frontends.onnx.ops import dtypes
from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import indexing, padding, selection
from tvm_ext.ops.array import (
    Array,
    broadcast_shape,
    compute,
    concat,
    constant,
    element,
    iota,
    same,
    site,
    where,
)
from tvm_ext.ops.tensors import NotStatic, const, dims, named, static
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.errors import Error


def shape(node: Node) -> relax.Expr:
    return const(static(dims(node.data)[node.attr("start", 0) : node.attr("end")]), "int64")


def size(node: Node) -> relax.Expr:
    return const(math.prod(static(dims(node.data))), "int64")


def reshape(node: Node) -> relax.Expr:
    old, wanted = named(dims(node.data)), node.integers("shape", 1) or []
    keep_zero = node.attr("allowzero")
    new = [old[axis] if n == 0 and not keep_zero else n for axis, n in enumerate(wanted)]
    for each in filter(sizes.is_open, new):
        size_rules.require_at_least(site.get().node, each, 1)
    rest = math.prod(n for n in new if n != -1)
    if new.count(-1) == 1 and rest != 0:
        new[new.index(-1)] = math.prod(old) // rest
    if sizes.is_open((old, new)):
        size_rules.require_equal(site.get().node, math.prod(old), math.prod(new))
    elif math.prod(new) != math.prod(old) or min(new, default=0) < 0:
        raise Error(
            f"it cannot reshape {list(old)} to {wanted}.",
            "If you changed the input shapes, export the model again with the new ones.",
        )
    if 0 in new:  # To Relax, a 0 means the old size.
        return const(np.zeros(new), node.array().dtype)
    return relax.op.reshape(node.data, relax.ShapeExpr(new))


def slice_(node: Node) -> relax.Expr:
    starts, ends = node.integers("starts", 1) or [], node.integers("ends", 2) or []
    shape = dims(node.data)
    axes = [range(len(shape))[axis] for axis in node.integers("axes", 3) or range(len(starts))]
    steps = node.integers("steps", 4) or [1] * len(starts)
    if sizes.is_open((shape, starts, ends)):
        x = node.array()
        for axis, start, stop, step in zip(axes, starts, ends, steps, strict=True):
            # Going backwards ONNX clamps a start to the first element, where Python gives nothing.
            if step < 0 and sizes.typical(start) < 0:
                size_rules.require_at_least(site.get().node, x.shape[axis], -start)
            x = x.slice(axis, start, stop, step)
        return x.expr
    if node.opset < 10 and not all(isinstance(shape[axis], int) for axis in axes):
        return relax.op.strided_slice(node.data, axes, starts, ends)
    begin, end = [], []
    for axis, start, stop, step in zip(axes, starts, ends, steps, strict=True):
        (extent,) = static([shape[axis]])
        # Going backwards ONNX clamps a start to the first element, where Python gives nothing.
        first, last, _ = slice(max(start, -extent), stop, step).indices(extent)
        if not range(first, last, step):
            last = first
        begin.append(first)
        end.append(last if last >= 0 else -extent - 1)
    return relax.op.strided_slice(node.data, axes, begin, end, steps)


def pad(node: Node) -> Array:
    x, filler = node.array(), node.optional(2)
    pads = node.attr("paddings") or node.integers("pads", 1) or []
    axes = node.integers("axes", 3) or list(range(x.rank))
    margins = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis] = (before, after)
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    if mode != "constant":
        return padding.repeating(x, margins, mode)
    if filler is None or filler.is_empty:
        filler = x.like(node.attr("value", 0))
    return padding.filled(x, margins, filler)


def expand(node: Node) -> Array:
    x = node.array()
    with contextlib.suppress(NotStatic):
        return x.broadcast_to(broadcast_shape(x.shape, node.integers("shape", 1) or []))
    # TVM's converter would cut an axis down to a size of 1 that arrives at run time.
    wanted = selection.sizes_of(node.array(1).maximum(0))
    pairs = itertools.zip_longest(x.shape[::-1], wanted[::-1], fillvalue=1)
    shape = [new if same([old], [1]) else old for old, new in pairs][::-1]
    return compute("expand", shape, lambda at, source: element(source, at), x)


def flatten(node: Node) -> Array:
    x, axis = node.array(), node.attr("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(node: Node) -> Array:
    x, axes = node.array(), node.integers("axes", 1)
    if axes is None:
        return x.reshape(*(size for size in static(x.shape) if size != 1))
    for size in filter(sizes.is_open, (x.shape[axis] for axis in axes)):
        size_rules.require_equal(site.get().node, size, 1)
    if any(isinstance(x.shape[axis], int) and x.shape[axis] != 1 for axis in axes):
        raise Error(f"it cannot drop the axes {axes} of shape {list(x.shape)}.")
    return x.squeeze(*axes)


def unsqueeze(node: Node) -> Array:
    x, axes = node.array(), node.integers("axes", 1) or []
    for axis in sorted(range(x.rank + len(axes))[axis] for axis in axes):
        x = x.unsqueeze(axis)
    return x


def transpose(node: Node) -> Array:
    return node.array().transpose(*node.attr("perm", range(node.array().rank)[::-1]))


def split(node: Node) -> list[Array]:
    x, axis, count = node.array(), node.attr("axis", 0), len(node.proto.output)
    (extent,) = named([x.shape[axis]])
    step = -(-extent // count)
    even = [sizes.smaller(step, sizes.larger(extent - at * step, 0)) for at in range(count)]
    return x.split(axis, node.integers("split", 1) or even)


def depth_to_space(node: Node) -> Array:
    (n, channels, height, width), side = node.array().shape, node.attr("blocksize")
    depth = channels // side**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        blocks = (
            node.array().reshape(n, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
        )
    else:
        blocks = (
            node.array().reshape(n, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
        )
    return blocks.reshape(n, depth, height * side, width * side)


def space_to_depth(node: Node) -> Array:
    (n, channels, height, width), side = node.array().shape, node.attr("blocksize")
    blocks = node.array().reshape(n, channels, height // side, side, width // side, side)
    order = (3, 5, 1) if node.choice("mode", "DCR", "CRD") == "DCR" else (1, 3, 5)
    return blocks.transpose(0, *order, 2, 4).reshape(
        n, channels * side**2, height // side, width // side
    )


def trilu(node: Node) -> Array:
    x, diagonal = node.array(), node.optional(1)
    offsets = iota(x.shape[-1]) - iota(x.shape[-2]).unsqueeze(1)
    limit = 0 if diagonal is None else diagonal.reshape()
    return where(offsets >= limit if node.attr("upper", 1) else offsets <= limit, x, 0)


def eye_like(node: Node) -> Array:
    x, kind = node.array(), node.attr("dtype")
    rows, columns = static(x.shape)
    ones = np.eye(rows, columns, node.attr("k", 0))
    return constant(ones, dtypes.dtype(kind) if kind else x.dtype)


def has_element(node: Node) -> Array | None:
    return None if node.input(0) is not None else constant(False)


CONVERTERS: dict[str, Converter] = {
    "Concat": lambda node: concat(node.arrays, node.attr("axis", 1)),
    "DepthToSpace": depth_to_space,
    "Expand": expand,
    "EyeLike": eye_like,
    "Flatten": flatten,
    "Identity": lambda node: [node.data],
    "OptionalHasElement": has_element,
    "Pad": pad,
    "Reshape": reshape,
    "Shape": shape,
    "Size": size,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": lambda node: indexing.tile(node.array(), node.integers("repeats", 1) or []),
    "Transpose": transpose,
    "Trilu": trilu,
    "Unsqueeze": unsqueeze,
}
