"""Has TVM's ONNX importer walk the graph with our converters.

The patch is on the importer's class, which covers a `from_onnx` that was imported earlier. Only
the function sees the whole model, though, and so its local functions.
"""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

import onnx
import tvm
from tvm import relax

from tvm_ext._tvm import patching
from tvm_ext._tvm.builders import close_on_failure
from tvm_ext.frontends.onnx import graphs, stored, walk
from tvm_ext.frontends.onnx.ops import Node, dtypes
from tvm_ext.frontends.onnx.ops.node import Value
from tvm_ext.ops.tensors import NotStatic, dims, named
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error

if TYPE_CHECKING:
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

_model: ContextVar[onnx.ModelProto | None] = ContextVar("tvm_ext_onnx_model", default=None)


def patch(package: ModuleType) -> None:
    frontend = package.onnx_frontend
    patching.wrap(frontend.ONNXGraphImporter, "from_onnx", functools.partial(_import, frontend))
    patching.wrap(frontend, "from_onnx", _with_model)
    package.from_onnx = frontend.from_onnx  # type: ignore[attr-defined]


def _with_model(
    stock: Callable[..., tvm.IRModule], model: onnx.ModelProto, *args: object, **kwargs: object
) -> tvm.IRModule:
    token = _model.set(model)
    try:
        return stock(model, *args, **kwargs)
    finally:
        _model.reset(token)


def _import(
    frontend: ModuleType,
    stock: object,
    importer: "ONNXGraphImporter",
    graph: onnx.GraphProto,
    opset: int,
) -> tvm.IRModule:
    model = _model.get() or onnx.ModelProto()
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    stored.check_sizes([graph, *model.functions])
    nodes = walk.used_nodes(graph, functions)
    walk.refuse_unsupported(nodes)
    params, attrs = _parameters(importer, graph)
    builder, importer.opset = importer.bb, opset
    convert = functools.partial(_stock_converter, frontend, importer)
    opsets, weights = graphs.opsets(model) | {"": opset}, dict(importer._params.values())
    walker = walk.Walk(builder, convert, weights, functions, opsets, importer._nodes)
    branches = any(node.op_type in ("If", "Loop") for node in nodes)
    close_on_failure(builder)
    with builder.function("main", params, attrs):
        with contextlib.nullcontext() if branches else builder.dataflow():
            outputs = walker.run(graph)
            for put, output in zip(graph.output, outputs, strict=True):
                if put.name in walker.narrow or not isinstance(output, relax.Expr):
                    raise _refused("Output", put.name, walker.narrow.get(put.name))
            result = outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)
            result = result if branches else builder.emit_output(result)
        builder.emit_func_output(result)
    return builder.get()


def _parameters(
    importer: "ONNXGraphImporter", graph: onnx.GraphProto
) -> tuple[list[relax.Var], dict[str, object]]:
    """The parameters and attributes of "main", as TVM makes them."""
    known = {tensor.name for tensor in stored.initializers(graph)}
    inputs = [put for put in graph.input if put.name not in known]
    for put in inputs:
        if (kind := put.type.tensor_type.elem_type) and kind not in dtypes.PLAIN:
            raise _refused("Input", put.name, kind)
    if importer._keep_params_in_input:
        plain = [tensor for tensor in graph.initializer if tensor.data_type in dtypes.PLAIN]
        importer._parse_graph_initializers(SimpleNamespace(initializer=plain))
    importer._parse_graph_input(SimpleNamespace(input=inputs))
    params = list(importer._inputs.values())
    if rules := size_rules.active():
        for put, param in zip(inputs, params, strict=True):
            rules.hold(f"the input {put.name!r}", named(dims(param)))
    attrs: dict[str, object] = {"num_input": len(inputs)}
    if not importer._params:
        return params, attrs
    variables, values = zip(*importer._params.values(), strict=True)
    return [*params, *variables], attrs | {"params": list(values)}


def _refused(side: str, name: str, kind: int | None) -> Error:
    what = f"a tensor of {dtypes.name_of(kind)}" if kind else "an empty optional"
    return Error(f"{side} {name!r} is {what}, which is not supported.", "Cut the model there.")


def _stock_converter(
    frontend: ModuleType, importer: "ONNXGraphImporter", node: Node
) -> list[Value]:
    op, count = node.proto.op_type, len(node.proto.output)
    if op not in frontend._get_convert_map():
        raise NotStatic
    attrs = importer._parse_attr(node.proto.attribute)
    attrs["tvm_custom"] = {"name": node.proto.name, "num_outputs": count}
    result = importer._convert_operator(op, frontend.onnx_input(node.inputs), attrs, node.opset)
    if isinstance(getattr(result, "ty", None), relax.TupleType) and not isinstance(
        result, relax.Tuple
    ):
        whole = node.emit(result)
        result = relax.Tuple([node.emit(whole[at]) for at in range(len(whole.ty.fields))])
    # A sequence or an optional is one value, although Relax holds it as a tuple.
    is_one = "Sequence" in op or op.startswith("Optional") or not isinstance(result, relax.Tuple)
    return [result] if is_one else list(result.fields)
