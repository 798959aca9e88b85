"""The structure of ONNX's graphs: nesting, order, and the bodies of functions."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx

from tvm_ext.support.errors import Error

Body = onnx.GraphProto | onnx.FunctionProto


def nested(body: Body) -> Iterator[Body]:
    """`body` and all the graphs within it."""
    yield body
    for node in body.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nested(attribute.g)


def names(puts: Sequence[onnx.ValueInfoProto | str]) -> list[str]:
    """The inputs or outputs of a graph or a function."""
    return [put if isinstance(put, str) else put.name for put in puts]


def live_nodes(body: Body) -> list[onnx.NodeProto]:
    """The nodes that the outputs need, each after its inputs; edited models are often unsorted."""
    nodes = list(body.node)
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    live: set[int] = set()
    stack = [makers[name] for name in names(body.output) if name in makers]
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


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and the names that its nested graphs take from outside."""
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute):
        own = {*names(graph.input), *(name for inner in graph.node for name in inner.output)}
        used = [*names(graph.output), *(name for inner in graph.node for name in reads(inner))]
        yield from (name for name in used if name not in own)


def label(node: onnx.NodeProto) -> str:
    return repr(node.name or next(filter(None, node.output), ""))


def opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The version of each domain. ONNX's own is ""."""
    return {
        "" if each.domain == "ai.onnx" else each.domain: each.version for each in owner.opset_import
    }


def definition(
    node: onnx.NodeProto, version: int, types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """The function by which ONNX defines the node's operator, for inputs of these types."""
    schema: Any = onnx.defs.get_schema(
        node.op_type, version, "" if node.domain == "ai.onnx" else node.domain
    )
    if schema.has_context_dependent_function:
        first = min(schema.context_dependent_function_opset_versions)
        given = node.SerializeToString(), [kind.SerializeToString() for kind in types]
        content = schema.get_context_dependent_function_with_opset_version(first, *given)
    else:
        content = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    if not content:
        raise Error("ONNX does not define it for these inputs and attributes.")
    function = onnx.FunctionProto.FromString(content)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def called(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.FunctionProto:
    """`function` with the attributes of `call` in the places that refer to them."""
    given: Mapping[str, onnx.AttributeProto] = {
        attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)
    }
    copy = onnx.FunctionProto()
    copy.CopyFrom(function)
    for node in [node for body in nested(copy) for node in body.node]:
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return copy
