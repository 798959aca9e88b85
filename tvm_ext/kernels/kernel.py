"""A kernel: one implementation applied to one workload, from its arguments to its PrimFunc."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from tvm import s_tir, te, tirx

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels import gpu_lowering, layouts, lowering
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.registry import Implementation
from tvm_ext.support.errors import Error, gist
from tvm_ext.workloads import Chain, Step, Workload, weighted
from tvm_ext.workloads.epilogue import TENSOR_STEPS


class Kernel:
    """Puts an implementation's arguments in the form that it declared, and builds its PrimFunc.

    `arrives` is the layout of the input, which settles a declared layout of "any".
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
        self.layout, self.out_layout = implementation.layouts_for(arrives)
        if len(workload.shape) != 4 and {self.layout, self.out_layout} != {layouts.PLAIN}:
            raise Error(f"{implementation.name} asks for a 4-D layout, but is given {workload}.")
        lanes = cfg.hardware.lanes
        self.out_shape = layouts.physical_shape(workload.out_shape, self.out_layout, lanes)

    def arguments(
        self,
        plain: Sequence[Any],
        arrange: Callable[[Any, str], Any],
        contents: Callable[[Any], Any] = np.asarray,
    ) -> list[Any]:
        """The kernel's inputs, given the workload's: data, [weight], one operand for each step.

        `arrange(tensor, layout)` lays out the data and the operands that are shaped like the
        output. `contents(tensor)` gives any other as a NumPy array or a stand-in for one.
        """
        parts, (data, *rest) = weighted(self.workload), plain
        weights, operands = [], []
        for part in parts:
            weights.append(contents(rest.pop(0)))
            steps = [step for step in part.epilogue if step.takes_operand]
            operands.append([self._operand(step, rest.pop(0), arrange, contents) for step in steps])
        pack, tables = self.implementation.pack, self.implementation.tables
        with self._blaming("weight transform"):
            if pack and isinstance(self.workload, Chain):
                weights = pack(self.cfg, self.workload, weights)
            elif pack and weights:
                weights = [pack(self.cfg, self.workload, weights[0])]
            constants = list(tables(self.cfg, self.workload)) if tables else []
        packed = [x for weight, own in zip(weights, operands, strict=True) for x in (weight, *own)]
        return [arrange(data, self.layout), *packed[:1], *constants, *packed[1:]]

    def _operand(
        self, step: Step, operand: Any, arrange: Callable[..., Any], contents: Callable[..., Any]
    ) -> Any:
        if step.kind in TENSOR_STEPS:
            return arrange(operand, self.out_layout)
        if self.out_layout == layouts.BLOCKED:
            return layouts.pad_axis(contents(operand), 0, self.cfg.hardware.lanes)
        return contents(operand)

    def numpy_arguments(self, plain: Sequence[np.ndarray]) -> list[np.ndarray]:
        """`arguments` for NumPy arrays."""
        lanes = self.cfg.hardware.lanes
        arrays = self.arguments(plain, lambda array, layout: layouts.arrange(array, layout, lanes))
        return [np.ascontiguousarray(array) for array in arrays]

    def define(self, arguments: Sequence[Any]) -> "Definition":
        """Run the compute on tensors of the shapes and dtypes of `arguments`."""
        roles = ["data", "weight"] if weighted(self.workload) else ["data"]
        roles += [f"operand{index}" for index in range(len(arguments) - len(roles))]
        inputs = [
            te.placeholder(tuple(each.shape), str(each.dtype), name=role)
            for each, role in zip(arguments, roles, strict=True)
        ]
        with self._blaming("compute"):
            out = self.implementation.compute(self.cfg, self.workload, *inputs)
            self._check(out)
            used = _placeholders(out)
            tensors = [*(used.get(tensor.op.name, tensor) for tensor in inputs), out]
            return Definition(self, tensors, [tuple(each.shape) for each in arguments])

    def _check(self, out: Any) -> None:
        name = self.implementation.name
        if not isinstance(out, te.Tensor) or str(out.dtype) != "float32":
            raise Error(f"The compute of {name} must return one float32 TE tensor.")
        shape = tuple(map(int, out.shape))
        permuted = shape != self.out_shape and sorted(shape) == sorted(self.out_shape)
        # That is most likely a user's NHWC for NCHW. Our own views can look so by chance.
        mistaken = permuted and len(shape) == 4 and not self.implementation.is_builtin
        if math.prod(shape) != math.prod(self.out_shape) or mistaken:
            raise Error(
                f"The compute of {name} returns the shape {shape} for {self.workload}.",
                f"In the layout {self.out_layout} it must be {self.out_shape}.",
            )

    @contextlib.contextmanager
    def _blaming(self, part: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"The {part} of {self.implementation.name} failed on {self.workload}: "
                f"{type(error).__name__}: {gist(error)}"
            ) from error


class Definition:
    """A kernel's compute: its TE tensors, inputs first, and the shapes that callers pass."""

    def __init__(
        self, kernel: Kernel, tensors: list[te.Tensor], input_shapes: list[tuple[int, ...]]
    ) -> None:
        self.kernel = kernel
        self.tensors = tensors
        self.shapes = [*input_shapes, kernel.out_shape]
        self.prim_func: tirx.PrimFunc = te.create_prim_func(tensors)

    def scheduled(self, replacement: Callable[..., Any] | None = None) -> tirx.PrimFunc:
        """The PrimFunc under the implementation's schedule, or under a replacement for it."""
        kernel = self.kernel
        sch = s_tir.Schedule(self.prim_func)
        with kernel._blaming("replaced schedule" if replacement else "schedule"):
            (replacement or kernel.implementation.schedule)(kernel.cfg, kernel.workload, sch)
        return sch.mod["main"]

    def lowered(self, replacement: Callable[..., Any] | None = None) -> tirx.PrimFunc:
        """`scheduled`, ready for `tirx.build`, with arguments of `shapes`."""
        return lower(self.scheduled(replacement), self.kernel.cfg.hardware, self.shapes)


def lower(
    func: tirx.PrimFunc, hardware: Any, shapes: Sequence[tuple[int, ...]] | None = None
) -> tirx.PrimFunc:
    """A scheduled function without its blocks, in the way that suits a `Cpu` or a `Gpu`."""
    return (gpu_lowering.lower if isinstance(hardware, Gpu) else lowering.lower)(func, shapes)


def _placeholders(out: te.Tensor) -> dict[str, te.Tensor]:
    """The placeholders that `out` reads, by name. `layouts.reshaped` keeps an argument's name."""
    found, seen, pending = {}, set(), [out]
    while pending:
        tensor = pending.pop()
        if tensor.op in seen:
            continue
        seen.add(tensor.op)
        if isinstance(tensor.op, te.PlaceholderOp):
            found[tensor.op.name] = tensor
        pending.extend(tensor.op.input_tensors)
    return found
