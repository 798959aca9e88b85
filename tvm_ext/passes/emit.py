"""Turns a graph back into Relax, in the layouts that `propagation` gives its values.

A value has a form for each layout that someone asks of it. It stays in float16 if a layer made it
so, until a reader asks for another type.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax, sym, te, tirx

from tvm_ext import workloads
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue, layouts, spectra
from tvm_ext.kernels.half_storage import HALF
from tvm_ext.kernels.layouts import BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.ops.padding import bordered
from tvm_ext.passes import algebra, concat_in_place, graph, planes, precision, propagation
from tvm_ext.passes.graph import (
    Anchor,
    Concat,
    Constant,
    Dequantize,
    Elementwise,
    Opaque,
    Outer,
    Pad,
    Planes,
    Quantize,
    Reshape,
    Result,
    Transpose,
    Tuple,
    Value,
)
from tvm_ext.passes.kernels import Kernels
from tvm_ext.passes.lift import Graph
from tvm_ext.passes.runtime_array import RuntimeArray
from tvm_ext.support import sizes
from tvm_ext.workloads import Step


@dataclass(frozen=True)
class _Operand:
    """A kernel's argument that is already laid out."""

    expr: relax.Expr
    shape: tuple[int, ...]
    dtype: str


def _const(array: np.ndarray) -> relax.Expr:
    constant = relax.const(np.array(array, order="C", copy=None), str(array.dtype))
    spectra.note(constant.value, array)
    return constant


class Emitter:
    """Emits one graph into the builder's current dataflow block."""

    def __init__(self, builder: relax.BlockBuilder, kernels: Kernels) -> None:
        self.builder, self.kernels = builder, kernels
        self.lanes = kernels.hardware.lanes
        self._forms: dict[tuple[Value, str], relax.Expr] = {}
        self._casts: dict[tuple[Value, str, str], relax.Expr] = {}
        self._unreshaped: dict[relax.Expr, relax.Expr] = {}
        self._layouts: dict[Value, propagation.Forms] = {}
        self._bound: set[relax.Var] = set()

    def emit(self, block: Graph) -> None:
        """Emit every value, and bind the block's outputs to their old variables."""
        halves = precision.read_as_halves(block.roots)
        for value in graph.in_order(block.roots):
            chosen = value.op.chosen.implementation if isinstance(value.op, Anchor) else None
            forms = self._layouts[value] = propagation.forms(value, self._made, self.lanes, chosen)
            # These are emitted only when they are asked for, and often not at all.
            if not isinstance(value.op, Constant | Transpose | Reshape | Tuple):
                made = self._make(value, forms)
                if sizes.is_open(value.shape):
                    shape = layouts.physical_shape(value.shape, forms.made, self.lanes)
                    made = self._spelt(made, relax.ShapeExpr(list(shape)))
                rounds = value in halves and isinstance(value.op, Elementwise | Step | Concat)
                self._forms[value, forms.made] = self._cast(made, HALF) if rounds else made
        for var, value in block.outputs:
            self._bind(var, value)

    def form(self, value: Value, layout: str = PLAIN) -> relax.Expr:
        """`value` in `layout` and in its own type, converted if need be.

        Each reader has a cast of its own, which then fuses with it.
        """
        stored = self._stored(value, layout)
        return self._cast(stored, value.dtype) if value.is_tensor else stored

    def _cast(self, expr: relax.Expr, dtype: str) -> relax.Expr:
        same = str(expr.ty.dtype) == dtype
        return expr if same else self.builder.emit(relax.op.astype(expr, dtype))

    def _argument(self, value: Value, layout: str, dtype: str) -> relax.Expr:
        """`value` as a layer reads it."""
        if value.array is not None and value.dtype != dtype:
            return _const(layouts.arrange(value.array.astype(dtype), layout, self.lanes))
        if (value, layout, dtype) not in self._casts:
            self._casts[value, layout, dtype] = self._cast(self._stored(value, layout), dtype)
        return self._casts[value, layout, dtype]

    def _stored(self, value: Value, layout: str = PLAIN) -> relax.Expr:
        if (value, layout) not in self._forms:
            self._forms[value, layout] = self._derive(value, layout)
        return self._forms[value, layout]

    def _made(self, value: Value) -> str:
        """The layout in which `value` is made. Reshapes for broadcasting are not in the graph."""
        return self._layouts[value].made if value in self._layouts else PLAIN

    def _derive(self, value: Value, layout: str) -> relax.Expr:
        emit, made = self.builder.emit, self._made(value)
        match value.op:
            case Constant(array):
                return _const(layouts.arrange(array, layout, self.lanes))
            case Transpose(axes):
                (reads,) = self._layouts[value].reads
                if layout == made != reads:
                    return self._stored(value.inputs[0], reads)
                if layout == PLAIN:
                    return emit(relax.op.permute_dims(self._stored(value.inputs[0]), axes))
            case Reshape() if layout == PLAIN:
                return self._reshaped(self._stored(value.inputs[0]), value.shape)
            case Tuple():
                return emit(relax.Tuple([self.form(field) for field in value.inputs]))

        if BLOCKED not in (made, layout) and 1 in (value.shape[1], math.prod(value.shape[2:])):
            shape = layouts.physical_shape(value.shape, layout, self.lanes)
            return self._reshaped(self._stored(value, made), shape)

        def convert(data: te.Tensor) -> te.Tensor:
            return layouts.convert(data, value.shape, made, layout, self.lanes)

        return self._emit_te(convert, f"to_{layout}", self._stored(value, made))

    def _reshaped(self, expr: relax.Expr, shape: tuple[int, ...]) -> relax.Expr:
        """TVM would fuse two reshapes into a copy."""
        source = self._unreshaped.get(expr, expr)
        result = self.builder.emit(relax.op.reshape(source, sizes.expressions(shape)))
        self._unreshaped[result] = source
        return result

    def _spelt(self, expr: relax.Expr, shape: relax.ShapeExpr) -> relax.Expr:
        """`expr` under `shape`, if only the rules on named sizes say that it has that already."""
        pairs = zip(expr.ty.shape.values, shape.values, strict=True)
        if all(itertools.starmap(sym.Analyzer().can_prove_equal, pairs)):
            return expr
        return self.builder.emit(relax.op.reshape(expr, shape))

    def _emit_te(
        self, compute: Callable[..., te.Tensor], name: str, *args: relax.Expr
    ) -> relax.Var:
        return self.builder.emit_te(compute, *args, primfunc_name_hint=name)

    def _bind(self, var: relax.Var, value: Value) -> None:
        is_itself = isinstance(value.op, Outer) and value.op.expr.same_as(var)
        if var not in self._bound and not is_itself:
            form = self.form(value)
            form = self._spelt(form, var.ty.shape) if sizes.is_open(value.shape) else form
            self.builder.emit_normalized(relax.VarBinding(var, form))
            self._bound.add(var)

    def _make(self, value: Value, forms: propagation.Forms) -> relax.Expr:
        """`value` in the layout `forms.made`."""
        emit = self.builder.emit
        match value.op:
            case Outer(expr):
                return expr
            case Opaque(binding, free_vars):
                for var, source in zip(free_vars, value.inputs, strict=True):
                    self._bind(var, source)
                self.builder.emit_normalized(binding)
                self._bound.add(binding.var)
                return binding.var
            case Anchor() as anchor:
                return self._layer(anchor, value.inputs)
            case Result(index):
                return emit(relax.TupleGetItem(self.form(value.inputs[0], *forms.reads), index))
            case Elementwise(name):
                return emit(relax.Call(tvm.ir.Op.get(f"relax.{name}"), self._operands(value)))
            case Step() as step:
                return self._step(step, self._operands(value))
            case Quantize(grid) | Dequantize(grid):
                convert = (
                    relax.op.quantize if isinstance(value.op, Quantize) else relax.op.dequantize
                )
                given = relax.const(grid.scale, "float32"), relax.const(grid.zero, "int32")
                data = self.form(value.inputs[0], forms.made)
                return emit(convert(data, *given, out_dtype=value.dtype))
            case Concat(axis):
                return self._concat(value, axis, forms.made)
            case Pad(widths):
                return self._pad(value.inputs[0], widths, forms.made)
            case Planes() as spanned:
                compute = functools.partial(planes.compute, spanned)
                return self._emit_te(compute, "planes", self._stored(value.inputs[0], forms.made))
        raise AssertionError(value.op)

    def _layer(self, anchor: Anchor, inputs: list[Value]) -> relax.Expr:
        kernel = self.kernels.kernel(anchor, self._made(inputs[0]))

        def arrange(wanted: tuple[Value, str], layout: str) -> _Operand:
            tensor, dtype = wanted
            shape = layouts.physical_shape(tensor.shape, layout, self.lanes)
            return _Operand(self._argument(tensor, layout, dtype), shape, dtype)

        def contents(wanted: tuple[Value, str]) -> np.ndarray | RuntimeArray:
            tensor, dtype = wanted
            if tensor.array is None:
                return RuntimeArray(self.builder, self._argument(tensor, PLAIN, dtype))
            return tensor.array.astype(dtype, copy=False)

        wanted = [each.dtype for each in workloads.arguments(anchor.workload)]
        if kernel.implementation.converts:
            wanted[0] = str(self._stored(inputs[0], kernel.layout).ty.dtype)
        arguments = kernel.arguments(list(zip(inputs, wanted, strict=True)), arrange, contents)
        exprs = [_const(each) if isinstance(each, np.ndarray) else each.expr for each in arguments]
        if kernel.variables and (space := sizes.current.get()):
            exprs += [each.astype("int32") for each in space.variables["int64"].values()]
        callee = self.kernels.function(anchor, kernel, arguments)
        dtypes = (each.dtype for each in workloads.results(anchor.workload))
        types = list(map(relax.TensorType, sizes.expressions(kernel.out_shapes), dtypes))
        return self.builder.emit(relax.call_tir(callee, exprs, types), anchor.name)

    def _operands(self, value: Value) -> list[relax.Expr]:
        """The inputs of an elementwise value, in forms that broadcast against each other."""
        made, reads = self._layouts[value]
        if made == PLAIN:
            return [self.form(each) for each in value.inputs]
        operands = []
        for each, layout in zip(value.inputs, reads, strict=True):
            shape = (1,) * (4 - len(each.shape)) + each.shape + (1,) * (layout == PLAIN)
            operands.append(self.form(algebra.reshape(each, shape), layout))
        return operands

    def _step(self, step: Step, operands: list[relax.Expr]) -> relax.Expr:
        def compute(data: te.Tensor, *slopes: te.Tensor) -> te.Tensor:
            def element(*at: tirx.Var) -> tirx.Expr:
                others = [
                    slope(*(0 if size == 1 else i for i, size in zip(at, slope.shape, strict=True)))
                    for slope in slopes
                ]
                return epilogue.apply_step(step, data(*at), *others)

            return te.compute(data.shape, element, step.kind)

        return self._emit_te(compute, step.kind, *operands)

    def _concat(self, value: Value, axis: int, layout: str) -> relax.Expr:
        parts = [self.form(each, layout) for each in value.inputs]
        contiguous = (layout, axis, value.shape[0]) == (BLOCKED, 1, 1)
        if contiguous and value.dtype == "float32" and isinstance(self.kernels.hardware, Cpu):
            return self.builder.emit(concat_in_place.call(self.builder, parts))
        axis = graph.TO_NCHW[axis] if layout == CHANNELS_LAST else axis
        return self.builder.emit(relax.op.concat(parts, axis))

    def _pad(self, data: Value, widths: Sequence[tuple[int, int]], layout: str) -> relax.Expr:
        axes = graph.TO_NHWC if layout == CHANNELS_LAST else range(len(widths))
        if sizes.is_open(widths):
            margins = [*(widths[axis] for axis in axes), *[(0, 0)] * (layout == BLOCKED)]
            return self.builder.emit(bordered(self.builder, self._stored(data, layout), margins))
        if layout != BLOCKED:
            flat = [side for axis in axes for side in widths[axis]]
            return self.builder.emit(relax.op.nn.pad(self._stored(data, layout), flat))

        def compute(blocked: te.Tensor) -> te.Tensor:
            return layouts.pad_blocked(blocked, data.shape, widths)

        return self._emit_te(compute, "pad", self._stored(data, BLOCKED))
