"""Gathers and scatters. Indices given here have been through `guards.positions`."""

import math
from collections.abc import Sequence

from tvm import relax, te, tirx

from tvm_ext.ops import arithmetic
from tvm_ext.ops.array import (
    Array,
    Size,
    broadcast_shape,
    call,
    compute,
    constant,
    element,
    full,
    iota,
    site,
)
from tvm_ext.ops.guards import positions
from tvm_ext.ops.tensors import static
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.errors import Error
from tvm_ext.support.relax_utils import op_name


def index(data: Array, places: Sequence[Array], first_axis: int = 0) -> Array:
    """NumPy's `data[..., a, b]`, where `places` index the axes from `first_axis` on."""
    picked = broadcast_shape(*(each.shape for each in places))
    shape = (*data.shape[:first_axis], *picked, *data.shape[first_axis + len(places) :])
    if data.is_constant and all(each.is_constant for each in places):
        return constant(
            data.known()[(slice(None),) * first_axis + tuple(p.known() for p in places)]
        )
    if len(places) == 1 and (rows := _of_quantized_table(data, places[0], first_axis)):
        return rows
    end = first_axis + len(picked)

    def value(at: Sequence[tirx.Expr], source: te.Tensor, *tables: te.Tensor) -> tirx.Expr:
        found = (element(table, at[first_axis:end]) for table in tables)
        return source(*at[:first_axis], *found, *at[end:])

    return compute("gather", shape, value, data, *places)


def _of_quantized_table(data: Array, places: Array, axis: int) -> Array | None:
    """Rows of quantized weights are dequantized once they are picked, so the table stays bytes."""
    made = (
        site.get().builder.lookup_binding(data.expr) if isinstance(data.expr, relax.Var) else None
    )
    if made is None or op_name(made) != "relax.dequantize":
        return None
    table, scale, zero = map(Array, made.args)
    if not table.is_constant or (scale.rank and made.attrs.axis % data.rank != axis):
        return None
    rows = index(table, [places], axis)
    if not scale.rank:
        return call(relax.op.dequantize, rows, scale, zero)
    after = [1] * (data.rank - axis - 1)
    scale, zero = (index(each, [places]).reshape(*places.shape, *after) for each in (scale, zero))
    return (rows.astype("float32") - zero.astype("float32")) * scale


def take(data: Array, indices: Array, axis: int, *, from_end: bool = True) -> Array:
    """NumPy's `take`, of indices that are not yet checked."""
    axis = data.axis(axis)
    if indices.is_constant and not indices.shape and from_end and sizes.is_open(data.shape[axis]):
        return data.select(axis, int(indices.known()))
    places = positions(indices, data.shape[axis], from_end=from_end)
    if places.is_constant and not places.shape and isinstance(data.shape[axis], int):
        return data.select(axis, int(places.known()))
    return index(data, [places], axis)


def pick(data: Array, places: Array, axis: int) -> Array:
    """For each element of `places`, the one of `data` that it names along `axis`."""
    return index(data, along_axis(data, places, axis))


def along_axis(data: Array, places: Array, axis: int) -> list[Array]:
    """An index for every axis: `places` for `axis`, and its own position for the others."""
    axis = data.axis(axis)
    pairs = [
        pair for at, pair in enumerate(zip(places.shape, data.shape, strict=True)) if at != axis
    ]
    for own, room in filter(sizes.is_open, pairs):
        size_rules.require_at_least(site.get().node, room, own)
    if any(isinstance(a, int) and isinstance(b, int) and a > b for a, b in pairs):
        raise Error(f"indices of shape {list(places.shape)} do not fit {list(data.shape)}.")
    return [
        places if at == axis else iota(size).along(at, data.rank)
        for at, size in enumerate(places.shape)
    ]


def columns(
    data: Array, indices: Array, batch_axes: int = 0, *, from_end: bool = True
) -> list[Array]:
    """The places that the last axis of unchecked `indices` spells out, after the batch's own."""
    (depth,) = static(indices.shape[-1:])
    batch = [
        iota(size).along(at, indices.rank - 1) for at, size in enumerate(indices.shape[:batch_axes])
    ]
    return batch + [
        positions(indices.select(-1, at), data.shape[batch_axes + at], from_end=from_end)
        for at in range(depth)
    ]


def scatter(data: Array, places: Sequence[Array], updates: Array, combine: str = "update") -> Array:
    """`data` after `data[places] = updates`, or after an "add", "mul", "max", "min" or "mean".

    Updates of one place apply in order. A mean counts the old value in, and rounds down.
    """
    if data.dtype == "bool":
        combine = {"add": "max", "mul": "min"}.get(combine, combine)
        return scatter(data.astype("uint8"), places, updates.astype("uint8"), combine).differs(0)
    if combine == "mean":
        terms = scatter(full(data.shape, 1, data.dtype), places, data.like(1), "add")
        sums = scatter(data, places, updates, "add")
        return sums / terms if data.is_float else arithmetic.floor_divide(sums, terms)
    picked, inner = broadcast_shape(*(each.shape for each in places)), data.shape[len(places) :]
    offsets = places[0]
    for size, place in zip(static(data.shape[1 : len(places)]), places[1:], strict=True):
        offsets = offsets * size + place
    if offsets.is_empty or data.is_empty:
        return data
    count, rows = math.prod(picked), math.prod(data.shape[: len(places)])
    updates = updates.broadcast_to((*picked, *inner))
    if combine == "update" and not inner:  # GPUs have a kernel for this form.
        flat = data.reshape(1, rows), offsets.reshape(1, count), updates.reshape(1, count)
        return call(relax.op.scatter_elements, *flat, 1).reshape(*data.shape)
    width = math.prod(inner)
    table = data.reshape(rows, width), offsets.reshape(count, 1), updates.reshape(count, width)
    return call(relax.op.scatter_nd, *table, combine).reshape(*data.shape)


def one_hot(indices: Array, depth: int, axis: int) -> Array:
    """True where the new `axis` equals the index. One that is out of range matches nothing."""
    spread = indices.astype("int64").unsqueeze(axis)
    return spread.equal(iota(depth).along(axis, spread.rank))


def tile(data: Array, repeats: Sequence[int]) -> Array:
    """`data` repeated along each axis."""
    if len(repeats) != data.rank:
        raise Error(f"it has {len(repeats)} repeats for {data.rank} axes.")
    shape: list[Size] = [size * times for size, times in zip(data.shape, repeats, strict=True)]
    if data.is_empty or 0 in repeats:
        return full(shape, 0, data.dtype)

    def value(at: Sequence[tirx.Expr], source: te.Tensor) -> tirx.Expr:
        return source(*(index % size for index, size in zip(at, source.shape, strict=True)))

    return compute("tile", shape, value, data)


def reverse_prefixes(data: Array, lengths: Array, batch_axis: int, time_axis: int) -> Array:
    """Each sequence with its first `lengths` steps reversed."""
    ends = positions(lengths, data.shape[time_axis] + 1, from_end=False)

    def value(at: Sequence[tirx.Expr], source: te.Tensor, counts: te.Tensor) -> tirx.Expr:
        step, end, place = at[time_axis], counts[at[batch_axis]], list(at)
        place[time_axis] = tirx.Select(step < end, end - 1 - step, step.astype("int64"))
        return source(*place)

    return compute("reverse_sequence", data.shape, value, data, ends)
