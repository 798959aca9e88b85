"""The kernels that an implementation needs beside its own: conversions, and unfused steps."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import s_tir, te
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm.program import Check, Program
from tvm_ext.autotvm.task_kinds import OpTask, Task
from tvm_ext.kernels import epilogue, kernel, layouts, registry
from tvm_ext.kernels.config import Config
from tvm_ext.records.record import Key
from tvm_ext.workloads import Operand, operands
from tvm_ext.workloads.base import DATA
from tvm_ext.workloads.epilogue import TENSOR_STEPS, Epilogue


class Extra(Task):
    """A compute of `inputs`, under the generic schedule as it would be in a model."""

    code_hash = ""

    def __init__(
        self,
        name: str,
        compute: Callable[..., te.Tensor],
        inputs: Sequence[Operand],
        target: Target,
    ) -> None:
        super().__init__(name, [each.shape for each in inputs], target)
        self._compute, self._inputs = compute, inputs

    def key(self, machine: str) -> Key:
        return Key(machine, self.name, "[]", "{}")

    def check(self) -> Check:
        return Check([], 0)

    def instantiate(self, knobs: Mapping[str, object]) -> Program:
        inputs = [te.placeholder(each.shape, each.dtype, each.name) for each in self._inputs]
        tensors, cfg = [*inputs, self._compute(*inputs)], Config(targets.hardware(self.target))
        sch = s_tir.Schedule(te.create_prim_func(tensors))
        registry.fallback(self.target).schedule(cfg, None, sch)
        arrays = [np.ones(tuple(map(int, each.shape)), str(each.dtype)) for each in tensors]
        return Program(cfg, kernel.lower(sch.mod["main"], cfg.hardware), arrays, outputs=[])


def needed(task: OpTask, arrives: str, wanted: Collection[str]) -> Iterator[Extra]:
    """For data in the layout `arrives`, and results that are read in those of `wanted`."""
    own, results = task.kernel({}), operands.results(task.workload)
    for at, each in enumerate(operands.arguments(own.workload)):
        if each.role == DATA and len(each.shape) == 4 and own.layout != arrives:
            yield _conversion(f"input {at}", each, arrives, own.layout, task.target)
    for at, each in enumerate(results):
        if each.role == DATA and len(each.shape) == 4:
            for layout in sorted(set(wanted) - {own.out_layout}):
                yield _conversion(f"output {at}", each, own.out_layout, layout, task.target)
    if left := operands.steps(task.workload)[len(operands.steps(own.workload)) :]:
        yield _steps(left, results[0], task.target)


def _conversion(which: str, tensor: Operand, source: str, dest: str, target: Target) -> Extra:
    lanes = targets.hardware(target).lanes
    return Extra(
        f"{which} from {source} to {dest}",
        lambda data: layouts.convert(data, tensor.shape, source, dest, lanes),
        [replace(tensor, shape=layouts.physical_shape(tensor.shape, source, lanes))],
        target,
    )


def _steps(steps: Epilogue, result: Operand, target: Target) -> Extra:
    flat = (math.prod(result.shape),)
    shapes = [flat, *(flat if s.kind in TENSOR_STEPS else (1,) for s in steps if s.takes_operand)]
    inputs = [Operand(f"in{at}", shape, dtype=result.dtype) for at, shape in enumerate(shapes)]

    def compute(data: te.Tensor, *others: te.Tensor) -> te.Tensor:
        return te.compute(flat, lambda at: epilogue.apply(steps, data[at], others, [at], 0))

    return Extra(f"the last {len(steps)} steps", compute, inputs, target)
