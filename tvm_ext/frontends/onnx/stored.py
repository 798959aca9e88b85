"""The tensors that an ONNX model stores, wherever in it they are."""

import math
from collections.abc import Iterable, Iterator

import onnx

from tvm_ext.frontends import limits
from tvm_ext.frontends.onnx import graphs


def initializers(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """The graph's named weights. Of a sparse one, its values."""
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def tensors(bodies: Iterable[graphs.Body]) -> Iterator[onnx.TensorProto]:
    """Every tensor in these graphs and functions, and in the graphs within them."""
    for body in (inner for outer in bodies for inner in graphs.nested(outer)):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        attributes += getattr(body, "attribute_proto", [])
        sparse = [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
        sparse += getattr(body, "sparse_initializer", [])
        yield from getattr(body, "initializer", [])
        yield from (each.t for each in attributes if each.HasField("t"))
        yield from (part for each in sparse for part in (each.values, each.indices))


def byte_count(tensor: onnx.TensorProto) -> int:
    """The size in memory; a type of under eight bits takes less in a file."""
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def check_sizes(bodies: Iterable[graphs.Body]) -> None:
    """Refuse weights that declare more than the limits."""
    total = 0
    for tensor in tensors(bodies):
        limits.check_tensor(f"Tensor {tensor.name!r}", tensor.dims)
        total += byte_count(tensor)
    limits.check_model(total)
