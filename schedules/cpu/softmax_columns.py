"""Softmax with one independent softmax in each lane: for an outer axis, or for very short rows."""

import math

from tvm import s_tir, te
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import FLOAT_BYTES
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering.vector_math import exp_up_to_one
from tvm_ext.schedules.cpu import loops
from tvm_ext.schedules.cpu.softmax_rows import EXP_COST
from tvm_ext.support.sizes import at_most, capped, typical
from tvm_ext.workloads import Softmax

VERSION = 1

#: Beyond this length a float32 sum could round by more than the accuracy bound allows.
_LONG_AXIS = 2048


def _is_rows(softmax: Softmax) -> bool:
    return math.prod(softmax.shape[softmax.axis + 1 :]) == 1


def _sizes(softmax: Softmax) -> tuple[int, int, int]:
    """The slabs, the axis, and the columns of a slab. Rows are the columns of a single slab."""
    outer, length = math.prod(softmax.shape[: softmax.axis]), softmax.shape[softmax.axis]
    if _is_rows(softmax):
        return 1, length, outer
    return outer, length, math.prod(softmax.shape[softmax.axis + 1 :])


def choose(cfg: Config, softmax: Softmax) -> int:
    """Define the knob, and return the columns of a strip."""
    cpu, (slabs, length, columns) = cfg.hardware, typical(_sizes(softmax))
    # Wide strips read long runs of memory; their exponentials should stay in L1.
    room = min(cpu.l1 / 2 / (length * FLOAT_BYTES), slabs * columns / (2 * cpu.cores))
    widths = [cpu.lanes * 2**power for power in range(6)]
    default = max((width for width in widths if width <= room), default=cpu.lanes)
    return capped(cfg.define_knob("strip", widths, default), _sizes(softmax)[2])


def compute(cfg: Config, softmax: Softmax, data: te.Tensor) -> te.Tensor:
    """The maximum, the exponentials, their sum, and the result."""
    slabs, length, columns = _sizes(softmax)
    rows = _is_rows(softmax)
    view = layouts.reshaped(data, (1, columns, length) if rows else (slabs, length, columns))
    # Memory order is kept as an index order, so that short rows are transposed in cache.
    values = te.compute(
        (slabs, length, columns), lambda s, i, c: view[s, c, i] if rows else view[s, i, c], "values"
    )
    along = te.reduce_axis((0, length), "along")
    top = te.compute((slabs, columns), lambda s, c: te.max(values[s, along, c], along), "max")
    exps = te.compute(
        values.shape, lambda s, i, c: exp_up_to_one(values[s, i, c] - top[s, c]), "exp"
    )
    term = te.reduce_axis((0, length), "term")
    # The logarithm of a sum just above one depends on digits that float32 would round away.
    wide = "float64" if softmax.log or not at_most(length, _LONG_AXIS) else "float32"
    total = te.compute(top.shape, lambda s, c: te.sum(exps[s, term, c].astype(wide), term), "sum")

    def finish_sum(slab: Expr, column: Expr) -> Expr:
        value = total[slab, column]
        return te.log(value).astype("float32") if softmax.log else 1 / value.astype("float32")

    factor = te.compute(top.shape, finish_sum, "factor")

    def result(slab: Expr, middle: Expr, last: Expr) -> Expr:
        index, column = (last, middle) if rows else (middle, last)
        if softmax.log:
            return values[slab, index, column] - top[slab, column] - factor[slab, column]
        return exps[slab, index, column] * factor[slab, column]

    return te.compute(view.shape, result, "out")


def schedule(cfg: Config, softmax: Softmax, sch: s_tir.Schedule) -> None:
    """Strips of columns across the cores, every stage of a strip in cache."""
    cpu = cfg.hardware
    slab, middle, last = sch.get_loops("out")
    index, column = (last, middle) if _is_rows(softmax) else (middle, last)
    strip, column = sch.split(column, [None, choose(cfg, softmax)])
    sch.reorder(slab, strip, index, column)
    task = loops.spread(
        sch, [slab, strip], loops.planned_work(math.prod(softmax.shape)) / cpu.lanes * EXP_COST
    )
    stages = ("factor", "sum", "exp", "max", "values")
    placed = {name: loops.place(sch, name, task) for name in stages}
    loops.vectorize(sch, cpu, column)
    for name, own in placed.items():
        if name in ("sum", "max"):
            _, column, along = own
            sch.reorder(along, column)
            loops.vectorize(sch, cpu, column)
            sch.decompose_reduction(name, along)
        else:
            loops.vectorize(sch, cpu, own[-1])
