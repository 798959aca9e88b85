"""A kernel: one implementation applied to one workload, from its arguments to its PrimFunc."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np
from tvm import s_tir, te, tirx

from tvm_ext import workloads
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import gpu_lowering, half_storage, layouts, lowering
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.half_storage import HALF
from tvm_ext.kernels.lowering import halves, neon
from tvm_ext.kernels.registry import Implementation, Schedule
from tvm_ext.support import sizes
from tvm_ext.support.errors import Error, blaming
from tvm_ext.workloads import Operand, Workload
from tvm_ext.workloads.base import CHANNEL, DATA, LIKE_OUTPUT, WEIGHT, Shape
from tvm_ext.workloads.operands import with_dtype


class Shaped(Protocol):
    """A NumPy array, or whatever stands for a tensor."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> object: ...


_Tensor = TypeVar("_Tensor")
_Arranged = TypeVar("_Arranged", bound=Shaped)


class Kernel:
    """Puts an implementation's arguments in the form that it declared, and builds its PrimFunc.

    `arrives` is the layout of the first input, which settles a declared layout of "any".
    """

    def __init__(
        self,
        implementation: Implementation,
        workload: Workload,
        cfg: Config,
        arrives: str = layouts.PLAIN,
    ) -> None:
        self.implementation = implementation
        self.workload = workload
        self.cfg = cfg
        #: The workload as the implementation sees it.
        self.seen = with_dtype(workload, "float32") if implementation.widens else workload
        if implementation.registers:
            cfg.hardware = replace(cfg.hardware, registers=implementation.registers)
        self.layout, self.out_layout = implementation.layouts_for(arrives)
        #: The layout of each of the workload's arguments, and of each of its results.
        self.reads, self.writes = implementation.operand_layouts(workload, arrives)
        self._operands, self._results = workloads.arguments(workload), workloads.results(workload)
        tensors = zip((*self._operands, *self._results), (*self.reads, *self.writes), strict=True)
        if any(len(each.shape) != 4 and layout != layouts.PLAIN for each, layout in tensors):
            raise Error(f"{implementation.name} asks for a 4-D layout, but is given {workload}.")
        space = sizes.current.get()
        #: With open sizes, its function takes each name's value too.
        self.variables = space.variables["int32"] if space and sizes.is_open(workload) else {}
        self.out_shapes = [
            layouts.physical_shape(each.shape, layout, cfg.hardware.lanes)
            for each, layout in zip(self._results, self.writes, strict=True)
        ]

    @property
    def out_shape(self) -> Shape:
        """The shape in memory of the first result."""
        return self.out_shapes[0]

    def arguments(
        self,
        plain: Sequence[_Tensor],
        arrange: Callable[[_Tensor, str], _Arranged],
        contents: Callable[[_Tensor], Any] = np.asarray,
    ) -> list[_Arranged | np.ndarray]:
        """The kernel's inputs, given `workloads.arguments`. Tables follow the workload's own.

        `arrange(tensor, layout)` lays out the data and the operands that are shaped like the
        output. `contents(tensor)` gives any other as a NumPy array or a stand-in for one.
        """
        found: list[Any] = []
        for operand, layout, tensor in zip(self._operands, self.reads, plain, strict=True):
            if operand.role in (DATA, LIKE_OUTPUT):
                found.append(arrange(tensor, layout))
            elif operand.role == CHANNEL and self.out_layout == layouts.BLOCKED:
                found.append(layouts.pad_axis(contents(tensor), 0, self.cfg.hardware.lanes))
            else:
                found.append(contents(tensor))
        pack, tables = self.implementation.pack, self.implementation.tables
        places = [at for at, each in enumerate(self._operands) if each.role == WEIGHT]
        with self._blaming("weight transform"):
            if pack and len(places) == 1:
                found[places[0]] = pack(self.cfg, self.seen, found[places[0]])
            elif pack and places:
                packed = pack(self.cfg, self.seen, [found[at] for at in places])
                for at, weight in zip(places, packed, strict=True):
                    found[at] = weight
            constants = list(tables(self.cfg, self.seen)) if tables else []
        own = len(self.workload.inputs)
        return [*found[:own], *constants, *found[own:]]

    def weight_positions(self, count: int) -> list[int]:
        """Where the weights are among the `count` inputs that `arguments` gave."""
        own, tables = len(self.workload.inputs), count - len(self._operands)
        places = (at for at, each in enumerate(self._operands) if each.role == WEIGHT)
        return [at if at < own else at + tables for at in places]

    def numpy_arguments(self, plain: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`arguments` for NumPy arrays."""
        lanes = self.cfg.hardware.lanes
        arrays = self.arguments(plain, lambda array, layout: layouts.arrange(array, layout, lanes))
        return [np.asarray(array, order="C") for array in arrays]

    def define(self, arguments: Sequence[Shaped]) -> "Definition":
        """Run the compute on tensors of the shapes and dtypes of `arguments`."""
        names = [each.name for each in self.workload.inputs]
        names += [f"operand{index}" for index in range(len(arguments) - len(names))]
        dtypes = [str(each.dtype) for each in (*arguments, *self._results)]
        narrow = [at for at, it in enumerate(dtypes) if self.implementation.widens and it == HALF]
        with self._blaming("compute"), layouts.noting_views() as views, sizes.in_a_kernel():
            inputs = [
                te.placeholder(
                    tuple(it.shape), "float32" if at in narrow else dtypes[at], name=name
                )
                for at, (it, name) in enumerate(zip(arguments, names, strict=True))
            ]
            outputs = self._checked(self.implementation.compute(self.cfg, self.seen, *inputs))
            used = {views.get(each.op, each.op): each for each in _placeholders(outputs)}
            tensors = [*(used.get(tensor.op, tensor) for tensor in inputs), *outputs]
            return Definition(self, tensors, [tuple(each.shape) for each in arguments], narrow)

    def _checked(self, made: object) -> list[te.Tensor]:
        outputs = list(made) if isinstance(made, Sequence) else [made]
        dtypes = [each.dtype for each in workloads.results(self.seen)]
        if [isinstance(each, te.Tensor) and str(each.dtype) for each in outputs] != dtypes:
            wanted = " and ".join(f"one {dtype} TE tensor" for dtype in dtypes)
            raise Error(f"The compute of {self.implementation.name} must return {wanted}.")
        for each in zip(outputs, self._results, self.out_shapes, self.writes, strict=True):
            self._check_shape(*each)
        return outputs

    def _check_shape(self, out: te.Tensor, result: Operand, wanted: Shape, layout: str) -> None:
        with sizes.in_a_kernel(False):
            shape = tuple(map(sizes.whole, out.shape))
            is_whole = math.prod(shape) == math.prod(wanted)
        # The model's equations may respell a part of one product, and not of the other.
        is_whole = is_whole or math.prod(map(sizes.whole, out.shape)) == math.prod(wanted)
        permuted = shape != wanted and Counter(shape) == Counter(wanted)
        # That is most likely a user's NHWC for NCHW. Our own views can look so by chance.
        mistaken = permuted and len(shape) == 4 and not self.implementation.is_builtin
        if not is_whole or mistaken:
            raise Error(
                f"The compute of {self.implementation.name} returns the shape {shape} for "
                f"{self.workload}.",
                f"In the layout {layout}, `{result.name}` must be {wanted}.",
            )

    def _blaming(self, part: str) -> contextlib.AbstractContextManager[None]:
        return blaming(f"The {part} of {self.implementation.name} failed on {self.workload}")


class Definition:
    """A kernel's compute: its TE tensors, inputs first, and the shapes that callers pass."""

    def __init__(
        self, kernel: Kernel, tensors: list[te.Tensor], input_shapes: list[Shape], narrow: list[int]
    ) -> None:
        """The tensors at `narrow` are computed with as float32, but kept as float16."""
        self._halves = narrow
        self.kernel = kernel
        self.tensors = tensors
        self.shapes = [*input_shapes, *kernel.out_shapes]
        self.prim_func: tirx.PrimFunc = te.create_prim_func([*tensors, *kernel.variables.values()])

    def scheduled(self, replacement: Schedule | None = None) -> tirx.PrimFunc:
        """The PrimFunc under the implementation's schedule, or under a replacement for it."""
        kernel = self.kernel
        # With some open sizes, TVM fails to prove that a stage covers what is read of it.
        sch = s_tir.Schedule(self.prim_func, enable_check=not kernel.variables or bool(replacement))
        with (
            kernel._blaming("replaced schedule" if replacement else "schedule"),
            sizes.in_a_kernel(),
        ):
            (replacement or kernel.implementation.schedule)(kernel.cfg, kernel.seen, sch)
        func, run = sch.mod["main"], kernel.implementation.half_run
        func = func.with_attr(halves.RUN, run) if run else func
        if isinstance(kernel.cfg.hardware, Cpu) and kernel.cfg.hardware.arch == "aarch64":
            func = func.with_attr(neon.MARK, True)
        return half_storage.narrowed(func, self._halves) if self._halves else func

    def lowered(self, replacement: Schedule | None = None) -> tirx.PrimFunc:
        """`scheduled`, ready for `tirx.build`, with arguments of `shapes`."""
        return lower(self.scheduled(replacement), self.kernel.cfg.hardware, self.shapes)


def lower(
    func: tirx.PrimFunc, hardware: Cpu | Gpu, shapes: Sequence[tuple[int, ...]] | None = None
) -> tirx.PrimFunc:
    """A scheduled function without its blocks, in the way that suits a `Cpu` or a `Gpu`."""
    return (gpu_lowering.lower if isinstance(hardware, Gpu) else lowering.lower)(func, shapes)


def _placeholders(outputs: list[te.Tensor]) -> list[te.Tensor]:
    """The placeholders that `outputs` read."""
    found, seen, pending = [], set(), list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor.op in seen:
            continue
        seen.add(tensor.op)
        if isinstance(tensor.op, te.PlaceholderOp):
            found.append(tensor)
        pending.extend(tensor.op.input_tensors)
    return found
