"""Measures the most that this machine can do: arithmetic from registers, and a copy of memory."""

import functools
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import s_tir, te
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware.cpus import FLOAT_BYTES
from tvm_ext.kernels import lowering
from tvm_ext.runtime import threads

#: Enough independent sums to cover the latency of any FMA unit, and few enough for 16 registers.
_CHAINS = 12
_STEPS = 1_000_000
_REPEATS = 30
_COPY_FLOATS = 32 * 2**20


@dataclass(frozen=True)
class Peaks:
    """Operations, and bytes read plus bytes written, in one second."""

    flops: float
    bandwidth: float


def measure(target: Target) -> Peaks:
    """Both peaks, on all the threads."""
    seconds = _best_seconds(copier(target, _COPY_FLOATS))
    return Peaks(_arithmetic(target), 2 * _COPY_FLOATS * FLOAT_BYTES / seconds)


def _built(
    sch: s_tir.Schedule, target: Target, shape: int | tuple[int, ...]
) -> Callable[[], object]:
    threads.prepare()
    func = lowering.lower(sch.mod["main"]).with_attr("global_symbol", "main")
    tensors = [tvm.runtime.tensor(np.ones(shape, "float32")) for _ in range(2)]
    return functools.partial(tvm.tirx.build(func, target)["main"], *tensors)


def _best_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=_REPEATS))


def _arithmetic(target: Target) -> float:
    cpu = targets.hardware(target)
    shape = (cpu.cores, _CHAINS, cpu.lanes)
    # Each chain has a start of its own, so that the compiler can merge none of them.
    starts, step = te.placeholder(shape), te.reduce_axis((0, _STEPS))
    chained = te.comm_reducer(lambda total, x: total * x + 0.5, lambda dtype: te.const(1, dtype))
    sums = te.compute(shape, lambda *at: chained(starts[at], step), "sums")
    out = te.compute(shape, lambda *at: sums[at], "out")
    sch = s_tir.Schedule(te.create_prim_func([starts, out]))
    core = sch.get_loops("out")[0]
    sch.parallel(core)
    sch.compute_at("sums", core, preserve_unit_loops=True)
    *_, chain, lane, steps = sch.get_loops("sums")
    sch.reorder(steps, chain, lane)
    sch.unroll(chain)
    sch.vectorize(lane)
    sch.decompose_reduction("sums", steps)
    return 2.0 * _STEPS * float(np.prod(shape)) / _best_seconds(_built(sch, target, shape))


def copier(target: Target, floats: int) -> Callable[[], object]:
    """A call that copies this many floats, on all the threads."""
    source = te.placeholder((floats,))
    copy = te.compute((floats,), lambda index: source[index], "copy")
    sch = s_tir.Schedule(te.create_prim_func([source, copy]))
    vectors, lane = sch.split(sch.get_loops("copy")[0], [None, targets.hardware(target).lanes])
    sch.parallel(vectors)
    sch.vectorize(lane)
    return _built(sch, target, floats)
