"""Operators that read shapes or move elements."""

import math

import numpy as np
from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontends.onnx_ops.node import Converter, Node
from tvm_ext.ops.tensors import const, dims, dtype_of, pad_or_crop, static


def shape(node: Node) -> relax.Expr:
    return const(static(dims(node.data)[node.attr("start", 0) : node.attr("end")]), "int64")


def size(node: Node) -> relax.Expr:
    return const(math.prod(static(dims(node.data))), "int64")


def reshape(node: Node) -> relax.Expr:
    old, wanted = static(dims(node.data)), node.integers("shape", 1) or []
    keep_zero = node.attr("allowzero")
    new = [old[axis] if n == 0 and not keep_zero else n for axis, n in enumerate(wanted)]
    rest = math.prod(n for n in new if n != -1)
    if new.count(-1) == 1 and rest:
        new[new.index(-1)] = math.prod(old) // rest
    if math.prod(new) != math.prod(old) or min(new, default=0) < 0:
        raise Error(
            f"it cannot reshape {list(old)} to {wanted}.",
            "If you changed the input shapes, export the model again with the new ones.",
        )
    return relax.op.reshape(node.data, relax.ShapeExpr(new))


def slice_(node: Node) -> relax.Expr:
    starts, ends = node.integers("starts", 1) or [], node.integers("ends", 2) or []
    sizes = dims(node.data)
    axes = [range(len(sizes))[axis] for axis in node.integers("axes", 3) or range(len(starts))]
    steps = node.integers("steps", 4) or [1] * len(starts)
    if node.opset < 10 and not all(isinstance(sizes[axis], int) for axis in axes):
        return relax.op.strided_slice(node.data, axes, starts, ends)
    begin, end = [], []
    for axis, start, stop, step in zip(axes, starts, ends, steps, strict=True):
        (extent,) = static([sizes[axis]])
        # Going backwards ONNX clamps a start to the first element, where Python gives nothing.
        first, last, _ = slice(max(start, -extent), stop, step).indices(extent)
        if not range(first, last, step):
            last = first
        begin.append(first)
        end.append(last if last >= 0 else -extent - 1)
    return relax.op.strided_slice(node.data, axes, begin, end, steps)


def pad(node: Node) -> relax.Expr | None:
    sizes = dims(node.data)
    pads = node.attr("paddings") or node.integers("pads", 1) or []
    axes = node.integers("axes", 3) or list(range(len(sizes)))
    margins = [(0, 0)] * len(sizes)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        margins[axis] = (before, after)
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    if mode == "constant":
        value = np.asarray(node.attr("value", node.constant(2, 0))).item()
        if "float" not in dtype_of(node.data) and abs(value) > 2**24:
            return None  # Relax holds the value as a float.
        return pad_or_crop(node.builder, node.data, margins, float(value))
    data = node.data
    for axis, (before, after) in enumerate(margins):
        if before or after:
            (extent,) = static([sizes[axis]])
            kept = np.arange(max(-before, 0), extent + min(after, 0))
            source = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            data = relax.op.take(data, const(source, "int64"), axis)
    return data


def concat(node: Node) -> relax.Expr | None:
    if node.opset >= 4:
        return None
    return relax.op.concat(list(node.inputs), node.attr("axis", 1))


CONVERTERS: dict[str, Converter] = {
    "Concat": concat,
    "Pad": pad,
    "Reshape": reshape,
    "Shape": shape,
    "Size": size,
    "Slice": slice_,
}
