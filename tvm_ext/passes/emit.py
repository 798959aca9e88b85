"""Turns a graph back into Relax, and chooses layouts on the way.

A value has a form for each layout that someone asks of it. Operators that do not care stay in
the layout of their inputs, so channels remain blocked from one convolution to the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.layouts import BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.passes import algebra, concat_in_place, graph
from tvm_ext.passes.graph import TO_NCHW, TO_NHWC, Value
from tvm_ext.passes.kernels import Kernels
from tvm_ext.passes.lift import Graph
from tvm_ext.passes.runtime_array import RuntimeArray


@dataclass(frozen=True)
class _Operand:
    """A kernel's argument that is already laid out."""

    expr: relax.Expr
    shape: tuple[int, ...]
    dtype: str = "float32"


def _const(array: Any) -> relax.Expr:
    return relax.const(np.array(array, order="C", copy=None), str(array.dtype))


class Emitter:
    """Emits one graph into the builder's current dataflow block."""

    def __init__(self, builder: relax.BlockBuilder, kernels: Kernels) -> None:
        self.builder, self.kernels = builder, kernels
        self.lanes = kernels.hardware.lanes
        self._forms: dict[tuple[Value, str], relax.Expr] = {}
        self._blocked: set[Value] = set()
        self._bound: set[relax.Var] = set()

    def emit(self, block: Graph) -> None:
        """Emit every value, and bind the block's outputs to their old variables."""
        for value in graph.in_order(block.roots):
            if value.op not in ("constant", "transpose", "reshape", "tuple"):
                self._make(value)
        for var, value in block.outputs:
            self._bind(var, value)

    def form(self, value: Value, layout: str = PLAIN) -> relax.Expr:
        """`value` in `layout`, converted if need be."""
        if (value, layout) not in self._forms:
            self._forms[value, layout] = self._derive(value, layout)
        return self._forms[value, layout]

    def _derive(self, value: Value, layout: str) -> relax.Expr:
        emit = self.builder.emit
        if value.array is not None:
            return _const(layouts.arrange(value.array, layout, self.lanes))
        if value.op == "transpose" and (value.attrs, layout) == (TO_NCHW, CHANNELS_LAST):
            return self.form(value.inputs[0])
        if value.op == "transpose" and (value.attrs, layout) == (TO_NHWC, PLAIN):
            return self.form(value.inputs[0], CHANNELS_LAST)
        if layout == PLAIN and value.op == "transpose":
            return emit(relax.op.permute_dims(self.form(value.inputs[0]), value.attrs))
        if layout == PLAIN and value.op == "reshape":
            return emit(relax.op.reshape(self.form(value.inputs[0]), value.shape))
        if value.op == "tuple":
            return emit(relax.Tuple([self.form(field) for field in value.inputs]))
        made = [each for each in (BLOCKED, CHANNELS_LAST) if (value, each) in self._forms]
        from_nhwc = value.op == "transpose" and value.attrs == TO_NCHW
        source = CHANNELS_LAST if from_nhwc else made[0] if made else PLAIN

        def convert(data: te.Tensor) -> te.Tensor:
            return layouts.convert(data, value.shape, source, layout, self.lanes)

        return self._emit_te(convert, f"to_{layout}", self.form(value, source))

    def _emit_te(self, compute: Callable[..., Any], name: str, *args: relax.Expr) -> relax.Var:
        return self.builder.emit_te(compute, *args, primfunc_name_hint=name)

    def _bind(self, var: relax.Var, value: Value) -> None:
        if var not in self._bound and not (value.op == "outer" and value.attrs.same_as(var)):
            self.builder.emit_normalized(relax.VarBinding(var, self.form(value)))
            self._bound.add(var)

    def _make(self, value: Value) -> None:
        layout, expr = getattr(self, f"_make_{value.op}")(value)
        self._forms[value, layout] = expr
        if layout == BLOCKED:
            self._blocked.add(value)

    def _make_outer(self, value: Value) -> tuple[str, relax.Expr]:
        return PLAIN, value.attrs

    def _make_opaque(self, value: Value) -> tuple[str, relax.Expr]:
        binding = value.attrs.binding
        for var, source in zip(value.attrs.free_vars, value.inputs, strict=True):
            self._bind(var, source)
        self.builder.emit_normalized(binding)
        self._bound.add(binding.var)
        return PLAIN, binding.var

    def _make_layer(self, value: Value) -> tuple[str, relax.Expr]:
        data = value.inputs[0]
        kernel = self.kernels.kernel(value.attrs, BLOCKED if data in self._blocked else PLAIN)

        def arrange(tensor: Value, layout: str) -> _Operand:
            shape = layouts.physical_shape(tensor.shape, layout, self.lanes)
            return _Operand(self.form(tensor, layout), shape)

        def contents(tensor: Value) -> Any:
            known = tensor.array
            return RuntimeArray(self.builder, self.form(tensor)) if known is None else known

        arguments = kernel.arguments(value.inputs, arrange, contents)
        exprs = [_const(each) if isinstance(each, np.ndarray) else each.expr for each in arguments]
        callee = self.kernels.function(value.attrs, kernel, arguments)
        call = relax.call_tir(callee, exprs, relax.TensorType(kernel.out_shape, "float32"))
        return kernel.out_layout, self.builder.emit(call, value.attrs.name)

    def _broadcast_operands(self, value: Value) -> tuple[str, list[relax.Expr]]:
        """The inputs of an elementwise value, blocked if one that has all the channels is."""
        blocked = [each for each in value.inputs if each in self._blocked]
        if len(value.shape) != 4 or not any(each.shape[1] == value.shape[1] for each in blocked):
            return PLAIN, [self.form(each) for each in value.inputs]
        operands = []
        for each in value.inputs:
            shape = (1,) * (4 - len(each.shape)) + each.shape
            if shape[1] != value.shape[1]:
                # One channel broadcasts over the blocks and over the lanes alike.
                operands.append(self.form(algebra.reshape(each, (*shape, 1))))
            else:
                operands.append(self.form(algebra.reshape(each, shape), BLOCKED))
        return BLOCKED, operands

    def _make_elementwise(self, value: Value) -> tuple[str, relax.Expr]:
        layout, operands = self._broadcast_operands(value)
        return layout, self.builder.emit(
            relax.Call(tvm.ir.Op.get(f"relax.{value.attrs}"), operands)
        )

    def _make_step(self, value: Value) -> tuple[str, relax.Expr]:
        layout, operands = self._broadcast_operands(value)

        def compute(data: te.Tensor, *slopes: te.Tensor) -> te.Tensor:
            def element(*at: Any) -> Any:
                others = [
                    slope(*(0 if size == 1 else i for i, size in zip(at, slope.shape, strict=True)))
                    for slope in slopes
                ]
                return epilogue.apply_step(value.attrs, data(*at), *others)

            return te.compute(data.shape, element, value.attrs.kind)

        return layout, self._emit_te(compute, value.attrs.kind, *operands)

    def _make_concat(self, value: Value) -> tuple[str, relax.Expr]:
        parts, axis = value.inputs, value.attrs
        layout = PLAIN
        if any(each in self._blocked for each in parts):
            aligned = all(each.shape[1] % self.lanes == 0 for each in parts[:-1])
            layout = BLOCKED if axis != 1 or aligned else PLAIN
        forms = [self.form(each, layout) for each in parts]
        contiguous = (layout, axis, value.shape[0]) == (BLOCKED, 1, 1)
        if contiguous and isinstance(self.kernels.hardware, Cpu):
            return layout, self.builder.emit(concat_in_place.call(self.builder, forms))
        return layout, self.builder.emit(relax.op.concat(forms, axis))

    def _make_pad(self, value: Value) -> tuple[str, relax.Expr]:
        (data,), widths = value.inputs, value.attrs
        if data not in self._blocked or widths[1][0]:
            flat = [side for pair in widths for side in pair]
            return PLAIN, self.builder.emit(relax.op.nn.pad(self.form(data), flat))

        def compute(blocked: te.Tensor) -> te.Tensor:
            return layouts.pad_blocked(blocked, data.shape, widths)

        return BLOCKED, self._emit_te(compute, "pad", self.form(data, BLOCKED))
