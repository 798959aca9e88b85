"""Strategies whose float32 templates also serve float16 layers, by keeping their tensors so."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels.registry import OpStrategy, never_declines, register_strategy
from tvm_ext.workloads import Workload

FLOATS = ("float32", "float16")

_Workload = TypeVar("_Workload", bound=Workload)
_Function = Callable[[_Workload, Target], OpStrategy]


def gpu_strategy(
    op: str, keys: tuple[str, ...] = targets.GPU_KINDS, always: bool = False
) -> Callable[[_Function[_Workload]], _Function[_Workload]]:
    """Register a function that is asked only about float32. `always`: it never declines."""

    def register(function: _Function[_Workload]) -> _Function[_Workload]:
        @functools.wraps(function)
        def either(workload: _Workload, target: Target) -> OpStrategy:
            strategy = function(replace(workload, dtype="float32"), target)
            if workload.dtype == "float16":
                # Winograd's transforms would magnify the rounding of its weights.
                exact = (each for each in strategy.implementations if each.tolerance is None)
                strategy.implementations = [replace(each, widens=True) for each in exact]
            return strategy

        register_strategy(op, keys, dtypes=FLOATS)(never_declines(either) if always else either)
        return function

    return register
