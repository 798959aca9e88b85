"""Evaluates the nodes whose inputs are all known, which turns shape arithmetic into constants."""

import math

import numpy as np
import onnx
import tvm
from onnx.shape_inference import InferenceError
from tvm import relax

from tvm_ext.frontends import limits
from tvm_ext.frontends.onnx.ops import dtypes
from tvm_ext.frontends.onnx.ops.node import Node
from tvm_ext.ops import array, guards
from tvm_ext.ops.tensors import const, dims
from tvm_ext.support.errors import Error

#: These have no converter: their inputs are sizes and settings.
ONLY_FOLDED = frozenset({"BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"})
# fmt: off
_FOLDED = frozenset({
    "Abs", "Add", "And", "Ceil", "Clip", "Concat", "ConstantOfShape", "Div",
    "Equal", "Expand", "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Less",
    "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Range", "Reciprocal",
    "Relu",
    "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Round", "ScatterND", "Slice",
    "Split", "Sqrt", "Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where", "Xor",
    *ONLY_FOLDED,
})
# fmt: on

# A weight kept as a parameter is folded only if it is this small and an integer, as shapes are.
_SHAPE_SIZED = 64


def constant(node: Node) -> relax.Expr:
    if (tensor := node.attr("value", node.attr("sparse_value"))) is not None:
        return const(dtypes.array(tensor))
    for kind, dtype in (("float", "float32"), ("int", "int64")):
        value = node.attr(f"value_{kind}", node.attr(f"value_{kind}s"))
        if value is not None:
            return const(value, dtype)
    raise Error("it holds strings, which are not supported.")


def fold(node: Node) -> list[relax.Expr] | None:
    """The node's outputs as constants, where ONNX's reference evaluator can compute them."""
    proto = node.proto
    given: dict[str, relax.Expr] = {
        name: value for name, value in zip(proto.input, node.inputs, strict=True) if name
    }
    if proto.op_type not in _FOLDED or node.attr("broadcast"):
        return None
    if not all(_is_known(node, value) for value in given.values()):
        return None
    arrays = {
        name: node.weights[value].numpy() if value in node.weights else value.value.numpy()
        for name, value in given.items()
    }
    if proto.op_type in ("Div", "Mod") and arrays[proto.input[1]].dtype.kind != "f":
        guards.nonzero(array.constant(arrays[proto.input[1]]))
    for shape in _result_shapes(node, arrays):
        limits.check_tensor("its result", shape)
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models fold nothing.

    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph(
        [proto], "fold", list(map(untyped, arrays)), list(map(untyped, proto.output))
    )
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, arrays)
    except (RuntimeError, TypeError):  # It lacks some old opsets; a converter may have them.
        return None
    return [const(result) for result in results]


def _is_known(node: Node, value: relax.Expr) -> bool:
    if value in node.weights:
        return str(value.ty.dtype) == "int64" and math.prod(dims(value)) <= _SHAPE_SIZED
    return isinstance(value, tvm.ir.GenericConst)


def _result_shapes(node: Node, arrays: dict[str, np.ndarray]) -> list[list[int]]:
    """The sizes that evaluation would allocate, as far as ONNX can infer them."""
    types = {
        name: onnx.helper.make_tensor_type_proto(
            onnx.helper.np_dtype_to_tensor_dtype(each.dtype), each.shape
        )
        for name, each in arrays.items()
    }
    small = {
        name: onnx.numpy_helper.from_array(each)
        for name, each in arrays.items()
        if each.size <= _SHAPE_SIZED
    }
    try:
        schema = onnx.defs.get_schema(node.proto.op_type, node.opset)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, small)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, InferenceError):
        return []
    return [[dim.dim_value for dim in kind.tensor_type.shape.dim] for kind in inferred.values()]
