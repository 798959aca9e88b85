"""The two kinds of task: an op's implementation on a workload, and a template on its arguments."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, te, tirx
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm.program import Check, Program, unwritten
from tvm_ext.autotvm.space import ConfigSpace
from tvm_ext.autotvm.templates import Template
from tvm_ext.kernels import layouts, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.passes import select
from tvm_ext.records import store, versions
from tvm_ext.records.record import Key
from tvm_ext.support.errors import Error, gist
from tvm_ext.workloads import Relu, Workload, reference, weighted

#: The weights of a typical model, which is more than most caches hold.
_TYPICAL_FOOTPRINT = 32 << 20
#: TF32 keeps 10 bits of each factor.
_TF32_TOLERANCE = 5e-3


class Task(abc.ABC):
    """Something to tune. `task.create` and `task.extract_from_program` make them."""

    #: The names of the model's layers that it stands for.
    layers: tuple[str, ...] = ()
    #: The bytes of weights that pass through the caches between two of its runs.
    footprint = _TYPICAL_FOOTPRINT

    def __init__(self, name: str, args: Sequence[Any], target: Target) -> None:
        self.name, self.args, self.target = name, tuple(args), target

    @property
    def config_space(self) -> ConfigSpace:
        """The grid of its knobs."""
        return self._default[0]

    @property
    def flop(self) -> int:
        """The operations of one run, or 0 if that is unknown."""
        return self._default[1]

    @functools.cached_property
    def _default(self) -> tuple[ConfigSpace, int]:
        cfg = self.instantiate({}).cfg
        return ConfigSpace(cfg.knobs), cfg.flop

    def learn_default(self, space: ConfigSpace, flop: int) -> None:
        """Take what a worker found in building the default, which saves running it here."""
        self._default = space, flop

    @property
    @abc.abstractmethod
    def code_hash(self) -> str:
        """The fingerprint of its template."""

    @abc.abstractmethod
    def key(self, machine: str) -> Key:
        """The key of its records."""

    @abc.abstractmethod
    def instantiate(self, knobs: Mapping[str, Any]) -> Program:
        """The kernel for these values of the knobs; the others take their defaults."""

    @abc.abstractmethod
    def check(self) -> Check:
        """What its kernels must compute."""

    def rivals(self) -> list["Task"]:
        """The tasks that would be used without tuning, the first that works being the default."""
        return [self]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.args))})"


@functools.lru_cache(maxsize=64)
def example(workload: Workload) -> tuple[list[np.ndarray], np.ndarray]:
    """Inputs for the workload, and its result."""
    arrays = reference.inputs(workload)
    return arrays, reference.result(workload, arrays).astype(np.float32)


def _weight_positions(workload: Workload) -> list[int]:
    counts = [1 + sum(step.takes_operand for step in part.epilogue) for part in weighted(workload)]
    return [1 + sum(counts[:position]) for position in range(len(counts))]


class OpTask(Task):
    """One implementation of a layer. It computes as much of the epilogue as it can fuse."""

    def __init__(
        self,
        implementation: registry.Implementation,
        workload: Workload,
        target: Target,
        arrives: str = layouts.PLAIN,
    ) -> None:
        super().__init__(implementation.name, [workload], target)
        self.implementation, self.workload, self.arrives = implementation, workload, arrives
        self._computed = select.fusable(implementation, workload)

    @property
    def flop(self) -> int:
        return getattr(self.workload, "flops", 0)

    @property
    def code_hash(self) -> str:
        return versions.code_hash(self.implementation)

    def key(self, machine: str) -> Key:
        return store.key_of(machine, self.implementation, self.workload, self.arrives)

    def kernel(self, knobs: Mapping[str, Any]) -> Kernel:
        """The implementation with these knobs, on as much of the workload as it computes."""
        cfg = Config(targets.hardware(self.target), knobs)
        return Kernel(self.implementation, self._computed, cfg, self.arrives)

    def instantiate(self, knobs: Mapping[str, Any]) -> Program:
        kernel = self.kernel(knobs)
        lanes = kernel.cfg.hardware.lanes

        def arrange(array: np.ndarray, layout: str) -> np.ndarray:
            """The lanes past the last channel hold NaN, so a kernel that mixes them in fails."""
            arranged = np.array(layouts.arrange(array, layout, lanes), order="C")
            if layout == layouts.BLOCKED and array.shape[1] % lanes:
                arranged[:, -1, :, :, array.shape[1] % lanes :] = np.nan
            return arranged

        arguments = kernel.arguments(example(self._computed)[0], arrange)
        arguments = [np.ascontiguousarray(each) for each in arguments]
        return Program(
            kernel.cfg,
            kernel.define(arguments).lowered(),
            [*arguments, unwritten(kernel.out_shape, "float32")],
            outputs=[len(arguments)],
            weights=_weight_positions(self._computed),
            layouts=[kernel.layout, kernel.out_layout],
        )

    def check(self) -> Check:
        exact = isinstance(self.workload, Relu) or getattr(self.workload, "mode", "") == "nearest"
        tolerance = 0 if exact else 1e-4 if "winograd" in self.name.lower() else 1e-5
        tolerance = _TF32_TOLERANCE if self.name.endswith("_tf32") else tolerance
        return Check([example(self._computed)[1]], tolerance, self.kernel({}).out_layout)

    def rivals(self) -> list[Task]:
        offered = registry.implementations(self.workload, self.target)
        tasks: list[Task] = [OpTask(it, self.workload, self.target, self.arrives) for it in offered]
        for task in tasks:
            task.footprint = self.footprint
        return [self if task.name == self.name else task for task in tasks]


class TemplateTask(Task):
    """A user's template, built as `tvm.compile` would build what it returns."""

    def __init__(self, template: Template, args: Sequence[Any], target: Target) -> None:
        super().__init__(template.name, args, target)
        self._template = template

    @property
    def code_hash(self) -> str:
        return self._template.code_hash

    def key(self, machine: str) -> Key:
        return self._template.key(machine, self.args)

    def _run(self, knobs: Mapping[str, Any]) -> tuple[Config, Any, list[te.Tensor]]:
        cfg = Config(targets.hardware(self.target), knobs)
        try:
            with self.target:
                made = self._template.call(cfg, self.args)
        except Error:
            raise
        except Exception as error:
            raise Error(f"{self} failed: {type(error).__name__}: {gist(error)}") from error
        match made:
            case (s_tir.Schedule() as sch, tensors) if _are_tensors(tensors):
                return cfg, sch.mod["main"], list(tensors)
        raise Error(
            f"The template {self.name} must return (schedule, tensors).",
            "That is an s_tir.Schedule, and the tensors that te.create_prim_func was given.",
        )

    def instantiate(self, knobs: Mapping[str, Any]) -> Program:
        cfg, func, tensors = self._run(knobs)
        return Program(cfg, func, *_arguments(tensors))

    def check(self) -> Check:
        return self._check

    @functools.cached_property
    def _check(self) -> Check:
        tensors = self._run({})[2]
        arrays, outputs = _arguments(tensors)
        try:
            if self._template.reference:
                inputs = [each for at, each in enumerate(arrays) if at not in outputs]
                made = self._template.reference(*inputs)
                expected = list(made) if isinstance(made, tuple | list) else [made]
            else:
                given = [tvm.runtime.tensor(array) for array in arrays]
                tirx.build(te.create_prim_func(tensors), "llvm")["main"](*given)
                expected = [given[position].numpy() for position in outputs]
        except Exception as error:
            raise Error(f"The reference of {self} failed: {gist(error)}") from error
        if len(expected) != len(outputs):
            raise Error(f"The reference of {self} must give {len(outputs)} arrays.")
        return Check([np.asarray(each, np.float64) for each in expected], self._template.tolerance)


def _are_tensors(tensors: Any) -> bool:
    return isinstance(tensors, list | tuple) and all(isinstance(t, te.Tensor) for t in tensors)


def _arguments(tensors: list[te.Tensor]) -> tuple[list[np.ndarray], list[int]]:
    """An array for each tensor, and the positions of those that are computed."""
    rng, arrays, outputs = np.random.default_rng(0), [], []
    for position, tensor in enumerate(tensors):
        if not all(isinstance(size, tirx.IntImm) for size in tensor.shape):
            raise Error(f"The tensor {tensor.op.name} has no fixed shape, so it cannot be timed.")
        shape, dtype = tuple(map(int, tensor.shape)), str(tensor.dtype)
        if not isinstance(tensor.op, te.PlaceholderOp):
            outputs.append(position)
            arrays.append(unwritten(shape, dtype))
        elif np.dtype(dtype).kind == "f":
            arrays.append(np.asarray(rng.standard_normal(shape), dtype))
        else:
            arrays.append(np.asarray(rng.integers(0, 4, shape), dtype))
    return arrays, outputs
