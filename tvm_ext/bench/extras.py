"""The kernels that an implementation needs beside its own: conversions, and unfused steps."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import s_tir, te
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm.program import Check, Program
from tvm_ext.autotvm.task_kinds import OpTask, Task
from tvm_ext.kernels import epilogue, kernel, layouts, registry
from tvm_ext.kernels.config import Config
from tvm_ext.records.record import Key
from tvm_ext.workloads.epilogue import TENSOR_STEPS


class Extra(Task):
    """A compute of tensors of `shapes`, under the generic schedule as it would be in a model."""

    code_hash = ""

    def __init__(
        self, name: str, compute: Callable[..., Any], shapes: Sequence[Any], target: Target
    ) -> None:
        super().__init__(name, shapes, target)
        self._compute = compute

    def key(self, machine: str) -> Key:
        return Key(machine, self.name, "[]", "{}")

    def check(self) -> Check:
        return Check([], 0)

    def instantiate(self, knobs: Mapping[str, Any]) -> Program:
        inputs = [te.placeholder(shape, name=f"in{at}") for at, shape in enumerate(self.args)]
        tensors, cfg = [*inputs, self._compute(*inputs)], Config(targets.hardware(self.target))
        sch = s_tir.Schedule(te.create_prim_func(tensors))
        registry.fallback(self.target).schedule(cfg, None, sch)
        arrays = [np.ones(tuple(map(int, each.shape)), "float32") for each in tensors]
        return Program(cfg, kernel.lower(sch.mod["main"], cfg.hardware), arrays, outputs=[])


def needed(task: OpTask, arrives: str, wanted: Collection[str]) -> Iterator[Extra]:
    """For an input in the layout `arrives`, and a result that is read in those of `wanted`."""
    workload, own = task.workload, task.kernel({})
    if own.layout != arrives:
        yield _conversion("input", workload.shape, arrives, own.layout, task.target)
    for layout in sorted(set(wanted) - {own.out_layout}):
        yield _conversion("output", workload.out_shape, own.out_layout, layout, task.target)
    if left := getattr(workload, "epilogue", ())[len(getattr(own.workload, "epilogue", ())) :]:
        yield _steps(left, workload.out_shape, task.target)


def _conversion(side: str, shape: Any, source: str, dest: str, target: Target) -> Extra:
    lanes = targets.hardware(target).lanes
    return Extra(
        f"the {side} from {source} to {dest}",
        lambda data: layouts.convert(data, shape, source, dest, lanes),
        [layouts.physical_shape(shape, source, lanes)],
        target,
    )


def _steps(steps: Any, shape: tuple[int, ...], target: Target) -> Extra:
    flat = (math.prod(shape),)
    shapes = [flat if s.kind in TENSOR_STEPS else (1,) for s in steps if s.takes_operand]

    def compute(data: te.Tensor, *operands: te.Tensor) -> te.Tensor:
        return te.compute(flat, lambda at: epilogue.apply(steps, data[at], operands, [at], 0))

    return Extra(f"the last {len(steps)} steps", compute, [flat, *shapes], target)
