"""Softmax along adjacent values. Each lane keeps its own maximum and sum until the row ends."""

import math
from collections.abc import Callable

from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import FLOAT_BYTES, Cpu
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.lowering.vector_math import exp_up_to_one
from tvm_ext.schedules.cpu import loops
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.support import scalar
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Softmax

VERSION = 1

#: A long row is summed in runs of this many vectors, which bounds the rounding error.
_RUN = 128
#: Runs are whole, so those of a row of open length are short.
_OPEN_RUN = 4
#: One exp, in vector operations.
EXP_COST = 16


def applies(cpu: Cpu, softmax: Softmax) -> bool:
    """Whether the axis is contiguous and fills a vector."""
    inner = math.prod(softmax.shape[softmax.axis + 1 :])
    return inner == 1 and typical(softmax.shape[softmax.axis]) >= cpu.lanes


def choose(cfg: Config, softmax: Softmax) -> int:
    """Define the knob, and return the width of the running maximum and sum."""
    # Several vectors hide the latency of max and add, but lengthen the fold at the end.
    lanes, length = cfg.hardware.lanes, typical(softmax.shape[softmax.axis])
    return lanes * cfg.define_knob("vectors", (1, 2, 4), 2 if length >= 32 * lanes else 1)


def compute(cfg: Config, softmax: Softmax, data: te.Tensor) -> te.Tensor:
    """The maximum, the exponentials, their sum, and the result."""
    width, length = choose(cfg, softmax), softmax.shape[softmax.axis]
    rows, steps = math.prod(softmax.shape[: softmax.axis]), ceil_div(length, width)
    matrix = layouts.reshaped(data, (rows, length))
    if is_open(steps):
        runs, run_steps = ceil_div(steps, _OPEN_RUN), _OPEN_RUN
    else:
        runs = ceil_div(steps, _RUN)
        run_steps = ceil_div(steps, runs)

    def value(row: Expr, step: Expr, lane: Expr) -> Expr:
        return matrix[row, te.min(step * width + lane, length - 1)]

    step = te.reduce_axis((0, steps), "step")
    lane_max = te.compute((rows, width), lambda r, v: te.max(value(r, step, v), step), "lane_max")
    top = _fold(te.max, lane_max, "max")

    def exponential(row: Expr, step: Expr, lane: Expr) -> Expr:
        power = exp_up_to_one(value(row, step, lane) - top[row])
        return scalar.or_zero(step * width + lane < length, power)

    exps = te.compute((rows, runs * run_steps, width), exponential, "exp")
    within, run = te.reduce_axis((0, run_steps), "within"), te.reduce_axis((0, runs), "run")
    # The logarithm of a sum just above one depends on digits that float32 would round away.
    wide = "float64" if softmax.log else "float32"
    run_sum = te.compute(
        (rows, runs, width),
        lambda r, n, v: te.sum(exps[r, n * run_steps + within, v].astype(wide), within),
        "run_sum",
    )
    lane_sum = te.compute((rows, width), lambda r, v: te.sum(run_sum[r, run, v], run), "lane_sum")
    total = _fold(te.sum, lane_sum, "sum")
    if softmax.log:
        shift = te.compute((rows,), lambda r: te.log(total[r]).astype("float32"), "factor")
        return te.compute((rows, length), lambda r, i: matrix[r, i] - top[r] - shift[r], "out")
    scale = te.compute((rows,), lambda r: 1 / total[r], "factor")
    return te.compute((rows, length), lambda r, i: exps[r, i // width, i % width] * scale[r], "out")


def _fold(reducer: Callable[[Expr, tirx.IterVar], Expr], lanes: te.Tensor, name: str) -> te.Tensor:
    lane = te.reduce_axis((0, lanes.shape[1]), "lane")
    return te.compute(lanes.shape[:1], lambda row: reducer(lanes[row, lane], lane), name)


def schedule(cfg: Config, softmax: Softmax, sch: s_tir.Schedule) -> None:
    """Rows across the cores, every stage of a row in cache."""
    width, length = choose(cfg, softmax), softmax.shape[softmax.axis]
    row, index = sch.get_loops("out")
    _, lane = sch.split(index, [None, width])
    sch.vectorize(lane)
    count = math.prod(softmax.shape)
    loops.spread(sch, [row], loops.planned_work(count) / cfg.hardware.lanes * EXP_COST)
    reductions = []
    for name in ("factor", "sum", "lane_sum", "run_sum", "exp", "max", "lane_max"):
        own = loops.place(sch, name, row)
        if name == "exp":
            sch.vectorize(own[-1])
            is_far = typical(count) * FLOAT_BYTES > cfg.hardware.l2 * cfg.hardware.cores
            if is_far and not is_open(length):
                # The other stages only wait for memory, so the next row comes during this one.
                hints.prefetch(sch, hints.INPUT, row, own[-2])
            hints.peel(sch, own[-2], last=loops.extent(sch, own[-2]) - length // width)
        elif name.startswith(("lane", "run")):
            *_, lane, step = own
            sch.reorder(step, lane)
            sch.vectorize(lane)
            reductions.append((name, step))
    for name, step in reductions:
        sch.decompose_reduction(name, step)
    hints.peel_tail(sch, reductions[-1][1], length, width)
