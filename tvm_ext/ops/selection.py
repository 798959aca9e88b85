"""Results whose length depends on the data: the true elements of a mask, and distinct ones."""

import numpy as np
from tvm import relax, tirx

from tvm_ext.ops import arithmetic, indexing, reductions
from tvm_ext.ops.array import Array, compute, concat, constant, full, iota, site, stack
from tvm_ext.ops.tensors import static


def sizes_of(values: Array) -> list[tirx.Var]:
    """A symbolic size for each element of a vector."""
    builder, sizes = site.get().builder, [tirx.Var("size", "int64") for _ in range(*values.shape)]
    # Whatever refuses a size that depends on the data tells this name.
    shape = builder.emit(relax.op.tensor_to_shape(values.astype("int64").expr), site.get().node)
    builder.match_cast(shape, relax.ShapeType(sizes))
    return sizes


def first_rows(rows: Array, count: Array) -> Array:
    """The first `count` rows, where that is known only at run time."""
    (length,) = sizes_of(count.reshape(1))
    return compute("first_rows", (length, *rows.shape[1:]), lambda at, source: source(*at), rows)


def true_places(mask: Array) -> Array:
    """The flat indices of the elements that are not zero."""
    if mask.is_constant:
        return constant(np.flatnonzero(mask.known()))
    flags = arithmetic.cast(mask, "bool").astype("int32").reshape(mask.size)
    return first_rows(reductions.order(flags, 0, True), reductions.total(flags, [0]))


def coordinates(mask: Array, axis: int) -> Array:
    """The indices of the elements that are not zero, with the tensor's axes along `axis`."""
    flat, parts = true_places(mask), []
    for size in reversed(static(mask.shape) or (1,)):
        extent = flat.like(max(size, 1))
        parts.append(arithmetic.fmod(flat, extent))
        flat = arithmetic.divide(flat, extent)
    return stack(parts[::-1], axis)


def compress(data: Array, mask: Array, axis: int) -> Array:
    """The entries along `axis` at which `mask`, which may be shorter, is true."""
    (extent,) = static([data.shape[axis]])
    return indexing.index(data, [true_places(mask.slice(0, 0, extent))], data.axis(axis))


def distinct(data: Array, axis: int, *, in_order: bool) -> list[Array]:
    """The distinct entries along `axis`, sorted or as they first come; where each first comes;
    which of them each entry is; and how often each comes.
    """
    (count,) = static([data.shape[axis]])
    rows, ranking = data.moveaxis(axis, 0).reshape(count, -1), iota(count)
    for column in reversed(range(static(rows.shape)[1])):
        keys = indexing.index(rows.select(1, column), [ranking])
        ranking = indexing.index(ranking, [reductions.order(keys, 0, False)])
    ranked = indexing.index(rows, [ranking])
    changes = reductions.largest(ranked.slice(0, 1, None).differs(ranked.slice(0, 0, -1)), [1])
    starts = concat([constant([True]), changes], 0)
    blank = full([count], 0, "int64")
    groups = reductions.running("cumsum", starts.astype("int64"), 0) - 1
    inverse = indexing.scatter(blank, [ranking], groups)
    firsts = indexing.scatter(blank + count, [inverse], iota(count), "min")
    if not in_order:
        arrival = reductions.order(firsts, 0, False)
        firsts = indexing.index(firsts, [arrival])
        inverse = indexing.index(indexing.scatter(blank, [arrival], iota(count)), [inverse])
    counts = indexing.scatter(blank, [inverse], blank.like(1), "add")
    table = first_rows(stack([firsts, counts], 1), groups.select(0, -1) + 1)
    firsts = table.select(1, 0)
    return [indexing.index(data, [firsts], data.axis(axis)), firsts, inverse, table.select(1, 1)]
