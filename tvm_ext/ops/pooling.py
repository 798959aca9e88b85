"""Pooling of any rank, the indices of the maxima, and unpooling."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.ops.tensors import const, dims, dtype_of, named, pad_or_crop, static
from tvm_ext.ops.window import Window
from tvm_ext.support import scalar
from tvm_ext.support.errors import Error


def max_pool(data: relax.Expr, window: Window) -> relax.Expr:
    """Max pooling of a channel-first tensor."""
    return _operator("max", window)(data, window.kernel, window.strides, **_geometry(window))


def average_pool(
    data: relax.Expr, window: Window, *, ceil: bool, count_padding: bool
) -> relax.Expr:
    """Average pooling of a channel-first tensor. What `ceil` adds never counts as padding."""
    sizes = named(dims(data)[2:])
    full = window.rounded_up(sizes) if ceil else window
    pool = functools.partial(
        _operator("avg", window), data, window.kernel, window.strides, **_geometry(full)
    )
    overhangs = any(a > b for a, b in zip(full.after, window.after, strict=True))
    if max(window.dilation) == 1 and not (count_padding and overhangs):
        return pool(count_include_pad=count_padding)
    # Relax cannot count these windows' taps, so divide by the whole kernel and then correct it.
    correction = np.ones(())
    for axis, count in enumerate(full.positions(static(sizes))):
        starts = np.arange(count) * window.strides[axis] - window.before[axis]
        taps = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
        if count_padding:
            counted = taps < sizes[axis] + window.after[axis]
        else:
            counted = (taps >= 0) & (taps < sizes[axis])
        share = window.kernel[axis] / np.maximum(counted.sum(axis=1), 1)
        correction = np.multiply.outer(correction, share)
    return relax.op.multiply(pool(count_include_pad=True), const(correction, dtype_of(data)))


def max_indices(
    builder: relax.BlockBuilder,
    data: relax.Expr,
    pooled: relax.Expr,
    window: Window,
    *,
    first_axis: int = 2,
    within_window: bool = False,
) -> relax.Expr:
    """Where the first maximum of each window lies, as a row-major int64 index.

    It counts within the spatial axes, which start at `first_axis`, or else within the window.
    """
    spatial = slice(first_axis, first_axis + len(window.kernel))
    sizes = static(dims(data)[spatial])

    def compute(source: te.Tensor, maxima: te.Tensor) -> te.Tensor:
        taps = [te.reduce_axis((0, size), f"tap{axis}") for axis, size in enumerate(window.kernel)]

        def element(*at: tirx.Expr) -> tirx.Expr:
            offsets = [tap.var.astype("int64") for tap in taps]
            place = [
                out * window.strides[axis] + offsets[axis] * window.dilation[axis] - pad
                for axis, (out, pad) in enumerate(zip(at[spatial], window.before, strict=True))
            ]
            bounds = list(zip(place, sizes, strict=True))
            inside = tirx.all(*(tirx.all(p >= 0, p < size) for p, size in bounds))
            clamped = [te.max(te.min(p, size - 1), 0) for p, size in bounds]
            value = source(*at[: spatial.start], *clamped, *at[spatial.stop :])
            # A window of -inf pools to the lowest finite value.
            wins = tirx.any(value >= maxima(*at), maxima(*at) <= tirx.min_value(str(source.dtype)))
            if "float" in str(source.dtype):
                wins = tirx.any(wins, scalar.isnan(value))
            index = _flat(offsets, window.kernel) if within_window else _flat(place, sizes)
            never = tirx.max_value("int64")
            return te.min(tirx.Select(tirx.all(inside, wins), index, never), axis=taps)

        return te.compute(maxima.shape, element, name="max_indices")

    return builder.emit_te(compute, data, pooled, primfunc_name_hint="max_indices")


def unpool(
    builder: relax.BlockBuilder,
    data: relax.Expr,
    indices: relax.Expr,
    shape: Sequence[int],
    first_axis: int,
) -> relax.Expr:
    """Zeros of `shape`, with `data` at `indices`, which count within the axes from `first_axis`.

    Of equal indices the last wins. One that is out of range is dropped.
    """
    rows, length = math.prod(shape[:first_axis]), math.prod(shape[first_axis:])
    indices = relax.op.astype(relax.op.reshape(indices, [rows, -1]), "int64")
    # A scatter does not check its indices, so each row gets a spare slot for the bad ones.
    spare = const(length, "int64")
    negative = relax.op.less(indices, const(0, "int64"))
    indices = relax.op.where(negative, spare, relax.op.minimum(indices, spare))
    zeros = relax.op.zeros([rows, length + 1], dtype_of(data))
    filled = relax.op.scatter_elements(zeros, indices, relax.op.reshape(data, [rows, -1]), axis=1)
    return relax.op.reshape(pad_or_crop(builder, filled, [(0, 0), (0, -1)]), list(shape))


def _flat(place: Sequence[tirx.Expr], sizes: Sequence[int]) -> tirx.Expr:
    index = place[0]
    for coordinate, size in zip(place[1:], sizes[1:], strict=True):
        index = index * size + coordinate
    return index


def _operator(kind: str, window: Window) -> Callable[..., relax.Expr]:
    if len(window.kernel) > 3:
        raise Error("a pool may have at most three spatial axes.")
    return getattr(relax.op.nn, f"{kind}_pool{len(window.kernel)}d")


def _geometry(window: Window) -> dict[str, Sequence[int]]:
    return {"padding": window.padding, "dilation": window.dilation}
