"""Growing a tensor's axes. A negative margin cuts instead."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.ops import indexing, origin
from tvm_ext.ops.array import Array, Size, compute, concat, constant, site
from tvm_ext.ops.tensors import NotStatic, dims, pad_or_crop, static
from tvm_ext.ops.window import Window
from tvm_ext.support.size_rules import require_at_least
from tvm_ext.support.sizes import expressions, is_open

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


def fixed(
    data: relax.Expr, window: Window, value: float, first_axis: int = 2
) -> tuple[relax.Expr, Window]:
    """SAME padding with a stride depends on the size. If that is open, the data is padded first."""
    if not is_open(window):
        return data, window
    x, none = Array(data), (0,) * len(window.kernel)
    if not x.is_float:
        raise NotStatic
    margins = [(0, 0)] * x.rank
    margins[first_axis : first_axis + len(none)] = zip(window.before, window.after, strict=True)
    builder = site.get().builder
    call = bordered(builder, x.expr, margins, value)
    if value == 0:
        texts = [list(map(str, each)) for each in margins]
        builder.update_func(call.args[0], origin.noted(builder.get()[call.args[0]], margins=texts))
    return builder.emit(call), replace(window, before=none, after=none)


def bordered(
    builder: relax.BlockBuilder, data: relax.Expr, margins: Margins, value: float = 0
) -> relax.Call:
    """`data` within margins that may be open, which Relax's own pad cannot take."""

    def define(source: te.Tensor, shape: Sequence[Size], starts: Sequence[Size]) -> te.Tensor:
        def element(*at: tirx.Expr) -> tirx.Expr:
            own = [index - start for index, start in zip(at, starts, strict=True)]
            sides = zip(own, source.shape, margins, strict=True)
            tests = (tirx.all(i >= 0, i < size) for i, size, it in sides if tuple(it) != (0, 0))
            return tirx.if_then_else(
                tirx.all(*tests), source(*own), tirx.const(value, source.dtype)
            )

        return te.compute(list(shape), element, "pad")

    shape = [size + sum(margin) for size, margin in zip(dims(data), margins, strict=True)]
    given = map(expressions, (shape, [before for before, _ in margins]))
    return builder.call_te(define, data, *given, primfunc_name_hint="pad")


def repeating(x: Array, margins: Margins, mode: str) -> Array:
    """With its own elements, in one of NumPy's modes: "edge", "reflect", "symmetric" or "wrap"."""
    for axis, (before, after) in enumerate(margins):
        if (before or after) and is_open(x.shape[axis]):
            x = _repeating_open(
                x.slice(axis, max(-before, 0), min(after, 0) or None),
                axis,
                max(before, 0),
                max(after, 0),
                mode,
            )
        elif before or after:
            (extent,) = static([x.shape[axis]])
            kept = np.arange(max(-before, 0), extent + min(after, 0))
            source = np.pad(kept, (max(before, 0), max(after, 0)), mode)  # type: ignore[call-overload]
            x = indexing.index(x, [constant(source)], axis)
    return x


def _repeating_open(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    skipped = int(mode == "reflect")
    if mode in ("reflect", "symmetric"):
        require_at_least(site.get().node, x.shape[axis], max(before, after) + skipped)

    def element(at: Sequence[tirx.Expr], source: te.Tensor) -> tirx.Expr:
        index, size = at[axis] - before, source.shape[axis]
        mirrored = te.min(te.max(index, skipped - 1 - index), 2 * size - 1 - skipped - index)
        own = {"edge": te.max(te.min(index, size - 1), 0), "wrap": index % size}.get(mode, mirrored)
        return source(*at[:axis], own, *at[axis + 1 :])

    shape = [*x.shape[:axis], x.shape[axis] + before + after, *x.shape[axis + 1 :]]
    return compute("pad", shape, element, x)
