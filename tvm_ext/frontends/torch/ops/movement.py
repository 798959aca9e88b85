"""Views, copies, padding and indexing."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from tvm_ext.frontends.torch.ops.call import Converter, Result, Rule, as_array, rules
from tvm_ext.ops import arithmetic, guards, indexing, selection
from tvm_ext.ops import padding as _padding
from tvm_ext.ops.array import Array, Size, broadcast_shape, concat, constant, same, where
from tvm_ext.ops.tensors import NotStatic, named, static
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import Open

Indices = Sequence[Array | None]


def _itself(x: Array) -> Array:
    return x


def expand(x: Array, size: Sequence[Size]) -> Array:
    own = (1,) * (len(size) - x.rank) + x.shape
    return x.broadcast_to(
        [old if same([new], [-1]) else new for old, new in zip(own, size, strict=True)]
    )


def squeeze(x: Array, dim: int | Sequence[int] | None = None) -> Array:
    axes = range(x.rank) if dim is None or not x.rank else [dim] if isinstance(dim, int) else dim
    return x.squeeze(*(axis for axis in axes if same([x.shape[axis]], [1])))


def slice_(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    if not all(each is None or isinstance(each, int | Open) for each in (start, end, step)):
        raise NotStatic
    return x.slice(dim, start, end, step)


def select(x: Array, dim: int, index: Size) -> Array:
    return indexing.take(x, as_array(index, "int64"), dim)


def cat(tensors: Sequence[Array], dim: int, result: Result) -> Array:
    parts = [arithmetic.cast(each, result.dtype) for each in tensors if not each.is_empty]
    return concat(parts, dim)


def flip(x: Array, dims: Sequence[int]) -> Array:
    return functools.reduce(Array.flip, dims if x.rank else (), x)


def repeat(x: Array, repeats: Sequence[int]) -> Array:
    return indexing.tile(x.reshape(*[1] * (len(repeats) - x.rank), *x.shape), named(repeats))


def _margins(x: Array, widths: Sequence[int]) -> _padding.Margins:
    pairs = list(zip(static(widths[::2]), static(widths[1::2]), strict=True))
    return [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]


def _repeating(mode: str) -> Converter:
    def convert(x: Array, padding: Sequence[int]) -> Array:
        # Unlike ONNX, PyTorch pads before it cuts.
        margins = _margins(x, padding)
        grown = _padding.repeating(x, [(max(a, 0), max(b, 0)) for a, b in margins], mode)
        return _padding.filled(grown, [(min(a, 0), min(b, 0)) for a, b in margins], x.like(0))

    return convert


def _rearranged(x: Array, sources: np.ndarray) -> Array:
    """The elements of `x` at these flat places."""
    if np.array_equal(sources.ravel(), np.arange(*static([x.size]))):
        return x.reshape(*sources.shape)
    return indexing.index(x.reshape(x.size), [constant(sources, "int64")])


def diagonal(x: Array, offset: int, dim1: int, dim2: int) -> Array:
    shape = static(x.shape)
    return _rearranged(x, np.arange(math.prod(shape)).reshape(shape).diagonal(offset, dim1, dim2))


def as_strided(
    x: Array, size: Sequence[int], stride: Sequence[int], storage_offset: int | None, result: Result
) -> Array:
    """It addresses the memory of `x`, whose layout PyTorch's trace knows."""

    def addresses(sizes: Sequence[int], steps: Sequence[int], start: int) -> np.ndarray:
        grids = zip(np.indices(static(sizes), sparse=True), static(steps), strict=True)
        return np.asarray(sum((grid * step for grid, step in grids), start))

    traced: torch.Tensor = result.traced(0)
    held = addresses(traced.shape, traced.stride(), traced.storage_offset()).ravel()
    wanted = addresses(
        size, stride, traced.storage_offset() if storage_offset is None else storage_offset
    )
    order = np.argsort(held)
    sources = order[np.searchsorted(held, wanted, sorter=order).clip(max=held.size - 1)]
    if not np.array_equal(held[sources], wanted):
        raise Error("it reads memory outside its input.")
    return _rearranged(x, np.asarray(sources))


def _advanced(x: Array, indices: Indices) -> tuple[list[int], list[Array]]:
    """The axes that are indexed, and the checked places along each. A mask covers several."""
    axes: list[int] = []
    places, axis = [], 0
    for given in indices:
        is_mask = given is not None and given.dtype in ("bool", "uint8")
        if given is not None and is_mask:
            if not given.rank or not same(given.shape, x.shape[axis : axis + given.rank]):
                raise Error(f"its mask {list(given.shape)} does not suit {list(x.shape)}.")
            found = selection.coordinates(given, 0)
            places += [found.select(0, at) for at in range(given.rank)]
        elif given is not None:
            places.append(guards.positions(given, x.shape[axis]))
        count = len(places) - len(axes)
        axes += range(axis, axis + count)
        axis += max(count, 1)
    return axes, places


def _are_adjacent(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1


def _to_front(x: Array, axes: Sequence[int]) -> list[int]:
    return [*axes, *(axis for axis in range(x.rank) if axis not in axes)]


def index(x: Array, indices: Indices) -> Array:
    axes, places = _advanced(x, indices)
    if _are_adjacent(axes):
        return indexing.index(x, places, axes[0])
    return indexing.index(x.transpose(*_to_front(x, axes)), places)


def index_put(x: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    values, mask = arithmetic.cast(values, x.dtype), indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == "bool" and values.size == 1 and not accumulate:
        return where(mask.reshape(*mask.shape, *[1] * (x.rank - mask.rank)), values.reshape(), x)
    axes, places = _advanced(x, indices)
    picked, order = broadcast_shape(*(each.shape for each in places)), _to_front(x, axes)
    rank = x.rank - len(axes) + len(picked)
    values = values.reshape(*((1,) * rank + values.shape)[values.rank :])
    if _are_adjacent(axes):
        values = values.transpose(*_to_front(values, range(axes[0], axes[0] + len(picked))))
    done = indexing.scatter(x.transpose(*order), places, values, "add" if accumulate else "update")
    return done.transpose(*np.argsort(order))


def index_select(x: Array, dim: int, index: Array) -> Array:
    taken = indexing.take(_with_axis(x), index.reshape(index.size), dim, from_end=False)
    return taken if x.rank else taken.reshape()


def _with_axis(x: Array) -> Array:
    return x if x.rank else x.reshape(1)


def _elements(x: Array, dim: int, index: Array) -> list[Array]:
    x = _with_axis(x)
    return indexing.along_axis(
        x, guards.positions(_with_axis(index), x.shape[dim], from_end=False), dim
    )


def gather(x: Array, dim: int, index: Array) -> Array:
    return indexing.index(_with_axis(x), _elements(x, dim, index)).reshape(*index.shape)


def scatter(
    x: Array,
    dim: int,
    index: Array,
    src: Array | None = None,
    value: float = 0,
    reduce: str = "update",
    include_self: bool = True,
) -> Array:
    if index.is_empty:
        return x
    combine = {"sum": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}.get(
        reduce, reduce
    )
    data, places = _with_axis(x), _elements(x, dim, index)
    updates = x.like(value) if src is None else _with_axis(src)
    for axis, size in enumerate(
        static(index.shape) if src is not None and not same(src.shape, index.shape) else ()
    ):
        updates = updates.slice(axis, 0, size)
    if not include_self:
        if combine == "mean":
            raise Error("a mean without include_self is not supported.")
        # Any one of its updates is a fair start for an extreme.
        start = {"add": x.like(0), "mul": x.like(1)}.get(combine, updates)
        data = indexing.scatter(data, places, start)
    return indexing.scatter(data, places, updates, combine).reshape(*x.shape)


def slice_scatter(
    x: Array, src: Array, dim: int, start: int | None, end: int | None, step: int
) -> Array:
    src, (extent,) = arithmetic.cast(src, x.dtype), static([x.shape[dim]])
    span = range(extent)[start:end:step]
    if step == 1:
        return concat(
            [x.slice(dim, 0, span.start), src, x.slice(dim, span.start + len(span), None)], dim
        )
    sources = np.arange(extent)
    sources[list(span)] = extent + np.arange(len(span))
    return indexing.index(concat([x, src], dim), [constant(sources)], x.axis(dim))


def select_scatter(x: Array, src: Array, dim: int, index: int) -> Array:
    start = range(*static([x.shape[dim]]))[index]
    return slice_scatter(x, src.unsqueeze(x.axis(dim)), dim, start, start + 1, 1)


def masked_select(x: Array, mask: Array) -> Array:
    shape = broadcast_shape(x.shape, mask.shape)
    x, mask = (each.broadcast_to(shape).reshape(math.prod(shape)) for each in (x, mask))
    return selection.compress(x, mask, 0)


def nonzero(x: Array) -> Array:
    return selection.coordinates(x, 1).slice(1, 0, x.rank)


def one_hot(x: Array, num_classes: int) -> Array:
    if num_classes < 0:
        raise Error("its number of classes depends on the data.", "Give num_classes.")
    return indexing.one_hot(guards.positions(x, num_classes, from_end=False), num_classes, -1)


def _filled(x: Array, result: Result, fill_value: float = 0) -> Array:
    return as_array(fill_value, result.dtype).broadcast_to(x.shape)


def fill(size: Sequence[Size], fill_value: float, result: Result) -> Array:
    return as_array(fill_value, result.dtype).broadcast_to(size)


_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(["_to_copy", "_to_sparse", "alias", "clone", "lift_fresh_copy"], _itself),
    **{f"reflection_pad{rank}d": _repeating("reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": _repeating("edge") for rank in (1, 2, 3)},
    "_local_scalar_dense": lambda x: x.reshape(),
    "as_strided": as_strided,
    "cat": cat,
    "constant_pad_nd": lambda x, pad, value: _padding.filled(x, _margins(x, pad), x.like(value)),
    "copy": lambda x, src: src.broadcast_to(x.shape),
    "diagonal": diagonal,
    "embedding": lambda weight, indices: indexing.take(weight, indices, 0, from_end=False),
    "empty_like": _filled,
    "expand": expand,
    "flip": flip,
    "full": fill,
    "full_like": _filled,
    "gather": gather,
    "index": index,
    "index_put": index_put,
    "index_select": index_select,
    "masked_select": masked_select,
    "nonzero": nonzero,
    "one_hot": one_hot,
    "permute": lambda x, dims: x.transpose(*dims),
    "repeat": repeat,
    "scalar_tensor": lambda value, result: as_array(value, result.dtype),
    "scatter": scatter,
    "scatter_add": lambda x, dim, index, src: scatter(x, dim, index, src, reduce="add"),
    "scatter_reduce": scatter,
    "select": select,
    "select_scatter": select_scatter,
    "slice": slice_,
    "slice_scatter": slice_scatter,
    "split_with_sizes": lambda x, split_sizes, dim: x.split(dim, named(split_sizes)),
    "squeeze": squeeze,
    "unsqueeze": lambda x, dim: x.unsqueeze(dim),
    "view": lambda x, size: x.reshape(*size),
}
RULES: dict[str, Rule] = rules("", _CONVERTERS)
