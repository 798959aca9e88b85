"""Strategies whose float32 templates also serve float16 layers, by keeping their tensors so."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels.half_storage import HALF
from tvm_ext.kernels.registry import (
    Implementation,
    OpStrategy,
    never_declines,
    register_strategy,
    takes_open_sizes,
)
from tvm_ext.schedules.instruction_sets import microkernel
from tvm_ext.schedules.microkernel import FLOAT16
from tvm_ext.workloads import Dense, Workload, operands

FLOATS = ("float32", HALF)
#: As on ARM, whose record gives the error.
_GPU_RUN = 32

_Workload = TypeVar("_Workload", bound=Workload)
_Function = Callable[[_Workload, Target], OpStrategy | None]
_Decorator = Callable[[_Function[_Workload]], _Function[_Workload]]


def gpu_strategy(
    op: str,
    keys: tuple[str, ...] = targets.GPU_KINDS,
    always: bool = False,
    multiplies: bool = False,
) -> _Decorator[_Workload]:
    """Register a function of float32 layers, also of open sizes. `always`: it never declines."""

    def register(function: _Function[_Workload]) -> _Function[_Workload]:
        takes_open_sizes(function)
        register_strategy(op, keys)(never_declines(function) if always else function)
        register_strategy(op, keys, dtypes=HALF)(takes_open_sizes(_lent(function, multiplies)))
        return function

    return register


def also_in_halves(op: str, multiplies: bool = False) -> _Decorator[_Workload]:
    """Lend a CPU's strategy to float16 layers. What `multiplies` does so by the CPU's record."""

    def register(function: _Function[_Workload]) -> _Function[_Workload]:
        register_strategy(op, "aarch64", dtypes=HALF)(takes_open_sizes(_lent(function, multiplies)))
        return function

    return register


def _in_halves(implementation: Implementation, target: Target) -> Implementation:
    """It computes in float16 too, unless that would be no faster than float32."""
    if not targets.is_gpu(target):
        micro = microkernel(targets.cpu(target), FLOAT16)
        return replace(implementation, half_run=micro.run, registers=micro.registers)
    is_faster = target.kind.name == "opencl" and targets.gpu(target).fp16
    return replace(implementation, half_run=_GPU_RUN if is_faster else 0)


def _is_one_row(workload: Workload) -> bool:
    """Such a layer waits for its weights, so sums in float32 cost it nothing."""
    return isinstance(workload, Dense) and math.prod(workload.shape[:-1]) == 1


def _squeezes(workload: Workload) -> bool:
    """Whether a step leaves less range than ReLU6, against which a sum's rounding would show."""
    steps = (step for link in operands.links(workload) for step in operands.steps(link))
    return any(
        step.kind in ("tanh", "erf") or (step.kind == "clip" and np.ptp(step.params) < 6)
        for step in steps
    )


def _lent(function: _Function[_Workload], multiplies: bool) -> _Function[_Workload]:
    @functools.wraps(function)
    def lent(workload: _Workload, target: Target) -> OpStrategy | None:
        if not targets.is_gpu(target) and targets.precision(target) != HALF:
            return None
        if strategy := function(operands.with_dtype(workload, "float32"), target):
            in_float32 = not multiplies or _is_one_row(workload) or _squeezes(workload)
            # Winograd's transforms would magnify the roundings, so its own stay in float32.
            strategy.implementations = [
                replace(
                    it if in_float32 or it.tolerance else _in_halves(it, target),
                    widens=True,
                    tolerance=None,
                )
                for it in strategy.implementations
            ]
        return strategy

    return lent
