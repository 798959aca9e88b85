"""Softmax with a work-item for each whole softmax: for a channel axis, or for many short rows."""

from collections.abc import Callable

from tvm import s_tir, te
from tvm.tirx import Expr

from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.softmax_group import sizes
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Softmax

VERSION = 1

#: Beyond this length one float32 sum could round by more than the accuracy bound allows.
MAX_LENGTH = 1024


def compute(cfg: Config, softmax: Softmax, data: te.Tensor) -> te.Tensor:
    """The stages "max", "sum" and "out"."""
    outer, length, inner = sizes(softmax)
    view = layouts.reshaped(data, (outer, length, inner))
    first, second = (te.reduce_axis((0, length), "along") for _ in range(2))
    top = te.compute(
        (outer, inner), lambda s, c: work_items.largest(view[s, first, c], first), "max"
    )
    total = te.compute(
        top.shape, lambda s, c: te.sum(te.exp(view[s, second, c] - top[s, c]), second), "sum"
    )
    return normalized(softmax, view, lambda *at: top[at], lambda *at: total[at])


def normalized(
    softmax: Softmax,
    view: te.Tensor,
    top: Callable[[Expr, Expr], Expr],
    total: Callable[[Expr, Expr], Expr],
) -> te.Tensor:
    """The stage "out", given the maximum and the sum as functions of (slab, column)."""

    def element(slab: Expr, index: Expr, column: Expr) -> Expr:
        shifted, scale = view[slab, index, column] - top(slab, column), total(slab, column)
        return shifted - te.log(scale) if softmax.log else te.exp(shifted) * (1 / scale)

    return te.compute(view.shape, element, "out")


def schedule(cfg: Config, softmax: Softmax, sch: s_tir.Schedule) -> None:
    """Neighbouring items take neighbouring columns, as vectors if there are plenty."""
    gpu, (outer, _, inner) = work_items.gpu_of(cfg), sizes(typical(softmax))
    widths = work_items.powers_of_two(work_items.vector_width(gpu, inner))
    plenty = outer * inner >= widths[-1] * gpu.saturation
    slab, index, column = sch.get_loops("out")
    width = cfg.define_knob("width", widths, widths[-plenty])
    column, lane = sch.split(column, [None, work_items.common_factor(width, sizes(softmax)[2])])
    sch.reorder(slab, column, index, lane)
    work_items.unroll_by(sch, index, 8)
    work_items.flatten(sch, [lane])
    placed = {name: work_items.place(sch, name, column) for name in ("sum", "max")}
    for _, lane, along in placed.values():
        sch.reorder(along, lane)
        work_items.flatten(sch, [lane])
    work_items.spread(cfg, sch, [slab, column])
    for name, (*_, along) in placed.items():
        sch.decompose_reduction(name, along)
        work_items.unroll_by(sch, along, 8)
