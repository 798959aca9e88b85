"""Max and average pooling of blocked channels: down each column of a window, then across.

Two short reductions cost less than one over the window, and they round less in a global average.
"""

import math
from collections.abc import Callable

from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.cpu import loops
from tvm_ext.support.sizes import at_most, is_open, larger
from tvm_ext.workloads import Pool2D

VERSION = 1

_MAX_UNROLL = 16
#: The rows of a task, where the height is open.
_BAND_ROWS = 4


def _position(pool: Pool2D, axis: int, out: int | Expr, tap: int | tirx.IterVar) -> int | Expr:
    return out * pool.strides[axis] + tap * pool.dilation[axis] - pool.padding[axis]


def _reads(pool: Pool2D, axis: int) -> tuple[int, int]:
    """The first and last positions of the input, or beyond it, that any window reaches."""
    return -pool.padding[axis], _position(
        pool, axis, pool.out_size[axis] - 1, pool.kernel[axis] - 1
    )


def _ends_within(pool: Pool2D, axis: int, margin: int) -> bool:
    """Whether the windows are those that fit the padding, and that ends within `margin`."""
    before, after = pool.padding[axis], pool.padding[2 + axis]
    room = pool.shape[2 + axis] + before + after - (pool.kernel[axis] - 1) * pool.dilation[axis] - 1
    return pool.out_size[axis] == room // pool.strides[axis] + 1 and at_most(after, margin)


def _may_clamp(pool: Pool2D, axis: int) -> bool:
    """Whether a tap in the border may read the edge instead, which its window holds anyway."""
    last_start = _position(pool, axis, pool.out_size[axis] - 1, 0)
    overlaps = at_most(pool.padding[axis] + 1, pool.kernel[axis]) and (
        at_most(last_start + 1, pool.shape[2 + axis])
        or _ends_within(pool, axis, pool.kernel[axis] - 1)
    )
    return pool.kind == "max" and pool.dilation[axis] == 1 and overlaps


def _tap(pool: Pool2D, axis: int, at: Expr, read: Callable[[Expr], Expr]) -> Expr:
    """`read(at)`, or in the border a value that does not change the result."""
    size, (first, last) = pool.shape[2 + axis], _reads(pool, axis)
    if first >= 0 and (at_most(last + 1, size) or _ends_within(pool, axis, 0)):
        return read(at)
    if _may_clamp(pool, axis):
        return read(te.max(te.min(at, size - 1), 0))
    neutral = tirx.const(-math.inf if pool.kind == "max" else 0, "float32")
    return tirx.if_then_else(tirx.all(at >= 0, at < size), read(at), neutral)


def _count(pool: Pool2D, axis: int, out: Expr) -> Expr:
    """How many taps of a window an average counts along one axis."""
    low, high = 0, pool.shape[2 + axis] - 1
    if pool.count_padding:
        low, high = -pool.padding[axis], high + pool.padding[2 + axis]
    start, step = _position(pool, axis, out, 0), pool.dilation[axis]
    first = te.max((low - start + step - 1) // step, 0)
    return te.max(te.min((high - start) // step, pool.kernel[axis] - 1) - first + 1, 1)


# `te.max` starts from the lowest finite value, which a window of -inf would then return.
_largest = te.comm_reducer(
    lambda a, b: tirx.Max(a, b), lambda dtype: tirx.const(-math.inf, dtype), "largest"
)


def compute(cfg: Config, pool: Pool2D, data: te.Tensor) -> te.Tensor:
    """The stages "columns", "window" and "out"."""
    reduce = _largest if pool.kind == "max" else te.sum
    batch, blocks, _, width, lanes = data.shape
    tap_y, tap_x = (te.reduce_axis((0, size), "tap") for size in pool.kernel)

    def down(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        at = _position(pool, 0, row, tap_y)
        return reduce(_tap(pool, 0, at, lambda y: data[image, block, y, col, lane]), tap_y)

    columns = te.compute((batch, blocks, pool.out_size[0], width, lanes), down, "columns")

    def across(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        at = _position(pool, 1, col, tap_x)
        return reduce(_tap(pool, 1, at, lambda x: columns[image, block, row, x, lane]), tap_x)

    windows = te.compute((batch, blocks, *pool.out_size, lanes), across, "window")

    def finish(image: Expr, block: Expr, row: Expr, col: Expr, lane: Expr) -> Expr:
        value = windows[image, block, row, col, lane]
        if pool.kind == "max":
            return value
        return value / (_count(pool, 0, row) * _count(pool, 1, col)).astype("float32")

    return te.compute(windows.shape, finish, "out")


def schedule(cfg: Config, pool: Pool2D, sch: s_tir.Schedule) -> None:
    """Output rows across the cores; a row's columns stay in L1."""
    image, block, row, col, lane = sch.get_loops("out")
    if is_banded := loops.is_open(sch, row):
        tasks, row = loops.in_stretches(sch, cfg.hardware, block, row, _BAND_ROWS)
    else:
        stretch, row = sch.split(row, [math.gcd(pool.out_size[0], cfg.hardware.cores), None])
        tasks = [stretch, block, row]
    sch.reorder(image, *tasks)
    work = 2 * math.prod(pool.shape) + math.prod(pool.out_shape) * sum(pool.kernel)
    task = loops.spread(sch, [image, *tasks], loops.planned_work(work) / cfg.hardware.lanes)
    sch.vectorize(lane)
    placed = {"window": loops.place(sch, "window", col)}
    # An open row of columns would need the heap. Windows that share none can each have their own.
    are_apart = (
        is_open(pool.shape[3])
        and pool.kernel[1] == pool.strides[1]
        and not any(pool.padding)
        and pool.dilation[1] == 1
    )
    home = col if are_apart else row if is_banded else task
    placed["columns"] = loops.place(sch, "columns", home)
    for name, (*_, lane, tap) in placed.items():
        sch.reorder(tap, lane)
        sch.vectorize(lane)
        sch.decompose_reduction(name, tap)
        if loops.planned(sch, tap) <= _MAX_UNROLL:
            sch.unroll(tap)
    first, last = _reads(pool, 1)
    overhang = (max(-first, 0), larger(last + 1 - pool.shape[3], 0))
    hints.peel(sch, col, *(-(-amount // pool.strides[1]) for amount in overhang))
