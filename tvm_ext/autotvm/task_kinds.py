"""The two kinds of task: an op's implementation on a workload, and a template on its arguments."""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import tvm
from tvm import s_tir, te, tirx
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm.program import Check, Program, unwritten
from tvm_ext.autotvm.space import ConfigSpace
from tvm_ext.autotvm.templates import Template
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import layouts, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.kernels.knobs import plain
from tvm_ext.records import store, versions
from tvm_ext.records.record import Key
from tvm_ext.support.errors import Error, gist
from tvm_ext.workloads import Workload, operands, reference

#: The weights of a typical model, which is more than most caches hold.
_TYPICAL_FOOTPRINT = 32 << 20
_CACHE_FACTORS = (4, 1 / 4)


class Task(abc.ABC):
    """Something to tune. `task.create` and `task.extract_from_program` make them."""

    #: The names of the model's layers that it stands for.
    layers: tuple[str, ...] = ()
    #: The bytes of weights that pass through the caches between two of its runs.
    footprint = _TYPICAL_FOOTPRINT

    def __init__(self, name: str, args: Sequence[object], target: Target) -> None:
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
    def instantiate(self, knobs: Mapping[str, object]) -> Program:
        """The kernel for these values of the knobs; the others take their defaults."""

    @abc.abstractmethod
    def check(self) -> Check:
        """What its kernels must compute."""

    def guesses(self) -> list[dict[str, object]]:
        """Values of the knobs that deserve a trial before any search."""
        return []

    def rivals(self) -> list["Task"]:
        """The tasks that would be used without tuning, the first that works being the default."""
        return [self]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.args))})"


@functools.lru_cache(maxsize=64)
def example(workload: Workload) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Inputs for the workload, and its results."""
    arrays = reference.inputs(workload)
    pairs = zip(reference.results(workload, arrays), operands.results(workload), strict=True)
    return arrays, [_narrowed(array, result.dtype) for array, result in pairs]


def _narrowed(array: np.ndarray, dtype: str) -> np.ndarray:
    rounds = array.dtype.kind == "f" and np.dtype(dtype).kind != "f"
    return (np.rint(array) if rounds else array).astype(dtype)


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
        self._computed = operands.cut(workload, implementation.fuses)

    @property
    def flop(self) -> int:
        return self.workload.flops

    @property
    def code_hash(self) -> str:
        return versions.code_hash(self.implementation)

    def key(self, machine: str) -> Key:
        return store.key_of(machine, self.implementation, self.workload, self.arrives)

    def kernel(self, knobs: Mapping[str, object]) -> Kernel:
        """The implementation with these knobs, on as much of the workload as it computes."""
        cfg = Config(targets.hardware(self.target), knobs)
        return Kernel(self.implementation, self._computed, cfg, self.arrives)

    def instantiate(self, knobs: Mapping[str, object]) -> Program:
        kernel = self.kernel(knobs)
        lanes = kernel.cfg.hardware.lanes

        def arrange(array: np.ndarray, layout: str) -> np.ndarray:
            """The lanes past the last channel hold NaN, so a kernel that mixes them in fails."""
            arranged = np.array(layouts.arrange(array, layout, lanes), order="C")
            if layout == layouts.BLOCKED and array.shape[1] % lanes:
                arranged[:, -1, :, :, array.shape[1] % lanes :] = unwritten((), str(array.dtype))
            return arranged

        arguments = kernel.arguments(example(self._computed)[0], arrange)
        arguments = [np.asarray(each, order="C") for each in arguments]
        dtypes = (each.dtype for each in operands.results(self._computed))
        outputs = list(map(unwritten, kernel.out_shapes, dtypes))
        return Program(
            kernel.cfg,
            kernel.define(arguments).lowered(),
            [*arguments, *outputs],
            outputs=[len(arguments) + at for at in range(len(outputs))],
            weights=kernel.weight_positions(len(arguments)),
            layouts=[kernel.layout, kernel.out_layout],
        )

    def check(self) -> Check:
        own = self.implementation.tolerance
        tolerance = self.workload.tolerance if own is None else own
        return Check(example(self._computed)[1], tolerance, self.kernel({}).writes)

    def guesses(self) -> list[dict[str, object]]:
        """The defaults for larger and for smaller caches, in case the description is wrong."""
        cpu, it = targets.hardware(self.target), self.implementation
        if not isinstance(cpu, Cpu) or not it.ships or not it.pack or it.library:
            return []
        found = []
        for factor in _CACHE_FACTORS:
            cfg = Config(replace(cpu, l1=int(cpu.l1 * factor), l2=int(cpu.l2 * factor)))
            # Packing defines the knobs, and takes far less time than the compute.
            kernel = Kernel(it, self._computed, cfg, self.arrives)
            kernel.numpy_arguments(example(self._computed)[0])
            found.append({name: plain(value) for name, value in cfg.values().items()})
        return found

    def rivals(self) -> list[Task]:
        offered = registry.implementations(self.workload, self.target)
        tasks: list[Task] = [OpTask(it, self.workload, self.target, self.arrives) for it in offered]
        for task in tasks:
            task.footprint = self.footprint
        return [self if task.name == self.name else task for task in tasks]


class TemplateTask(Task):
    """A user's template, built as `tvm.compile` would build what it returns."""

    def __init__(self, template: Template, args: Sequence[object], target: Target) -> None:
        super().__init__(template.name, args, target)
        self._template = template

    @property
    def code_hash(self) -> str:
        return self._template.code_hash

    def key(self, machine: str) -> Key:
        return self._template.key(machine, self.args)

    def _run(self, knobs: Mapping[str, object]) -> tuple[Config, tirx.PrimFunc, list[te.Tensor]]:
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

    def instantiate(self, knobs: Mapping[str, object]) -> Program:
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


def _are_tensors(tensors: object) -> TypeGuard[Sequence[te.Tensor]]:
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
