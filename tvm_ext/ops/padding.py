"""Growing a tensor's axes. A negative margin cuts instead."""

from collections.abc import Sequence

import numpy as np

from tvm_ext.ops import indexing
from tvm_ext.ops.array import Array, concat, constant, site
from tvm_ext.ops.tensors import pad_or_crop, static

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


def repeating(x: Array, margins: Margins, mode: str) -> Array:
    """With its own elements, in one of NumPy's modes: "edge", "reflect", "symmetric" or "wrap"."""
    for axis, (before, after) in enumerate(margins):
        if before or after:
            (extent,) = static([x.shape[axis]])
            kept = np.arange(max(-before, 0), extent + min(after, 0))
            source = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = indexing.index(x, [constant(source)], axis)
    return x
