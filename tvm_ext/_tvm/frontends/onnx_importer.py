"""Takes over the walk of TVM's ONNX importer, so that each node can go to our converters first.

The patches are on the importer's class, which covers a `from_onnx` that was imported earlier.
"""

import functools
import graphlib
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import onnx
import tvm
from tvm import relax

from tvm_ext._tvm import patching
from tvm_ext._tvm.frontends.builders import close_on_failure
from tvm_ext.errors import Error
from tvm_ext.frontends import onnx_ops, refusals
from tvm_ext.ops.tensors import const, value_of

_STANDARD_DOMAINS = ("", "ai.onnx")


def patch(package: ModuleType) -> None:
    frontend = package.onnx_frontend
    importer = frontend.ONNXGraphImporter
    patching.wrap(importer, "_parse_graph_initializers", _parse_initializers)
    patching.wrap(importer, "_check_for_unsupported_ops", functools.partial(_check, frontend))
    patching.wrap(importer, "_construct_nodes", _construct_nodes)


def _parse_initializers(stock: Any, importer: Any, graph: onnx.GraphProto) -> None:
    from tvm_ext.frontends.onnx_model import check_sizes  # That module imports the frontend.

    check_sizes(graph)
    close_on_failure(importer.bb)
    stock(importer, graph)


def _check(frontend: ModuleType, stock: Any, importer: Any, outer: onnx.GraphProto) -> None:
    from tvm_ext.frontends.onnx_model import graphs

    known = {*frontend._get_convert_map(), *onnx_ops.CONVERTERS, "If"}
    missing = defaultdict(list)
    for node in (node for graph in graphs(outer) for node in _live_nodes(graph)):
        standard = node.domain in _STANDARD_DOMAINS
        # Another domain's Conv is not ONNX's. ONNX Runtime's own twins do keep their meaning.
        impostor = not standard and node.domain != "com.microsoft" and onnx.defs.has(node.op_type)
        if node.op_type not in known or impostor:
            op = node.op_type if standard else f"{node.domain}.{node.op_type}"
            missing[op].append(_label(node))
    refusals.refuse_unsupported(missing)


def _construct_nodes(stock: Any, importer: Any, graph: onnx.GraphProto) -> None:
    values = importer._nodes
    weights = dict(importer._params.values())
    for proto in _live_nodes(graph):
        with refusals.blaming(proto.op_type, _label(proto)):
            for name in proto.input:
                if name and name not in values:
                    raise Error(f"no earlier node computes its input {name!r}.")
            inputs = [values[name] if name else None for name in proto.input]
            node = onnx_ops.Node(importer.bb, proto, importer.opset, inputs, weights)
            if proto.op_type == "If":
                results = _branch(importer, node)
            else:
                results = onnx_ops.convert(node, functools.partial(_stock_converter, importer))
            if any(proto.output[len(results) :]):
                raise Error(f"only {len(results)} of its outputs can be computed.")
            for name, result in zip(proto.output, results, strict=False):
                values[name] = _bound(node, result)


def _stock_converter(importer: Any, node: onnx_ops.Node) -> list[Any]:
    from tvm.relax.frontend.onnx.onnx_frontend import onnx_input

    op, count = node.proto.op_type, len(node.proto.output)
    attrs = importer._parse_attr(node.proto.attribute)
    attrs["tvm_custom"] = {"name": node.proto.name, "num_outputs": count}
    result = importer._convert_operator(op, onnx_input(node.inputs), attrs, node.opset)
    # A sequence or an optional is one value, although Relax holds it as a tuple.
    if "Sequence" in op or op.startswith("Optional") or op == "Identity":
        return [result]
    if isinstance(result, relax.Tuple):
        return list(result.fields)
    if not isinstance(result.ty, relax.TupleType):
        return [result]
    fields = result if isinstance(result, relax.Var) else node.emit(result)
    return [relax.TupleGetItem(fields, at) for at in range(len(result.ty.fields))]


def _branch(importer: Any, node: onnx_ops.Node) -> list[Any]:
    """The outputs of an If. A known condition, as from shape arithmetic, leaves one branch."""

    def outputs(name: str) -> list[Any]:
        graph = node.attr(name)
        for tensor in graph.initializer:
            importer._nodes[tensor.name] = const(onnx.numpy_helper.to_array(tensor))
        importer._construct_nodes(graph)
        return [importer._nodes[output.name] for output in graph.output]

    condition = value_of(node.data)
    if condition is not None:
        return outputs("then_branch" if condition.item() else "else_branch")
    pairs = zip(outputs("then_branch"), outputs("else_branch"), strict=True)
    return [node.emit(relax.If(node.data, then, otherwise)) for then, otherwise in pairs]


def _bound(node: onnx_ops.Node, result: Any) -> Any:
    if not isinstance(result, relax.Expr):
        return result
    result = node.builder.normalize(result)
    refusals.check_result(result)
    is_tensor = isinstance(result.ty, relax.TensorType)
    if is_tensor and not isinstance(result, relax.Var | tvm.ir.GenericConst):
        return node.emit(result)
    return result


def _live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, each after its inputs; edited models are often unsorted."""
    nodes = list(graph.node)
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = [{makers[name] for name in _reads(node) if name in makers} for node in nodes]
    live: set[int] = set()
    stack = [makers[output.name] for output in graph.output if output.name in makers]
    while stack:
        at = stack.pop()
        if at not in live:
            live.add(at)
            stack += needs[at]
    if all(need < at for at in live for need in needs[at]):
        return [nodes[at] for at in sorted(live)]
    try:
        order = graphlib.TopologicalSorter({at: needs[at] for at in sorted(live)}).static_order()
        return [nodes[at] for at in order]
    except graphlib.CycleError:
        raise Error("The model's graph has a cycle.", "Export it again.") from None


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and the names that its nested graphs take from outside."""
    yield from node.input
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


def _label(node: onnx.NodeProto) -> str:
    return repr(node.name or next(iter(node.output), ""))
