"""Softmax with a work-group for each row, which reduces through local memory.

A row that fits the group's registers is read once and written once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import FLOAT_BYTES
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.work_items import ceil_div
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Softmax

VERSION = 1

#: The values that an item combines in one round. Two rounds then cover 256 items.
_RADIX = 16


@dataclass(frozen=True)
class RowSplit:
    """Each of a row's `threads` items takes `steps` vectors of `width`."""

    threads: int
    steps: int
    width: int
    in_registers: bool


def sizes(softmax: Softmax) -> tuple[int, int, int]:
    """The elements before the axis, along it, and after it."""
    shape, axis = softmax.shape, softmax.axis
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def width_along(gpu: Gpu, softmax: Softmax) -> int:
    """The widest vector along the axis."""
    _, length, inner = sizes(softmax)
    return work_items.vector_width(gpu, length) if inner == 1 else 1


def applies(gpu: Gpu, softmax: Softmax) -> bool:
    """Whether there is local memory for the rounds of both reductions."""
    outer, length, inner = sizes(softmax)
    if is_open(inner) and outer != 1:  # TVM could not tell that a group keeps to one row.
        return False
    return gpu.local_memory >= 4 * gpu.max_threads * FLOAT_BYTES and typical(length) > 1


def choose(cfg: Config, softmax: Softmax) -> RowSplit:
    """Define the knob, and return the split that it describes."""
    gpu, usual = work_items.gpu_of(cfg), typical(softmax)
    outer, length, inner = sizes(usual)
    vectors = length // width_along(gpu, usual)
    choices = work_items.powers_of_two(
        min(gpu.max_threads, _RADIX**2, work_items.covering(vectors))
    )
    # Four loads for each item pay for the reductions, if rows are left to fill the device.
    wanted = max(ceil_div(vectors, 4), gpu.warp, gpu.saturation // (outer * inner))
    threads = cfg.define_knob("threads", choices, min(work_items.covering(wanted), choices[-1]))
    width = width_along(gpu, softmax)
    steps = ceil_div(sizes(softmax)[1] // width, threads)
    return RowSplit(threads, steps, width, not is_open(steps) and steps <= gpu.accumulators)


def _across_group(own: te.Tensor, join: Callable[[Expr, Expr], Expr], name: str) -> te.Tensor:
    """For every item, `own` joined over all the items of its group."""
    threads = int(own.shape[2])
    first = min(threads, _RADIX)
    second = threads // first
    shared = te.compute(own.shape, lambda *at: own[at], f"{name}_shared")

    def some(slab: Expr, column: Expr, item: Expr) -> Expr:
        terms = [shared[slab, column, n * second + item % second] for n in range(first)]
        return work_items.tree(terms, join)

    part = te.compute(own.shape, some, f"{name}_part")
    return te.compute(
        own.shape,
        lambda s, c, _: work_items.tree([part[s, c, n] for n in range(second)], join),
        name,
    )


def compute(cfg: Config, softmax: Softmax, data: te.Tensor) -> te.Tensor:
    """The maximum and the sum, first for each item and then for the group; and "out"."""
    split, (outer, length, inner) = choose(cfg, softmax), sizes(softmax)
    view = layouts.reshaped(data, (outer, length // split.width, inner, split.width))

    def load(slab: Expr, column: Expr, item: Expr, step: Expr, lane: Expr) -> Expr:
        vector, nothing = step * split.threads + item, tirx.const(-math.inf, "float32")
        return tirx.if_then_else(vector < view.shape[1], view[slab, vector, column, lane], nothing)

    team = (outer, inner, split.threads)
    values = te.compute((*team, split.steps, split.width), load, "values")

    def reduced(
        source: te.Tensor,
        reduce: Callable[[Expr, tirx.IterVar], Expr],
        join: Callable[[Expr, Expr], Expr],
        name: str,
    ) -> te.Tensor:
        step = te.reduce_axis((0, split.steps), "step")
        lanes = te.compute(
            (*team, split.width),
            lambda s, c, item, lane: reduce(source[s, c, item, step, lane], step),
            f"{name}_lanes",
        )
        own = te.compute(
            team,
            lambda *at: work_items.tree([lanes(*at, n) for n in range(split.width)], join),
            f"{name}_own",
        )
        return _across_group(own, join, name)

    top = reduced(values, work_items.largest, tirx.Max, "max")
    exps = te.compute(values.shape, lambda *at: te.exp(values[at] - top[at[:3]]), "exp")
    total = reduced(exps, te.sum, tirx.Add, "sum")
    factor = te.compute(
        team, lambda *at: te.log(total[at]) if softmax.log else 1 / total[at], "factor"
    )

    def finish(slab: Expr, vector: Expr, column: Expr, lane: Expr) -> Expr:
        item = (slab, column, vector % split.threads)
        at = (*item, vector // split.threads, lane)
        return values[at] - top[item] - factor[item] if softmax.log else exps[at] * factor[item]

    return te.compute(view.shape, finish, "out")


def schedule(cfg: Config, softmax: Softmax, sch: s_tir.Schedule) -> None:
    """Every stage runs on all the items of the row's group."""
    split = choose(cfg, softmax)
    for name in ("max_own", "sum_own", *(() if split.in_registers else ("exp", "values"))):
        sch.compute_inline(name)
    slab, vector, column, lane = sch.get_loops("out")
    step, item = sch.split(vector, [None, split.threads])
    sch.reorder(slab, column, item, step, lane)
    row = sch.fuse(slab, column)

    def steps(step: LoopRV, lane: LoopRV) -> LoopRV:
        work_items.flatten(sch, [lane])
        return work_items.unroll_by(sch, step, split.steps if split.in_registers else 4)[0]

    stages = ["values", "max_lanes", "max_shared", "max_part", "max"]
    stages += ["exp", "sum_lanes", "sum_shared", "sum_part", "sum", "factor"]
    if not split.in_registers:
        stages = [name for name in stages if name not in ("values", "exp")]
    placed = {
        name: work_items.place(
            sch, name, row, "shared" if name.endswith(("shared", "part")) else "local"
        )
        for name in reversed(stages)
    }
    sch.bind(row, "blockIdx.x")
    sch.bind(item, "threadIdx.x")
    steps(step, lane)
    for name, (_, _, item, *inner) in placed.items():
        work_items.bind(sch, item, split.threads, "x")
        if name.endswith("lanes"):
            inner.reverse()
            sch.reorder(*inner)
            sch.decompose_reduction(name, steps(*inner))
        elif inner:
            steps(*inner)
