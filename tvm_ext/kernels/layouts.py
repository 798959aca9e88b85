"""How activations lie in memory."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import numpy as np
from tvm import te, tirx

from tvm_ext.support.sizes import is_open, whole

#: The workload's own shape, whatever its rank.
PLAIN = "NCHW"
CHANNELS_LAST = "NHWC"
#: (batch, channel block, height, width, lane), one vector of channels to a block. The lanes past
#: the last channel hold unspecified values: a kernel may carry them along, never mix them in.
BLOCKED = "NCHWc"
#: Whichever of PLAIN and BLOCKED the input arrives in; the output is in the same.
ANY = "any"

ALL = (PLAIN, CHANNELS_LAST, BLOCKED, ANY)

#: For each placeholder that `reshaped` made, the one that it stands for.
Views = dict[te.PlaceholderOp, te.PlaceholderOp]
_views: ContextVar[Views] = ContextVar("tvm_ext_views")


def physical_shape(shape: tuple[int, ...], layout: str, lanes: int) -> tuple[int, ...]:
    """The shape in memory of a tensor whose plain shape is `shape`."""
    if layout == PLAIN:
        return shape
    batch, channels, height, width = shape
    if layout == CHANNELS_LAST:
        return (batch, height, width, channels)
    return (batch, -(-int(channels) // lanes), height, width, lanes)


def pad_axis(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    """`array` with zeros appended along `axis`, up to a multiple of `multiple`."""
    extra = -array.shape[axis] % multiple
    widths = [(0, extra if index == axis else 0) for index in range(len(array.shape))]
    return np.pad(array, widths) if extra else array


def arrange(array: np.ndarray, layout: str, lanes: int) -> np.ndarray:
    """A plain array in `layout`."""
    if layout == PLAIN:
        return array
    if layout == CHANNELS_LAST:
        return array.transpose(0, 2, 3, 1)
    batch, blocks, height, width, _ = physical_shape(tuple(array.shape), layout, lanes)
    split = pad_axis(array, 1, lanes).reshape(batch, blocks, lanes, height, width)
    return split.transpose(0, 1, 3, 4, 2)


def restore(array: np.ndarray, layout: str, shape: tuple[int, ...]) -> np.ndarray:
    """The inverse of `arrange`."""
    if layout == PLAIN:
        return array
    if layout == CHANNELS_LAST:
        return array.transpose(0, 3, 1, 2)
    return array.transpose(0, 1, 4, 2, 3).reshape(shape[0], -1, *shape[2:])[:, : shape[1]]


def _own(data: te.Tensor, shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """The plain `shape`, with its open sizes in the variables that `data` has for them."""
    axes = (0, 3, 1, 2) if layout == CHANNELS_LAST else range(4)
    pairs = zip(shape, axes, strict=True)
    return tuple(data.shape[axis] if is_open(size) else size for size, axis in pairs)


def convert(
    data: te.Tensor, shape: tuple[int, ...], source: str, dest: str, lanes: int
) -> te.Tensor:
    """`data`, whose plain shape is `shape`, moved from one layout to another."""
    shape = _own(data, shape, source)

    def read(batch: tirx.Expr, channel: tirx.Expr, row: tirx.Expr, col: tirx.Expr) -> tirx.Expr:
        if source == BLOCKED:
            return data[batch, channel // lanes, row, col, channel % lanes]
        return data[batch, channel, row, col] if source == PLAIN else data[batch, row, col, channel]

    def element(*at: tirx.Expr) -> tirx.Expr:
        if dest == BLOCKED:
            batch, block, row, col, lane = at
            return read(batch, te.min(block * lanes + lane, shape[1] - 1), row, col)
        return read(*at) if dest == PLAIN else read(at[0], at[3], at[1], at[2])

    return te.compute(physical_shape(shape, dest, lanes), element, name=f"to_{dest}")


def reshaped(tensor: te.Tensor, shape: tuple[int, ...]) -> te.Tensor:
    """One of a kernel's arguments under another shape, at no cost.

    A compute that calls this must not use `tensor` itself too. It may likewise return its result
    under any shape that has the same order in memory.
    """
    view, views = te.placeholder(shape, tensor.dtype, name=tensor.op.name), _views.get({})
    views[view.op] = views.get(tensor.op, tensor.op)
    return view


def flat(tensor: te.Tensor) -> te.Tensor:
    """`reshaped` to one axis."""
    return reshaped(tensor, (math.prod(map(whole, tensor.shape)),))


@contextlib.contextmanager
def noting_views() -> Iterator[Views]:
    """Gives the views that `reshaped` makes within this block."""
    token = _views.set({})
    try:
        yield _views.get()
    finally:
        _views.reset(token)


def pad_blocked(
    data: te.Tensor, shape: tuple[int, ...], widths: Sequence[tuple[int, int]]
) -> te.Tensor:
    """Blocked `data`, of the plain `shape`, in a border of zeros that adds no leading channel."""
    lanes = int(data.shape[4])
    shape = _own(data, shape, BLOCKED)
    padded = tuple(size + sum(width) for size, width in zip(shape, widths, strict=True))

    def element(*at: tirx.Expr) -> tirx.Expr:
        *outer, lane = at
        source = [index - before for index, (before, _) in zip(outer, widths, strict=True)]
        inside = [tirx.all(i >= 0, i < size) for i, size in zip(source, data.shape, strict=False)]
        zero = tirx.const(0, data.dtype)
        value = tirx.Select(source[1] * lanes + lane < shape[1], data(*source, lane), zero)
        # Within the selection, which evaluates both sides, TVM would drop this test as implied.
        return tirx.if_then_else(tirx.all(*inside), value, zero)

    return te.compute(physical_shape(padded, BLOCKED, lanes), element, name="pad")
