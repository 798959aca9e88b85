"""Converters for the ONNX operators that TVM lacks, gets wrong, or hides from our passes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import relax

from tvm_ext.frontends.onnx_ops import folding, layers, movement, quantized, resize, windows
from tvm_ext.frontends.onnx_ops.node import Converter, Node
from tvm_ext.ops.tensors import NotStatic, cast, dtype_of

__all__ = ["CONVERTERS", "Node", "convert"]

CONVERTERS: dict[str, Converter] = {
    "Constant": folding.constant,
    **layers.CONVERTERS,
    **movement.CONVERTERS,
    **quantized.CONVERTERS,
    **resize.CONVERTERS,
    **windows.CONVERTERS,
}

# These sum many terms, so on float16 tensors they compute in float32.
# fmt: off
_SUMMING = frozenset({
    "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "GlobalAveragePool",
    "InstanceNormalization", "LogSoftmax", "MatMul", "ReduceMean", "ReduceSum", "Softmax",
})
# fmt: on


def convert(node: Node, stock: Callable[[Node], list[Any]]) -> list[Any]:
    """The node's outputs: folded, else from our converter, else from TVM's."""
    if node.proto.op_type in _SUMMING and _is_half(node.data):
        wide = [
            node.builder.normalize(cast(value, "float32")) if _is_half(value) else value
            for value in node.inputs
        ]
        return [cast(result, "float16") for result in convert(replace(node, inputs=wide), stock)]
    results = folding.fold(node)
    if results is None and node.proto.op_type in CONVERTERS:
        try:
            results = CONVERTERS[node.proto.op_type](node)
        except NotStatic:
            # TVM's converter would ignore the request for indices.
            if node.proto.op_type == "MaxPool" and node.wants(1):
                raise
    if results is None:
        return stock(node)
    return results if isinstance(results, list) else [results]


def _is_half(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType) and dtype_of(value) == "float16"
