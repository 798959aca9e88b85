"""Softmax whose reductions shrink the axis in several kernels, through global memory.

It spreads a few very long rows over the whole device, and it needs no local memory. A work-item
takes a vector: of neighbouring columns, or along a contiguous row, whose lanes the last pass joins.
"""

import math
from collections.abc import Callable

from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.softmax_columns import normalized
from tvm_ext.schedules.gpu.softmax_group import sizes, width_along
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Softmax

VERSION = 1

#: An open axis may be far longer than is typical, and one long sum would round too much.
_LEAST_PARTS = 32


def _reduced(
    read: Callable[..., Expr], shape: tuple[int, ...], radix: int, name: str, joins_columns: bool
) -> Callable[..., Expr]:
    """The "max" or the "sum" of `read` along the middle axis, as a function of the other two."""
    outer, length, inner = shape
    reduce, join, neutral = (
        (work_items.largest, tirx.Max, -math.inf) if name == "max" else (te.sum, tirx.Add, 0)
    )
    parts = work_items.ceil_div(typical(length), radix)
    parts = max(parts, _LEAST_PARTS) if is_open(length) else parts
    label = f"{name}_of_{'open' if is_open(length) else length}"
    step = te.reduce_axis((0, work_items.ceil_div(length, parts)), "step")

    def element(slab: Expr, part: Expr, column: Expr) -> Expr:
        # Parts interleave, so that neighbouring items read neighbouring values.
        at, nothing = step * parts + part, tirx.const(neutral, "float32")
        return reduce(tirx.if_then_else(at < length, read(slab, at, column), nothing), step)

    def joined(slab: Expr, part: Expr, _: Expr) -> Expr:
        return work_items.tree([own[slab, part, column] for column in range(inner)], join)

    own = te.compute((outer, parts, inner), element, f"{label}_own")
    if parts == 1 and joins_columns:
        whole = te.compute((outer, 1, 1), joined, label)
        return lambda slab, _: whole[slab, 0, 0]
    stored = te.compute(own.shape, lambda *at: own[at], label)
    if parts == 1:
        return lambda slab, column: stored[slab, 0, column]
    return _reduced(stored, (outer, parts, inner), radix, name, joins_columns)


def compute(cfg: Config, softmax: Softmax, data: te.Tensor) -> te.Tensor:
    """Two stages for each pass of the maximum and of the sum, then "out"."""
    outer, length, inner = sizes(softmax)
    radix = cfg.define_knob("radix", [16, 32, 64, 128, 256], 128)
    width = width_along(work_items.gpu_of(cfg), softmax)
    shape = (outer, length // width, inner * width)
    view = layouts.reshaped(data, shape)
    top = _reduced(view, shape, radix, "max", width > 1)
    total = _reduced(
        lambda s, i, c: te.exp(view[s, i, c] - top(s, c)), shape, radix, "sum", width > 1
    )
    return normalized(softmax, view, top, total)


def schedule(cfg: Config, softmax: Softmax, sch: s_tir.Schedule) -> None:
    """A work-item for each vector that a pass stores."""
    *stages, out = sch.get_child_blocks(sch.get_sblock("root"))
    names = [sch.get(stage).name_hint for stage in stages]
    work_items.elementwise(cfg, sch, out)
    for own, stored in zip(names[::2], names[1::2], strict=True):
        *outer, column = sch.get_loops(stored)
        width = work_items.vector_width(work_items.gpu_of(cfg), work_items.extent(sch, column))
        vector, lane = sch.split(column, [None, width])
        work_items.flatten(sch, [lane])
        *_, lane, step = work_items.place(sch, own, vector)
        sch.reorder(step, lane)
        work_items.flatten(sch, [lane])
        work_items.spread(cfg, sch, [*outer, vector])
        sch.decompose_reduction(own, step)
        work_items.unroll_by(sch, step, 8)
