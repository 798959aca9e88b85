"""Activations, normalisation and arithmetic."""

import math
from typing import Any

import numpy as np
from tvm import relax

from tvm_ext.frontends.onnx_ops.node import Converter, Node
from tvm_ext.frontends.refusals import training_mode
from tvm_ext.ops import tensors
from tvm_ext.ops.tensors import cast, const, dims, dtype_of, reshape, static


def batch_norm(node: Node) -> relax.Expr:
    # Before opset 14, asking for the running statistics is what selects training.
    if node.attr("training_mode") or any(node.proto.output[1:]):
        raise training_mode()
    dtype, epsilon = dtype_of(node.data), node.attr("epsilon", 1e-5)
    gamma, beta, mean, variance = (cast(weight, dtype) for weight in node.inputs[1:5])
    if len(dims(node.inputs[1])) == 1:
        normalized = relax.op.nn.batch_norm(
            node.data, gamma, beta, mean, variance, axis=1, epsilon=epsilon, training=False
        )
        return relax.TupleGetItem(node.emit(normalized), 0)
    # With spatial=0, old opsets keep statistics for each position.
    scale = relax.op.divide(gamma, relax.op.sqrt(relax.op.add(variance, const(epsilon, dtype))))
    return relax.op.add(relax.op.multiply(relax.op.subtract(node.data, mean), scale), beta)


def dropout(node: Node) -> list[relax.Expr]:
    if node.constant(2, False) and node.constant(1, 0.5) != 0:
        raise training_mode()
    if not node.wants(1):
        return [node.data]
    return [node.data, relax.op.ones(dims(node.data), "bool")]


def clip(node: Node) -> relax.Expr | None:
    if "float" not in dtype_of(node.data):
        return None
    low = np.asarray(node.attr("min", node.constant(1, -math.inf))).item()
    high = np.asarray(node.attr("max", node.constant(2, math.inf))).item()
    if not low <= high:
        return None
    return relax.op.clip(node.data, float(low), float(high))


def prelu(node: Node) -> relax.Expr:
    slope, shape = node.inputs[1], dims(node.data)
    if node.opset < 7 and len(shape) > 2 and dims(slope) == shape[1:2]:
        slope = node.builder.normalize(reshape(slope, [-1] + [1] * (len(shape) - 2)))
    return tensors.prelu(node.data, slope)


def softmax(node: Node) -> relax.Expr:
    operator = relax.op.nn.softmax
    if node.proto.op_type == "LogSoftmax":
        double = dtype_of(node.data) == "float64"
        operator = _double_log_softmax if double else relax.op.nn.log_softmax
    if node.opset >= 13:
        return operator(node.data, node.attr("axis", -1))
    # Older opsets normalise over all the axes from `axis` on.
    shape = dims(node.data)
    axis = range(len(shape))[node.attr("axis", 1 if len(shape) > 1 else 0)]
    if math.prod(static(shape[axis + 1 :])) == 1:
        return operator(node.data, axis)
    rows = relax.op.reshape(node.data, [*shape[:axis], math.prod(shape[axis:])])
    return relax.op.reshape(operator(rows, -1), shape)


def _double_log_softmax(data: relax.Expr, axis: int) -> relax.Expr:
    """Keeps a log-probability near 0, which TVM's log(1 + rest) rounds away."""
    zero, one, half, third, small = (const(value, "float64") for value in (0, 1, 0.5, 1 / 3, 1e-4))
    shifted = relax.op.subtract(data, relax.op.max(data, axis, keepdims=True))
    is_top = relax.op.equal(shifted, zero)
    ties = relax.op.sum(relax.op.astype(is_top, "float64"), axis, keepdims=True) - one
    others = relax.op.where(is_top, zero, relax.op.exp(shifted))
    rest = relax.op.sum(others, axis, keepdims=True) + ties
    series = rest * (one - rest * (half - rest * third))
    return shifted - relax.op.where(relax.op.less(rest, small), series, relax.op.log(one + rest))


def gemm(node: Node) -> relax.Expr:
    left, right = node.inputs[:2]
    rank = len(dims(left))
    if node.attr("transA") and rank > 1:
        left = tensors.transpose(left, [*range(rank - 2), rank - 1, rank - 2])
    if node.attr("transB"):
        right = tensors.transpose(right, [1, 0])
    product = _scaled(node.emit(relax.op.matmul(left, right)), node.attr("alpha", 1.0))
    bias, beta = node.input(2), node.attr("beta", 1.0)
    return product if bias is None or beta == 0 else relax.op.add(product, _scaled(bias, beta))


def _scaled(tensor: relax.Expr, factor: float) -> relax.Expr:
    return tensor if factor == 1 else relax.op.multiply(tensor, const(factor, dtype_of(tensor)))


def _aligned_at_axis(operator: Any) -> Converter:
    """Before opset 7, `axis` says where the second operand lines up with the first."""

    def convert(node: Node) -> relax.Expr | None:
        if node.attr("axis") is None or not node.attr("broadcast"):
            return None
        rank, shape = len(dims(node.data)), dims(node.inputs[1])
        trailing = rank - range(rank)[node.attr("axis")] - len(shape)
        return operator(node.data, reshape(node.inputs[1], [*shape] + [1] * trailing))

    return convert


CONVERTERS: dict[str, Converter] = {
    "Add": _aligned_at_axis(relax.op.add),
    "BatchNormalization": batch_norm,
    "Clip": clip,
    "Div": _aligned_at_axis(relax.op.divide),
    "Dropout": dropout,
    "Gemm": gemm,
    "LogSoftmax": softmax,
    "Mul": _aligned_at_axis(relax.op.multiply),
    "Pow": _aligned_at_axis(relax.op.power),
    "PRelu": prelu,
    "Softmax": softmax,
    "Sub": _aligned_at_axis(relax.op.subtract),
}
