"""Sums, extremes, running totals, orderings and norms along axes."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.ops import arithmetic, indexing
from tvm_ext.ops.array import Array, Size, call, compute, full, pointwise, where
from tvm_ext.support import scalar

Axes = Sequence[int]


def _reduce(name: str, empty: float, x: Array, axes: Axes, keep: bool) -> Array:
    axes = sorted(set(map(x.axis, axes)))
    if not axes:
        return x
    if x.is_empty:
        shape = [
            1 if at in axes else size for at, size in enumerate(x.shape) if keep or at not in axes
        ]
        return full(shape, empty, x.dtype)
    return call(getattr(relax.op, name), x, axes, keep)


def count(x: Array, axes: Axes) -> Size:
    """How many elements each result takes in."""
    return math.prod(x.shape[axis] for axis in set(map(x.axis, axes)))


def total(x: Array, axes: Axes, keep: bool = False) -> Array:
    return _reduce("sum", 0, x, axes, keep)


def product(x: Array, axes: Axes, keep: bool = False) -> Array:
    return _reduce("prod", 1, x, axes, keep)


def mean(x: Array, axes: Axes, keep: bool = False) -> Array:
    """That of integers rounds towards zero."""
    if x.is_float:
        return _reduce("mean", math.nan, x, axes, keep)
    sums = total(x.astype("int64"), axes, keep)
    terms = total(full(x.shape, 1, "int64"), axes, keep).maximum(1)
    return arithmetic.divide(sums, terms).astype(x.dtype)


def _extreme(name: str, x: Array, axes: Axes, keep: bool = False) -> Array:
    if x.dtype == "bool":
        return _extreme(name, x.astype("uint8"), axes, keep).differs(0)
    low, high = (
        (-math.inf, math.inf) if x.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    return _reduce(name, low if name == "max" else high, x, axes, keep)


largest, smallest = functools.partial(_extreme, "max"), functools.partial(_extreme, "min")


def log_sum_exp(x: Array, axes: Axes, keep: bool = False) -> Array:
    top = largest(x, axes, True)
    top = where(arithmetic.isinf(top), 0, top)
    sums = total(arithmetic.exp(x - top), axes, keep)
    return arithmetic.log(sums) + top.reshape(*sums.shape)


def centred(x: Array, axes: Axes) -> Array:
    """`x` less its mean. The second pass takes away the rounding error of a large mean."""
    rough = x - mean(x, axes, True)
    return rough - mean(rough, axes, True)


def variance(x: Array, axes: Axes, keep: bool = False) -> Array:
    deviations = centred(x, axes)
    return mean(deviations * deviations, axes, keep)


def layer_norm(
    x: Array, first_axis: int, epsilon: float, scale: Array | None, shift: Array | None
) -> Array:
    """Normalises the axes from `first_axis` on. `scale` and `shift` broadcast against `x`."""
    inner = x.shape[first_axis:]
    fused = all(each is None or each.shape == inner for each in (scale, shift))
    gamma, beta = (
        given if fused and given is not None else full(inner, neutral, x.dtype)
        for given, neutral in ((scale, 1), (shift, 0))
    )
    axes = list(range(x.axis(first_axis), x.rank))
    result = call(relax.op.nn.layer_norm, x, gamma, beta, axes, float(epsilon))
    return result if fused else affine(result, scale, shift)


def group_norm(
    x: Array, groups: int, epsilon: float, scale: Array | None, shift: Array | None
) -> Array:
    """Of a channel-first tensor, with a `scale` and `shift` for each channel."""
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    normal = layer_norm(rows, 2, epsilon, None, None).reshape(*x.shape)
    return affine(normal, *(each and each.along(1, x.rank) for each in (scale, shift)))


def affine(x: Array, scale: Array | None, shift: Array | None) -> Array:
    """x * scale + shift, less what is None."""
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def window_sums(x: Array, axis: int, before: int, after: int) -> Array:
    """Each element plus its neighbours along `axis`, as far as they exist."""
    axis = x.axis(axis)

    def value(at: Sequence[tirx.Expr], source: te.Tensor) -> tirx.Expr:
        tap = te.reduce_axis((0, before + after + 1), "tap")
        place, last = at[axis] + tap - before, source.shape[axis] - 1
        term = source(*at[:axis], te.max(te.min(place, last), 0), *at[axis + 1 :])
        inside = tirx.all(place >= 0, place <= last)
        return te.sum(scalar.or_zero(inside, term), tap)

    return compute("window_sums", x.shape, value, x)


def running(
    name: str, x: Array, axis: int, *, exclusive: bool = False, backwards: bool = False
) -> Array:
    """The "cumsum" or "cumprod" along `axis`."""
    if backwards:
        return running(name, x.flip(axis), axis, exclusive=exclusive).flip(axis)
    return call(getattr(relax.op, name), x, x.axis(axis), x.dtype, exclusive)


def _keys(x: Array, nan_first: bool = False) -> Array:
    """int32 or int64 in the same order: TVM sorts few types, and a NaN would derail it."""
    if x.is_float:
        return pointwise("keys", lambda value: scalar.sort_key(value, nan_first), x.widened())
    if x.dtype == "uint64":
        return pointwise("keys", lambda value: value.astype("int64") ^ tirx.min_value("int64"), x)
    return x.astype("int64" if x.dtype in ("int64", "uint32") else "int32")


def place_of(name: str, x: Array, axis: int, keep: bool = False) -> Array:
    """Where the first "max" or "min" is, or the first NaN."""
    places = call(getattr(relax.op, f"arg{name}"), _keys(x, name == "min"), x.axis(axis), keep)
    # TVM answers -1 if all are the type's own extreme.
    return places.maximum(0)


def order(x: Array, axis: int, descending: bool) -> Array:
    """The int64 indices that sort `x`. Equal values keep their order; a NaN is the largest."""
    return call(relax.op.argsort, _keys(x), x.axis(axis), descending, "int64")


def top(x: Array, count: int, axis: int, descending: bool = True) -> list[Array]:
    """The first `count` values in sorted order, and their indices."""
    places = order(x, axis, descending).slice(axis, 0, count)
    return [indexing.pick(x, places, axis), places]
