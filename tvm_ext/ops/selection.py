"""Results whose length depends on the data: the true elements of a mask, and the boxes to keep."""

import functools

import numpy as np
from tvm import relax, tirx

from tvm_ext.ops import arithmetic, indexing, reductions, serial
from tvm_ext.ops.array import Array, compute, concat, constant, full, iota, site, stack
from tvm_ext.ops.tensors import static
from tvm_ext.support.code import Code, Ref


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


def suppress(
    corners: Array,
    scores: Array,
    limit: Array,
    overlap: Array,
    floor: Array,
    *,
    at_overlap: bool = False,
) -> list[Array]:
    """Non-maximum suppression of boxes [batch, box, 4] by scores [batch, class, box].

    A box is kept if its score is over `floor`, and if its intersection over union with no kept
    box is over `overlap`, or `at_overlap`, up to `limit` for each class. Returns rows of (batch,
    class, box), padded with zeros, and how many there are.
    """
    batches, classes, boxes = scores.shape
    most = boxes
    if limit.is_constant and isinstance(boxes, int):
        most = min(max(int(limit.known().item()), 1), boxes)
    one, other = corners.split(2, [2, 2])
    inputs = [one.minimum(other), one.maximum(other), scores, reductions.order(scores, 2, True)]
    inputs += [each.reshape(1) for each in (limit.astype("int64"), overlap, floor)]
    outputs = [((batches * classes * most, 3), "int64"), ((1,), "int64")]
    return serial.kernel("suppress", functools.partial(_suppress, at_overlap), inputs, outputs)


def _suppress(at_overlap: bool, code: Code, *refs: Ref) -> None:
    low, high, scores, ranking, limit, overlap, floor, rows, count = refs
    first, clear = code.scratch([1], "int64"), code.scratch([1], "int32")
    zero = tirx.const(0, low.dtype)
    with code.loop(rows.shape[0]) as row, code.loop(3) as column:
        rows[row, column] = 0
    count[0] = 0

    def shared(batch: tirx.Expr, a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
        height, width = (
            tirx.min(high[batch, a, side], high[batch, b, side])
            - tirx.max(low[batch, a, side], low[batch, b, side])
            for side in (0, 1)
        )
        return tirx.max(height, zero) * tirx.max(width, zero)

    with code.loop(scores.shape[0]) as batch, code.loop(scores.shape[1]) as kind:
        first[0] = count[0]
        with code.loop(scores.shape[2]) as rank:
            box, kept = ranking[batch, kind, rank], count[0] - first[0]
            with code.when(tirx.all(kept < limit[0], scores[batch, kind, box] > floor[0])):
                clear[0] = 1
                with code.loop(kept) as earlier:
                    rival = rows[first[0] + earlier, 2]
                    both = shared(batch, box, rival)
                    either = shared(batch, box, box) + shared(batch, rival, rival) - both
                    share = tirx.Select(both > zero, both / either, zero)
                    with code.when(share >= overlap[0] if at_overlap else share > overlap[0]):
                        clear[0] = 0
                with code.when(clear[0] != 0):
                    for column, value in enumerate((batch, kind, box)):
                        rows[count[0], column] = value
                    count[0] = count[0] + 1
