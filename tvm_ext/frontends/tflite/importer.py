"""Takes over the walk of TVM's TFLite importer, so each operator can go to our converters first.

The patches are on the converter's class, which covers a `from_tflite` that was imported earlier.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import tflite
import tvm
from tvm import relax

from tvm_ext._tvm import patching
from tvm_ext._tvm.builders import close_on_failure
from tvm_ext.frontends import limits, provenance, refusals
from tvm_ext.frontends.tflite import loops
from tvm_ext.frontends.tflite import ops as tflite_ops
from tvm_ext.frontends.tflite.ops import open_sizes
from tvm_ext.frontends.tflite.ops import operator as schema
from tvm_ext.frontends.tflite.ops.operator import inputs_of, outputs_of
from tvm_ext.ops import size_tensors
from tvm_ext.ops.array import Array, constant
from tvm_ext.ops.quantization import Quantization
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import NotStatic, const, dims, dtype_of, static, value_of
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error, notice
from tvm_ext.support.sizes import is_open

if TYPE_CHECKING:
    from tvm.relax.frontend.tflite.tflite_frontend import OperatorConverter, TensorWrapper


def patch(package: ModuleType) -> None:
    converter = package.tflite_frontend.OperatorConverter
    patching.wrap(converter, "check_unsupported_ops", _check)
    patching.wrap(converter, "convert_op_to_relax", lambda stock, self: _Walk(self).run())


def _check(stock: object, converter: "OperatorConverter") -> None:
    close_on_failure(converter.bb)
    graph = converter.subgraph
    for index in range(graph.TensorsLength()):
        # A symbolic size may be stored as -1.
        shape = [abs(size) for size in schema.tensor_shape(graph.Tensors(index))]
        limits.check_tensor(f"Tensor {schema.tensor_name(graph, index)!r}", shape)
    missing = defaultdict(list)
    for at in range(graph.OperatorsLength()):
        proto = graph.Operators(at)
        name = _name(converter, proto)
        tensors = [
            graph.Tensors(index) for index in inputs_of(proto) + outputs_of(proto) if index >= 0
        ]
        if name not in tflite_ops.ACCEPTED:
            missing[name].append(_label(graph, at))
        elif name not in tflite_ops.QUANTIZED and any(map(schema.is_quantized, tensors)):
            missing[f"quantized {name}"].append(_label(graph, at))
    refusals.refuse_unsupported(missing)
    if any(graph.Tensors(index).IsVariable() for index in range(graph.TensorsLength())):
        notice("The model's recurrent states start from zero in each run; LiteRT would keep them.")


class _Walk:
    """Converts one subgraph, and answers the questions that TVM's converters ask about tensors.

    TVM keys tensors by name, which need not be unique, and trusts their declared shapes, which
    other input shapes make stale. Here they are keyed by index and have their true shapes.
    """

    def __init__(self, converter: "OperatorConverter") -> None:
        self._converter, self._graph, self._builder = converter, converter.subgraph, converter.bb
        self._values = {
            index: converter.get_expr(index)
            for index in map(self._graph.Inputs, range(self._graph.InputsLength()))
            if converter.has_expr(index)
        }
        # While an operator computes on real numbers: its dequantized inputs.
        self._reals: dict[int, relax.Expr] | None = None
        for name in ("has_expr", "get_expr", "get_tensors", "get_tensor_shape", "get_tensor_value"):
            patching.wrap(converter, name, getattr(self, f"_{name}"))

    def run(self, wanted: Sequence[int] | None = None) -> None:
        """Every operator, or those that the tensors `wanted` need."""
        count = self._graph.OperatorsLength()
        for at in range(count) if wanted is None else schema.needed(self._graph, wanted):
            proto = self._graph.Operators(at)
            name = _name(self._converter, proto)
            with refusals.converting(self._builder, name, _label(self._graph, at)):
                if name in tflite_ops.QUANTIZED:
                    results = self._on_reals(name, proto)
                else:
                    results = self._convert(name, proto)
                for index, result in zip(outputs_of(proto), results, strict=False):
                    self._bind(index, result)

    def _on_reals(self, name: str, proto: tflite.Operator) -> list[relax.Expr]:
        used = (index for index in inputs_of(proto) + outputs_of(proto) if index >= 0)
        schema.check_scales(list(map(self._graph.Tensors, used)))
        self._reals = {}
        for at, index in enumerate(inputs_of(proto)):
            parameters = None if index < 0 else self._input_quantization(name, proto, at)
            if parameters is not None:
                self._reals[index] = parameters.dequantize(Array(self._value(index))).expr
        results = self._convert(name, proto)
        self._reals = None
        for at, tensor in enumerate(map(self._graph.Tensors, outputs_of(proto))):
            parameters = schema.quantization(tensor)
            if parameters is not None and dtype_of(results[at]) == "float32":
                parameters = replace(parameters, ties_away=name == "QUANTIZE")
                results[at] = parameters.quantize(
                    Array(results[at]), str(schema.tensor_dtype(tensor))
                ).expr
        return results

    def _input_quantization(
        self, name: str, proto: tflite.Operator, at: int
    ) -> Quantization | None:
        tensor = self._graph.Tensors(proto.Inputs(at))
        if schema.tensor_dtype(tensor) not in ("int32", "int64") or name == "DEQUANTIZE":
            found = schema.quantization(tensor)
            # With one scale, the integers are in the order of their reals.
            is_ordered = found and found.scale.size == 1 and name in ("ARG_MAX", "ARG_MIN")
            return None if is_ordered else found
        # A wide integer is a shape or an axis, unless it is a bias. That has the scale of the
        # products that it is added to, whatever its own parameters say.
        factors = tflite_ops.BIASES.get(name, {}).get(at, ())
        grids = [schema.quantization(self._graph.Tensors(proto.Inputs(each))) for each in factors]
        if not grids or grids[0] is None or grids[1] is None:
            return None
        return Quantization(grids[0].scale * grids[1].scale, constant(0))

    def _convert(self, name: str, proto: tflite.Operator) -> list[relax.Expr]:
        is_named = size_rules.active() and name != "WHILE"
        result = self._with_named_sizes(name, proto) if is_named else None
        if isinstance(result, Sizes):
            return [result]
        if result is None and (name in tflite_ops.CONVERTERS or name in tflite_ops.FOLDED):
            inputs = [None if index < 0 else self._value(index) for index in inputs_of(proto)]
            op = tflite_ops.Operator(self._builder, self._graph, proto, inputs)
            result = None if self._reals and name != "SHAPE" else tflite_ops.fold(name, op)
            if result is None and name in tflite_ops.CONVERTERS:
                result = tflite_ops.CONVERTERS[name](op)
        if name == "WHILE":
            op = tflite_ops.Operator(
                self._builder, self._graph, proto, [*map(self._value, inputs_of(proto))]
            )
            name_of = functools.partial(_name, self._converter)
            result = loops.convert(op, self._converter.model, name_of, self._inlined)
            if result is None and any(isinstance(x, Sizes) or is_open(dims(x)) for x in op.inputs):
                raise NotStatic
        if result is None:
            result = self._converter.convert_map[name](op=proto)
        if result is None:
            return []
        if isinstance(result, relax.Expr) and proto.OutputsLength() > 1:
            result = self._builder.normalize(result)
            result = [result[at] for at in range(proto.OutputsLength())]
        results = result if isinstance(result, list) else [result]
        return [x.expr if isinstance(x, Array) else self._builder.normalize(x) for x in results]

    def _with_named_sizes(self, name: str, proto: tflite.Operator) -> "relax.Expr | None":
        """The result, unless all of the operator's inputs have fixed shapes."""
        inputs = [None if index < 0 else self._value(index) for index in inputs_of(proto)]
        op = tflite_ops.Operator(self._builder, self._graph, proto, inputs)
        if (result := open_sizes.evaluate(name, op)) is not None:
            return result
        if not any(isinstance(x, Sizes) or is_open(dims(x)) for x in inputs if x is not None):
            return None
        taken = open_sizes.TAKEN_AT.get(name)
        inputs = [x if at == taken else size_tensors.computed(x) for at, x in enumerate(inputs)]
        convert = (tflite_ops.CONVERTERS | open_sizes.CONVERTERS).get(name, lambda _: None)
        if (result := convert(replace(op, inputs=inputs))) is None:
            raise NotStatic
        return result

    def _inlined(
        self, graph: tflite.SubGraph, inputs: Sequence[Array], wanted: Sequence[int]
    ) -> list[Array]:
        """Some tensors of another subgraph, which is converted into this function."""
        own = self._converter
        table = type(own.exp_tab)()
        converter = type(own)(own.model, graph, table, self._builder, own.conversion_state)
        _check(None, converter)
        walk = _Walk(converter)
        for index, each in zip(inputs_of(graph), inputs, strict=True):
            walk._bind(index, each.expr)
        walk.run(wanted)
        return [Array(walk._value(index)) for index in wanted]

    def _bind(self, index: int, result: relax.Expr) -> None:
        if isinstance(result, Sizes) and index not in outputs_of(self._graph):
            self._values[index] = result
            return
        result = size_tensors.computed(result)
        refusals.check_result(result)
        if not isinstance(result, relax.Var | tvm.ir.GenericConst):
            result = self._builder.emit(result)
        self._values[index] = result
        self._converter.exp_tab.set_expr(schema.tensor_name(self._graph, index), result, True)
        if self._graph._tab.Pos == self._converter.model.Subgraphs(0)._tab.Pos:
            provenance.note(index, result)

    def _known(self, index: int) -> relax.Expr | None:
        """The value of a tensor that is an input or has been computed."""
        return (self._reals or {}).get(index, self._values.get(index))

    def _value(self, index: int) -> relax.Expr:
        known = self._known(index)
        if known is not None:
            return known
        stored = schema.stored_value(self._converter.model, self._graph.Tensors(index))
        if stored is not None:
            return const(stored)
        name = schema.tensor_name(self._graph, index)
        if self._converter.is_prefetched(index):
            return const(self._converter.get_prefetched_node(index))
        if self._converter.exp_tab.has_expr(name):
            return self._converter.exp_tab.get_expr(name)
        raise Error(f"its input {name!r} has no value, or has a type that is not supported.")

    def _has_expr(self, stock: Callable[[int], bool], index: int) -> bool:
        """TVM's converters take this to mean "not a constant", and else read the value."""
        known = self._known(index)
        if known is not None:
            return value_of(known) is None or index in (self._reals or {})
        buffer = self._converter.model.Buffers(self._graph.Tensors(index).Buffer())
        return not buffer.DataLength() and stock(index)

    def _get_expr(self, stock: object, index: int) -> relax.Expr:
        return self._value(index)

    def _get_tensors(
        self, stock: Callable[[Iterable[int]], list["TensorWrapper"]], indices: Iterable[int]
    ) -> list["TensorWrapper"]:
        wrappers = stock(indices)
        if self._reals is not None:
            for wrapper in wrappers:
                wrapper.qnn_params = None
        return wrappers

    def _get_tensor_shape(
        self, stock: Callable[["TensorWrapper"], np.ndarray], wrapper: "TensorWrapper"
    ) -> np.ndarray:
        known = self._known(wrapper.tensor_idx)
        if known is None or wrapper.tensor.Type() == tflite.TensorType.COMPLEX64:
            return stock(wrapper)
        try:
            return np.array(static(dims(known)), np.int32)
        except NotStatic:
            return stock(wrapper)

    def _get_tensor_value(
        self, stock: Callable[..., np.ndarray], wrapper: "TensorWrapper", is_sparse: bool = False
    ) -> np.ndarray:
        known = self._known(wrapper.tensor_idx)
        if known is None:
            value = schema.stored_value(self._converter.model, wrapper.tensor)
        else:
            value = value_of(known)
        return stock(wrapper, is_sparse) if value is None or is_sparse else value


def _name(converter: "OperatorConverter", proto: tflite.Operator) -> str:
    try:
        return str(converter.get_op_code_str(proto))
    except NotImplementedError:
        code = converter.model.OperatorCodes(proto.OpcodeIndex())
        return (code.CustomCode() or b"").decode() or f"builtin operator {code.BuiltinCode()}"


def _label(graph: tflite.SubGraph, at: int) -> str:
    outputs = outputs_of(graph.Operators(at))
    return repr(schema.tensor_name(graph, outputs[0])) if outputs else f"#{at}"
