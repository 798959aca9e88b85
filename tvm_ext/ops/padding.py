"""Growing a tensor's axes. A negative margin cuts instead."""

from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from tvm_ext.ops import indexing
from tvm_ext.ops.array import Array, Size, compute, concat, constant, site
from tvm_ext.ops.tensors import NotStatic, pad_or_crop, static

#: (before, after) for each axis.
Margins = Sequence[tuple[int, int]]


def filled(x: Array, margins: Margins, filler: Array) -> Array:
    """With one value all round."""
    value = filler.known().item() if filler.is_constant else None
    # Relax holds the value as a float, and has no pad for a scalar or an empty tensor.
    if value is not None and (x.is_float or abs(value) <= 2**24) and x.rank and not x.is_empty:
        return Array(pad_or_crop(site.get().builder, x.expr, margins, float(value)))
    for axis, (before, after) in enumerate(margins):
        first, last = (
            filler.reshape().broadcast_to([*x.shape[:axis], max(size, 0), *x.shape[axis + 1 :]])
            for size in (before, after)
        )
        x = concat([first, x, last], axis).slice(axis, max(-before, 0), min(after, 0) or None)
    return x


def by_open_margins(x: Array, margins: Margins, value: float) -> Array:
    """`filled`, for margins that follow from named sizes."""
    if not x.is_float:
        raise NotStatic
    shape = [size + before + after for size, (before, after) in zip(x.shape, margins, strict=True)]

    def element(at: Sequence[tirx.Expr], source: te.Tensor, starts: Sequence[Size]) -> tirx.Expr:
        own = [index - start for index, start in zip(at, starts, strict=True)]
        pairs = zip(own, source.shape, strict=True)
        inside = tirx.all(*(tirx.all(index >= 0, index < size) for index, size in pairs))
        return tirx.if_then_else(inside, source(*own), tirx.const(value, x.dtype))

    return compute("pad", shape, element, x, [before for before, _ in margins])


def repeating(x: Array, margins: Margins, mode: str) -> Array:
    """With its own elements, in one of NumPy's modes: "edge", "reflect", "symmetric" or "wrap"."""
    for axis, (before, after) in enumerate(margins):
        if before or after:
            (extent,) = static([x.shape[axis]])
            kept = np.arange(max(-before, 0), extent + min(after, 0))
            source = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = indexing.index(x, [constant(source)], axis)
    return x
