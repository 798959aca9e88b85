"""Sees a value as a view of an earlier one, through whatever only moves or scales its elements.

Rather than reason about each operator's strides, this moves an array of positions in the same way,
and then asks whether the result is evenly spaced.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from tvm_ext.passes import algebra
from tvm_ext.passes.graph import Elementwise, Opaque, Reshape, Transpose, Value, called
from tvm_ext.passes.strided import Strided
from tvm_ext.support.sizes import NotStatic, is_open, whole
from tvm_ext.workloads.base import Shape
from tvm_ext.workloads.views import View

Places = np.ndarray | Strided
Move = Callable[[Any], Places]
_LONGEST_CHAIN = 12


class Seen(NamedTuple):
    """A value is `scale` times this view of `base`, which is flat."""

    base: Value
    view: View
    scale: float


def see(value: Value, stack: Shape) -> Seen:
    """`value` as matrices that are broadcast to a `stack` of them."""
    chain = list(itertools.islice(_chain(value), _LONGEST_CHAIN))
    for length in range(len(chain), 0, -1):
        base = chain[length - 1][0]
        moves = [move for _, move, _ in reversed(chain[:length])]
        if view := moved(base.shape, moves, stack, is_open(value.shape)):
            scale = math.prod(factor for _, _, factor in chain[:length])
            return Seen(flat(base), view, scale)
    return Seen(flat(value), broadcast(value.shape, stack), 1.0)


def moved(shape: Shape, moves: Sequence[Move], stack: Shape, opens: bool = False) -> View | None:
    """The view of a tensor of `shape` after `moves`, if it has one. They may make it open."""
    size = math.prod(shape)
    if opens or is_open((shape, stack)):
        with contextlib.suppress(NotStatic):
            return functools.reduce(_then, moves, Strided.plain(shape)).view(size, stack)
        return None
    places = np.arange(size, dtype=np.int32).reshape(shape)
    return evenly_spaced(functools.reduce(_then, moves, places), size, stack)


def _then(places: Any, move: Move) -> Any:
    return move(places)


def broadcast(shape: Shape, stack: Shape) -> View:
    """A plain tensor as matrices that are broadcast to `stack`, and along an axis of size 1."""
    *own, rows, columns = (1, 1, *shape)[-max(len(shape), 2) :]
    if is_open((shape, stack)):
        return Strided.plain((*own, rows, columns)).view(math.prod(shape), stack)
    starts = np.arange(math.prod(own)).reshape(own) * rows * columns
    digits = _digits(np.broadcast_to(starts, stack).reshape(-1))
    assert digits is not None
    return View(math.prod(shape), 0, digits, columns * (rows > 1), int(columns > 1))


def evenly_spaced(places: np.ndarray, size: int, stack: Shape) -> View | None:
    """The view that has these positions, if one does."""
    matrices = places.reshape(-1, *places.shape[-2:])
    first = int(matrices[0, 0, 0])
    steps = (matrices[0, 1:2, 0], matrices[0, 0, 1:2])
    row, column = (int(each[0]) - first if each.size else 0 for each in steps)
    within = View(size, 0, (), row, column).places((1, *matrices.shape[1:]))
    starts = np.broadcast_to(places[..., 0, 0], stack).reshape(-1) - first
    digits = _digits(starts)
    is_even = digits is not None and (matrices - matrices[:, :1, :1] == within).all()
    return View(size, first, digits or (), row, column) if is_even else None


def _digits(starts: np.ndarray) -> tuple[tuple[int, int], ...] | None:
    """The counts and the strides that spell out these offsets, of which the first is 0."""
    digits, rest = [], starts
    while len(rest) > 1:
        even = rest == np.arange(len(rest)) * rest[1]
        count = len(rest) if even.all() else int(even.argmin())
        digits.append((count, int(rest[1])))
        rest = rest[::count]
    spelt = View(0, 0, tuple(digits), 0, 0).at(np.arange(len(starts)), 0, 0)
    return tuple(digits) if np.array_equal(spelt, starts) else None


def flat(value: Value) -> Value:
    return algebra.reshape(value, [math.prod(value.shape)])


def _chain(value: Value) -> Iterator[tuple[Value, Move, float]]:
    """Each earlier value, how its elements move into the next, and by what they are multiplied."""
    while True:
        factor = scaling(value)
        found = (value.inputs[0], _reshaping(value)) if factor else _movement(value)
        if found is None or not found[0].is_tensor or found[0].dtype != value.dtype:
            return
        value, move = found
        yield value, move, factor or 1.0


def scaling(value: Value) -> float | None:
    """The factor, if `value` is its first input times a number that is finite and not zero."""
    if value.op not in (Elementwise("multiply"), Elementwise("divide")):
        return None
    number = algebra.scalar(value.inputs[1])
    if not number or not math.isfinite(number):
        return None
    return number if value.op == Elementwise("multiply") else 1 / number


def _reshaping(value: Value) -> Move:
    return lambda places: places.reshape(value.shape)


def _movement(value: Value) -> tuple[Value, Move] | None:
    match value.op:
        case Reshape():
            return value.inputs[0], _reshaping(value)
        case Transpose(axes):
            return value.inputs[0], lambda places: places.transpose(axes)
        case Opaque(binding=relax.VarBinding(value=relax.TupleGetItem() as item)):
            return _part(value, int(item.index))
    if given := called(value, "broadcast_to"):
        return given[0], functools.partial(_broadcast_to, shape=value.shape)
    if given := called(value, "strided_slice"):
        with contextlib.suppress(NotStatic):
            return _slice(value, given[0])
    return None


def _broadcast_to(places: Places, shape: Shape) -> Places:
    is_strided = isinstance(places, Strided)
    return (Strided.broadcast_to if is_strided else np.broadcast_to)(places, shape)  # type: ignore[arg-type]


def _call(value: Value) -> relax.Call:
    assert isinstance(value.op, Opaque)
    return value.op.binding.value


def _slice(value: Value, source: Value) -> tuple[Value, Move]:
    """A value of known shape has constant bounds."""
    axes, *bounds = ([int(whole(each)) for each in arg.fields] for arg in _call(value).args[1:])
    cuts = [slice(None)] * len(source.shape)
    for axis, *parts in zip(axes, *bounds, strict=True):
        cuts[axis] = slice(*parts)
    return source, lambda places: places[tuple(cuts)].reshape(value.shape)


def _part(value: Value, index: int) -> tuple[Value, Move] | None:
    """One result of a split."""
    if not (given := called(value.inputs[0], "split")):
        return None
    call = _call(value.inputs[0])
    axis = int(call.attrs.axis)
    start = sum(whole(field.shape[axis]) for field in list(call.ty.fields)[:index])
    cuts = (*[slice(None)] * (axis % len(value.shape)), slice(start, start + value.shape[axis]))
    return given[0], lambda places: places[cuts]
