"""The zero border of a convolution, made one band of rows at a time so that it stays in cache."""

from collections.abc import Callable
from dataclasses import replace

from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.cpu import loops
from tvm_ext.support import scalar
from tvm_ext.support.sizes import at_most, is_open, larger
from tvm_ext.workloads import Conv2D


def span(conv: Conv2D, axis: int) -> int:
    """How many padded rows (axis 0) or columns (axis 1) the outputs read."""
    return (conv.out_shape[2 + axis] - 1) * conv.strides[axis] + conv.window[axis]


def is_needed(conv: Conv2D) -> bool:
    """Whether any window leaves the input or starts inside it."""
    return any(conv.padding[:2]) or not all(map(_stays_inside, (conv, conv), (0, 1)))


def _stays_inside(conv: Conv2D, axis: int) -> bool:
    return at_most(conv.padding[2 + axis], 0) or at_most(span(conv, axis), conv.shape[2 + axis])


def live_taps(conv: Conv2D, axis: int) -> slice:
    """The kernel's rows (axis 0) or columns (axis 1), less the outer ones that read only zeros."""
    taps, size, step = conv.kernel[axis], conv.shape[2 + axis], conv.dilation[axis]
    before, after = conv.padding[axis::2]
    if is_open(size) or not conv.constant_weights or min(before, after) < 0:
        return slice(0, taps)
    travel = (conv.out_shape[2 + axis] - 1) * conv.strides[axis]
    # No more taps go than the border can give up.
    first = min(max(-((travel - before) // step), 0), before // step)
    end = max(min((before + size - 1) // step + 1, taps), taps - after // step)
    return slice(first, end) if first < end else slice(0, taps)


def trimmed(conv: Conv2D) -> Conv2D:
    """The same convolution with only its `live_taps`. On a tiny image, most weights are idle."""
    kernel, sides = list(conv.kernel), list(conv.padding)
    for axis, step in enumerate(conv.dilation):
        live = live_taps(conv, axis)
        sides[axis] -= live.start * step
        sides[2 + axis] -= (kernel[axis] - live.stop) * step
        kernel[axis] = live.stop - live.start
    return replace(conv, kernel=tuple(kernel), padding=tuple(sides))


def bordered(
    conv: Conv2D, row: Expr, col: Expr, read: Callable[[Expr, Expr], Expr], columns: bool = True
) -> Expr:
    """`read(y, x)` at a position of the padded input, or zero in the border.

    Without `columns`, the border is only above and below.
    """
    y, x = row - conv.padding[0], col - conv.padding[1]
    inside = tirx.all(y >= 0, y < conv.shape[2], *[x >= 0, x < conv.shape[3]] * columns)
    return tirx.if_then_else(inside, read(y, x), tirx.const(0, "float32"))


def masked(col: Expr, width: int, read: Callable[[Expr], Expr]) -> Expr:
    """`read(col)`, or zero beside the row, without a branch: for tiles that cannot be peeled."""
    return scalar.or_zero(tirx.all(col >= 0, col < width), read(te.max(te.min(col, width - 1), 0)))


def padded(conv: Conv2D, data: te.Tensor) -> te.Tensor:
    """`data`, plain or blocked, with its border: the stage "padded", if one is needed."""
    if not is_needed(conv):
        return data

    # TVM drops a needless test only on a fixed width.
    columns = not is_open(conv.shape[3]) or conv.padding[1] != 0 or not _stays_inside(conv, 1)

    def element(batch: Expr, channel: Expr, row: Expr, col: Expr, *lane: Expr) -> Expr:
        return bordered(conv, row, col, lambda y, x: data(batch, channel, y, x, *lane), columns)

    shape = (*data.shape[:2], span(conv, 0), span(conv, 1), *data.shape[4:])
    return te.compute(shape, element, name="padded")


def schedule(sch: s_tir.Schedule, conv: Conv2D, task: LoopRV) -> None:
    """Pad what each `task` reads, if there is a stage "padded"."""
    if is_needed(conv):
        _, _, _, col, *lane = loops.place(sch, "padded", task)
        right = loops.extent(sch, col) - conv.padding[1] - conv.shape[3]
        hints.peel(sch, col, first=max(conv.padding[1], 0), last=larger(right, 0))
        # LLVM turns the rows of a plain input into vector copies by itself.
        if lane and not loops.is_open(sch, lane[0]):  # TVM cannot always count a group's lanes.
            sch.vectorize(lane[0])
