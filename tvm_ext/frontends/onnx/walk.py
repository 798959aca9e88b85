"""Converts an ONNX graph node by node, through its nested graphs and its functions."""

import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
import tvm
from tvm import relax

from tvm_ext.frontends import provenance, refusals
from tvm_ext.frontends.onnx import graphs
from tvm_ext.frontends.onnx import ops as onnx_ops
from tvm_ext.frontends.onnx.ops import control, dtypes, open_sizes, quantized
from tvm_ext.frontends.onnx.ops.node import Node, Value
from tvm_ext.ops import size_tensors
from tvm_ext.ops.array import Array, emitting
from tvm_ext.ops.tensors import NotStatic, const, dims
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error

#: A model's own functions, by domain, name and overload.
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def key_of(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def used_nodes(
    body: graphs.Body, functions: Functions, calling: tuple[tuple[str, str, str], ...] = ()
) -> list[onnx.NodeProto]:
    """Every live node, those of nested graphs and of the functions that are called included."""
    nodes = [node for graph in graphs.nested(body) for node in graphs.live_nodes(graph)]
    for key in sorted({key_of(node) for node in nodes} & set(functions)):
        if key in calling:
            raise Error(f"The model's function {key[1]!r} calls itself.", "Export it again.")
        nodes += used_nodes(functions[key], functions, (*calling, key))
    return [node for node in nodes if key_of(node) not in functions]


def refuse_unsupported(nodes: Sequence[onnx.NodeProto]) -> None:
    missing = defaultdict(list)
    for node in nodes:
        if (name := onnx_ops.name_of(node)) not in onnx_ops.ACCEPTED:
            missing[name].append(graphs.label(node))
    refusals.refuse_unsupported(missing)


@dataclass(frozen=True)
class Walk:
    """One scope of names. `stock` is TVM's converter; `weights` are those kept as parameters."""

    builder: relax.BlockBuilder
    stock: Callable[[Node], list[Value]]
    weights: Mapping[relax.Var, tvm.runtime.Tensor]
    functions: Functions
    opsets: Mapping[str, int]
    values: MutableMapping[str, Value]
    narrow: MutableMapping[str, int] = field(default_factory=dict)
    unrounded: dict[relax.Var, relax.Var] = field(default_factory=dict)
    #: "model" for the main graph, "nested" within it, "definition" within one of ONNX's operators.
    level: str = "model"

    def run(self, body: graphs.Body) -> list[Value]:
        """The outputs of `body`, whose inputs have their values."""
        if isinstance(body, onnx.GraphProto):
            self._initialize(body)
        for proto in graphs.live_nodes(body):
            naming = refusals.converting(self.builder, proto.op_type, graphs.label(proto))
            with contextlib.nullcontext() if self.level == "definition" else naming:
                self._bind(proto)
        with emitting(self.builder, "an output"):
            return [size_tensors.computed(self._value(name)) for name in graphs.names(body.output)]

    def _initialize(self, graph: onnx.GraphProto) -> None:
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            stored = getattr(tensor, "values", tensor)
            if self.level != "model" or stored.name not in self.values:
                self.values[stored.name] = const(dtypes.array(tensor))
            self._note_type(stored.name, stored.data_type)

    def _note_type(self, name: str, kind: int | None) -> None:
        if kind and kind not in dtypes.PLAIN:
            self.narrow[name] = kind

    def _value(self, name: str) -> Value:
        if name not in self.values:
            raise Error(f"no node computes the tensor {name!r}.")
        return self.values[name]

    def _bind(self, proto: onnx.NodeProto) -> None:
        inputs = [self._value(name) if name else None for name in proto.input]
        node = Node(
            self.builder, proto, self.opsets[""], inputs, self.weights, self.narrow, self.unrounded
        )
        results = self._convert(node)
        if any(proto.output[len(results) :]):
            raise Error(f"only {len(results)} of its outputs can be computed.")
        self._note_type(proto.output[0], self._narrow_type(node))
        for name, result in zip(proto.output, results, strict=False):
            self.values[name] = _bound(node, result)
            if name and self.level == "model" and name not in self.narrow:
                provenance.note(name, self.values[name])

    def _narrow_type(self, node: Node) -> int | None:
        match node.proto.op_type:
            case "QuantizeLinear":
                return quantized.quantized_kind(node)
            case "Constant":
                return getattr(node.attr("value"), "data_type", None)
            case "Cast" | "CastLike" | "DequantizeLinear" | "Shape" | "Size":
                return None
        return self.narrow.get(next(iter(node.proto.input), ""))

    def _convert(self, node: Node) -> list[Value]:
        proto, name = node.proto, onnx_ops.name_of(node.proto)
        if key_of(proto) in self.functions:
            return self._call(node, self.functions[key_of(proto)], "nested")
        if size_rules.active():
            if name == proto.op_type and (found := open_sizes.evaluate(node)):
                return found
            node = open_sizes.with_tensors(node)
        if node.opset > onnx_ops.LATEST_OPSET and onnx.defs.has(name):
            version = onnx.defs.get_schema(name, node.opset).since_version
            if version > onnx_ops.LATEST_OPSET or node.opset > onnx.defs.onnx_opset_version():
                raise Error(
                    f"opset {node.opset} may have changed its meaning.",
                    f"Export the model at opset {onnx_ops.LATEST_OPSET} or lower.",
                )
        if name in onnx_ops.EXPANDED:
            version = self.opsets.get(proto.domain, node.opset)
            function = graphs.definition(proto, version, list(map(_type, node.inputs)))
            return self._call(node, function, "definition")
        if name == "If":
            return control.if_(node, self._nested)
        if name == "Scan":
            return control.scan(node, self._nested)
        if name == "Loop":
            return self._loop(node)
        if name not in onnx_ops.ACCEPTED:
            raise Error(f"it needs the operator {name}, which is not supported.")
        return onnx_ops.convert(node, self.stock)

    def _nested(self, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        given = dict(zip(graphs.names(graph.input), inputs, strict=False))
        level = "nested" if self.level == "model" else self.level
        scopes = ChainMap(given, self.values), ChainMap({}, self.narrow)
        return replace(self, values=scopes[0], narrow=scopes[1], level=level).run(graph)

    def _loop(self, node: Node) -> list[Value]:
        read = dict.fromkeys(list(graphs.reads(node.proto))[len(node.inputs) :])
        names = [name for name in read if isinstance(self.values.get(name), relax.Var)]

        def rerun(
            values: Sequence[Value], body: onnx.GraphProto, inputs: Sequence[Value]
        ) -> list[Value]:
            outer = ChainMap(dict(zip(names, values, strict=True)), self.values)
            return replace(self, values=outer)._nested(body, inputs)

        return control.loop(node, self._nested, [self.values[name] for name in names], rerun)

    def _call(self, node: Node, function: onnx.FunctionProto, level: str) -> list[Value]:
        body = graphs.called(function, node.proto)
        values = dict.fromkeys(body.input) | dict(zip(body.input, node.inputs, strict=False))
        pairs = zip(body.input, node.proto.input, strict=False)
        narrow = {inner: self.narrow[outer] for inner, outer in pairs if outer in self.narrow}
        wanted = [name for at, name in enumerate(body.output) if node.wants(at)]
        formal = list(body.output)
        body.output[:] = wanted
        opsets = {**self.opsets, **graphs.opsets(body)}
        inner = replace(self, opsets=opsets, values=values, narrow=narrow, level=level)
        results = dict(zip(wanted, inner.run(body), strict=True))
        return list(map(results.get, formal))


def _type(value: Value) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    x = Array(value)
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return onnx.helper.make_tensor_type_proto(dtypes.kind_of(x.dtype), shape)


def _bound(node: Node, result: Value) -> Value:
    if not isinstance(result, relax.Expr):
        return result
    result = node.builder.normalize(result)
    refusals.check_result(result)
    if not isinstance(getattr(result, "ty", None), relax.TensorType):
        return result
    with contextlib.suppress(NotStatic):
        if 0 in [size for size in dims(result) if isinstance(size, int)]:
            return Array(result).expr
    return result if isinstance(result, relax.Var | tvm.ir.GenericConst) else node.emit(result)
