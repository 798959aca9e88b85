"""Turns a dataflow block into a graph. What it does not understand stays an opaque binding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_ext import workloads
from tvm_ext.ops import origin
from tvm_ext.passes import algebra, planes, recognisers
from tvm_ext.passes.anchors import Anchors
from tvm_ext.passes.graph import Grid, Op, Opaque, Outer, Tuple, Value, constant
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.relax_utils import is_static, op_name, static_shape, tensor_types
from tvm_ext.workloads.base import DTYPES, recognising
from tvm_ext.workloads.quantized import BYTES, bounds

#: Kernels index with 32 bits; this leaves room for padding and for Winograd's larger tiles.
_MAX_ELEMENTS = 2**28
#: Below this, floats have too few digits to hold a multiple of a scale.
_LEAST_SCALE = 1e-37
_RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten", "nn.batch_flatten")


@dataclass
class Graph:
    """`kept` are the bindings that must run whether or not `outputs` need them."""

    kept: list[Value]
    outputs: list[tuple[relax.Var, Value]]
    #: What each of the block's variables and arguments became.
    values: dict[relax.Expr, Value]
    #: The block as it was.
    bindings: Sequence[relax.Binding]

    @property
    def roots(self) -> list[Value]:
        """Everything that must be computed."""
        return [*self.kept, *(value for _, value in self.outputs)]


def lift(block: relax.DataflowBlock, builder: relax.BlockBuilder, anchors: Anchors) -> Graph:
    """The graph of `block`, which belongs to the builder's module."""
    lifter = _Lifter(builder, anchors)
    for binding in block.bindings:
        lifter.bind(binding)
    visible = [each.var for each in block.bindings if not isinstance(each.var, relax.DataflowVar)]
    outputs = [(var, lifter.values[var]) for var in visible]
    return Graph(lifter.kept, outputs, lifter.values, block.bindings)


def _described(op: Op, inputs: list[Value], ty: relax.Type) -> Value:
    shape = static_shape(ty)
    return Value(op, inputs) if shape is None else Value(op, inputs, shape, str(ty.dtype))


def _fits(values: Sequence[Value]) -> bool:
    """Whether a kernel of a strategy could take these."""
    counts = (math.prod(it.shape) for it in values)
    # The rules on named sizes keep open ones within bounds.
    sized = all(sizes.is_open(each) or 0 < each <= _MAX_ELEMENTS for each in counts)
    return sized and all(it.dtype in DTYPES for it in values)


def _are_floats(values: Sequence[Value]) -> bool:
    """Whether `algebra`'s arithmetic can take these."""
    return _fits(values) and all(each.dtype == "float32" for each in values)


class _Lifter:
    def __init__(self, builder: relax.BlockBuilder, anchors: Anchors) -> None:
        self.builder, self.anchors = builder, anchors
        self.mod = builder.get()
        self.values: dict[relax.Expr, Value] = {}
        self.kept: list[Value] = []

    def bind(self, binding: relax.Binding) -> None:
        var, expr = binding.var, binding.value
        result = _described(Outer(var), [], var.ty)
        ordinary = isinstance(binding, relax.VarBinding) and (result.is_tensor or is_static(var.ty))
        try:
            value = self._understand(expr, result) if ordinary else None
        except sizes.NotStatic:
            value = None
        if value is None or (value.is_tensor, value.shape) != (result.is_tensor, result.shape):
            free = tuple(relax.analysis.free_vars(expr))
            given = (
                arg for arg in getattr(expr, "args", ()) if isinstance(arg.ty, relax.TensorType)
            )
            opaque = Opaque(binding, free, tuple(map(self._of, given)) if op_name(expr) else ())
            value = _described(opaque, list(map(self._of, free)), var.ty)
            calls_out = isinstance(expr, relax.Call) and "packed" in (op_name(expr) or "packed")
            if not ordinary or calls_out:
                self.kept.append(value)
            elif all(x.array is not None for x in value.inputs) and not sizes.is_open(value.shape):
                value = self._evaluated(expr, free) or value
        self.values[var] = value

    def _of(self, expr: relax.Expr) -> Value:
        """The value of an argument."""
        if expr not in self.values:
            is_tensor = isinstance(expr, tvm.ir.GenericConst) and static_shape(expr.ty) is not None
            if is_tensor and str(expr.ty.dtype) in DTYPES:
                self.values[expr] = constant(expr.value.numpy())
            elif isinstance(expr, relax.Tuple):
                self.values[expr] = Value(Tuple(), list(map(self._of, expr.fields)))
            else:
                self.values[expr] = _described(Outer(expr), [], expr.ty)
        return self.values[expr]

    def _emit(self, call: relax.Expr) -> relax.Var:
        call = self.builder.normalize(call)
        var = relax.DataflowVar("raised", call.ty)
        self.bind(relax.VarBinding(var, call))
        return var

    def _applied(
        self, operator: Callable[..., relax.Expr], tensors: Sequence[Value], *attributes: object
    ) -> Value:
        given = [relax.DataflowVar("raised", relax.TensorType(x.shape, x.dtype)) for x in tensors]
        self.values.update(zip(given, tensors, strict=True))
        return self._of(self._emit(operator(*given, *attributes)))

    def _evaluated(self, expr: relax.Expr, free: Sequence[relax.Var]) -> Value | None:
        """An operator of constants that NumPy has no rule for here, folded by TVM."""
        if not op_name(expr) or str(getattr(expr.ty, "dtype", "")) not in DTYPES:
            return None
        called = expr.args[:1] if op_name(expr) == "relax.call_tir" else []
        builder = relax.BlockBuilder(tvm.IRModule({var: self.mod[var] for var in called}))
        with builder.function("folded", []):
            with builder.dataflow():
                for var in free:
                    known = relax.const(self.values[var].array, self.values[var].dtype)
                    builder.emit_normalized(relax.VarBinding(var, known))
                result = builder.emit_output(expr)
            builder.emit_func_output(result)
        transform = relax.transform
        # FoldConstant would legalize by itself, but with TVM's own definitions.
        steps = [
            transform.CanonicalizeBindings(),
            transform.LegalizeOps(),
            transform.FoldConstant(),
        ]
        body = tvm.transform.Sequential(steps)(builder.get())["folded"].body
        last = body.blocks[-1].bindings[-1].value if body.blocks else body.body
        return self._of(last) if isinstance(last, tvm.ir.GenericConst) else None

    def _understand(self, expr: relax.Expr, result: Value) -> Value | None:
        """`result` has the shape and the dtype of `expr`."""
        if isinstance(expr, relax.Var | tvm.ir.GenericConst | relax.Tuple):
            return self._of(expr)
        if isinstance(expr, relax.TupleGetItem):
            whole = self._of(expr.tuple_value)
            return whole.inputs[expr.index] if whole.op == Tuple() else None
        name = op_name(expr).removeprefix("relax.")
        if name == "call_tir":
            return self._raised(expr)
        if not name or not expr.args:
            return None
        if declared := self._declared(expr):
            return declared
        if name == "nn.conv3d":
            data, weight = map(self._of, expr.args)
            with self.anchors.named(planes.STEM):
                return planes.as_conv2d(expr, data, weight, self._applied)
        if name == "concat":
            parts = self._of(expr.args[0])
            known = parts.op == Tuple() and all(each.shape for each in parts.inputs)
            axis = expr.attrs.axis
            if not known or axis is None or any(0 in p.shape for p in parts.inputs):
                return None
            return algebra.concat(parts.inputs, int(axis) % expr.ty.ndim)
        tensors = [self._of(arg) for arg in expr.args if isinstance(arg.ty, relax.TensorType)]
        if not tensors or not all(each.is_tensor for each in tensors):
            return None
        if moved := _data_movement(name, expr, tensors):
            return moved
        if name == "nn.batch_norm" and _are_floats(tensors):
            return _batch_norm(expr.attrs, *tensors)
        touched = [*tensors, result]
        if name in algebra.ELEMENTWISE:
            plain = _are_floats(touched) and len(tensors) == len(expr.args)
            return algebra.elementwise(name, *tensors) if plain else None
        if not _fits(touched) or all(each.array is not None for each in tensors):
            return None
        if layer := self.anchors.recognised(expr, tensors):
            return layer
        return _activation(name, expr, *tensors) if _are_floats(touched) else None

    def _declared(self, call: relax.Call) -> Value | None:
        """The call as a workload that names its operator. A tuple counts as its fields."""
        if not recognising(op_name(call)):
            return None
        given = (arg for arg in call.args if isinstance(arg.ty, relax.TensorType | relax.TupleType))
        values = map(self._of, given)
        tensors = [each for it in values for each in (it.inputs if it.op == Tuple() else [it])]
        results = [_described(Outer(call), [], ty) for ty in tensor_types(call.ty)]
        if not _fits([*tensors, *results]) or all(it.array is not None for it in tensors):
            return None
        return self.anchors.declared(call, tensors)

    def _raised(self, call: relax.Call) -> Value | None:
        """The operators that a PrimFunc was made from."""
        note, inputs = origin.read(self.mod[call.args[0]]), list(call.args[1].fields)
        if "steps" in note:
            return self._of(origin.replay(note, inputs, self._emit))
        if "margins" in note and (rules := size_rules.active()):
            margins = [(rules.parsed(a), rules.parsed(b)) for a, b in note["margins"]]
            return algebra.pad(self._of(inputs[0]), margins)
        if "workload" not in note:
            return None
        workload = workloads.from_json(note["workload"])
        tensors = list(map(self._of, inputs[: len(workload.inputs)]))
        if "scales" in note:  # Its sizes are open, and so are those of the call.
            shape, out_shape = tensors[0].shape, static_shape(tensor_types(call.ty)[0])
            if not out_shape or not sizes.is_open((shape, out_shape)):
                return None
            if isinstance(workload, workloads.Resize):
                scales = tuple(note["scales"])
                workload = replace(workload, shape=shape, out_shape=out_shape, scales=scales)
            elif isinstance(workload, workloads.Recurrent):
                workload = replace(workload, steps=shape[0], batch=shape[1])
        return recognisers.noted(self.anchors, workload, tensors) if _fits(tensors) else None


def _data_movement(name: str, call: relax.Call, tensors: list[Value]) -> Value | None:
    """The operators that apply to any dtype."""
    data, attrs, rank = tensors[0], call.attrs, len(tensors[0].shape)
    arrays = [each.array for each in tensors if each.array is not None]
    if name in _RESHAPES:
        return algebra.reshape(data, tuple(map(sizes.whole, call.ty.shape.values)))
    if name == "permute_dims":
        axes = range(rank)[::-1] if attrs.axes is None else attrs.axes
        return algebra.transpose(data, [int(axis) % rank for axis in axes])
    if name == "nn.pad" and attrs.pad_mode == "constant" and attrs.pad_value == 0:
        widths = list(map(int, attrs.pad_width))
        pairs = list(zip(widths[::2], widths[1::2], strict=True))
        return algebra.pad(data, pairs) if len(pairs) == rank and min(widths) >= 0 else None
    if name == "astype" and str(attrs.dtype) == data.dtype:
        return data
    if name in ("quantize", "dequantize") and data.array is None:
        return _on_grid(name, call, *tensors)
    if len(arrays) < len(tensors) or str(getattr(call.ty, "dtype", "")) != "float32":
        return None
    if name == "astype":
        return constant(arrays[0].astype("float32"))
    if name == "dequantize":
        shape = [-1 if axis == int(attrs.axis) % rank else 1 for axis in range(rank)]
        scale, zero = (each.reshape(shape) if each.ndim else each for each in arrays[1:])
        if data.dtype not in BYTES:
            return constant(
                (arrays[0].astype("float64") - zero).astype("float32") * np.float32(scale)
            )
        size = np.abs(scale.astype("float32"))
        is_regular = zero.dtype.kind != "f" and size.min() > _LEAST_SCALE and size.max() < 1e30
        real = (arrays[0] - zero.astype("float32")) * scale.astype("float32")
        return constant(real, np.broadcast_to(size, data.shape) if is_regular else None)
    return None


def _on_grid(name: str, call: relax.Call, data: Value, scale: Value, zero: Value) -> Value | None:
    """Between float32 and bytes that have one scale."""
    step, point = algebra.scalar(scale), algebra.scalar(zero)
    real, dtype = (data.dtype, str(call.ty.dtype))[:: 1 if name == "quantize" else -1]
    if step is None or point is None or real != "float32" or dtype not in BYTES:
        return None
    low, high = bounds(dtype)
    if not _fits([data]) or not _LEAST_SCALE < step < math.inf or point not in range(low, high + 1):
        return None
    convert = algebra.quantize if name == "quantize" else algebra.dequantize
    return convert(data, Grid(step, int(point), dtype))


def _activation(name: str, call: relax.Call, data: Value, *others: Value) -> Value | None:
    if name == "nn.leakyrelu":
        return algebra.step("leaky_relu", data, float(call.attrs.alpha))
    if name == "clip" and all(isinstance(b, tirx.IntImm | tirx.FloatImm) for b in call.args[1:]):
        low, high = (float(bound.value) for bound in call.args[1:])
        return algebra.step("clip", data, low, high) if low <= high else None
    if name == "nn.prelu":
        rank = len(data.shape)
        slope = algebra.along(others[0], int(call.attrs.axis) % rank, rank)
        return algebra.step("prelu", data, operand=slope)
    return None


def _batch_norm(
    attrs: tvm.ir.Attrs, data: Value, gamma: Value, beta: Value, mean: Value, variance: Value
) -> Value | None:
    """Inference batch norm as one multiplication and one addition."""
    if attrs.training:
        return None
    apply: Callable[..., Value] = algebra.elementwise
    scale = apply("rsqrt", apply("add", variance, constant(np.float32(attrs.epsilon))))
    scale = apply("multiply", scale, gamma) if attrs.scale else scale
    centre = apply("multiply", mean, scale)
    shift = apply("subtract", beta, centre) if attrs.center else apply("negative", centre)
    rank = len(data.shape)
    scale, shift = (algebra.along(each, int(attrs.axis) % rank, rank) for each in (scale, shift))
    out = apply("add", apply("multiply", data, scale), shift)
    return Value(Tuple(), [out, mean, variance])
