"""Max and average pooling of blocked channels, with a work-item for each output vector.

A large window, as in a global average, would leave few items with long chains. Its columns are
then reduced first, by a kernel of their own.
"""

import math

from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Pool2D

VERSION = 1

_SMALL_WINDOW = 64


def _in_two_passes(cfg: Config, pool: Pool2D) -> bool:
    return (
        cfg.define_knob("passes", [1, 2], 1 + (typical(math.prod(pool.kernel)) > _SMALL_WINDOW))
        == 2
    )


def _start(pool: Pool2D, axis: int, out: Expr) -> Expr:
    return out * pool.strides[axis] - pool.padding[axis]


def _reduced(pool: Pool2D, source: te.Tensor, axes: tuple[int, ...], name: str) -> te.Tensor:
    """`source` reduced over the window along `axes`, where 0 is the height."""
    taps = [te.reduce_axis((0, pool.kernel[axis]), "tap") for axis in axes]
    reduce, neutral = (work_items.largest, -math.inf) if pool.kind == "max" else (te.sum, 0)
    shape = list(source.shape)
    for axis in axes:
        shape[2 + axis] = pool.out_size[axis]

    def element(*out: Expr) -> Expr:
        at = list(out)
        for axis, tap in zip(axes, taps, strict=True):
            at[2 + axis] = _start(pool, axis, out[2 + axis]) + tap * pool.dilation[axis]
        inside = tirx.all(*(work_items.within(at[2 + axis], pool.shape[2 + axis]) for axis in axes))
        return reduce(tirx.if_then_else(inside, source(*at), tirx.const(neutral, "float32")), taps)

    return te.compute(shape, element, name)


def counted(pool: Pool2D, axis: int, out: Expr) -> Expr:
    """The taps of a window, along one axis, that an average divides by."""
    before, after = pool.padding[axis::2] if pool.count_padding else (0, 0)
    start, step = _start(pool, axis, out), pool.dilation[axis]
    skipped = te.max(-((start + before) // step), 0)
    reached = te.min((pool.shape[2 + axis] + after - 1 - start) // step + 1, pool.kernel[axis])
    return te.max(reached - skipped, 1)


def compute(cfg: Config, pool: Pool2D, data: te.Tensor) -> te.Tensor:
    """The stages "window" and "out", after "column" and "columns" if there are two passes."""
    if _in_two_passes(cfg, pool):
        column = _reduced(pool, data, (0,), "column")
        columns = te.compute(column.shape, lambda *at: column[at], "columns")
        window = _reduced(pool, columns, (1,), "window")
    else:
        window = _reduced(pool, data, (0, 1), "window")

    def finish(*at: Expr) -> Expr:
        if pool.kind == "max":
            return window[at]
        return window[at] / (counted(pool, 0, at[2]) * counted(pool, 1, at[3])).astype("float32")

    return te.compute(window.shape, finish, "out")


def schedule(cfg: Config, pool: Pool2D, sch: s_tir.Schedule) -> None:
    """Each reduction stays in a register."""
    kernels = {"out": "window"} | ({"columns": "column"} if _in_two_passes(cfg, pool) else {})
    for result, reduction in kernels.items():
        *outer, lane = sch.get_loops(result)
        work_items.flatten(sch, [lane])
        lane, *taps = work_items.place(sch, reduction, outer[-1])[4:]
        sch.reorder(*taps, lane)
        work_items.flatten(sch, [lane])
        work_items.spread(cfg, sch, outer)
        sch.decompose_reduction(reduction, taps[0])
        work_items.unroll_by(sch, taps[-1], 8)
