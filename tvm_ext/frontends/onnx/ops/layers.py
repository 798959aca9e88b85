"""Softmax, dropout and products of matrices."""

import math

from tvm import relax

from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.frontends.refusals import training_mode
from tvm_ext.ops import guards
from tvm_ext.ops.array import Array, call, full, iota, where
from tvm_ext.ops.einsum import einsum
from tvm_ext.ops.tensors import const, dims, dtype_of, named, reshape
from tvm_ext.support.errors import Error


def dropout(node: Node) -> list[Array]:
    x, ratio, training = node.array(), node.optional(1), node.optional(2)
    if training is not None:
        drops = training if ratio is None else training & ratio.differs(0)
        if not drops.is_constant:
            complaint = "training mode was asked for, and only inference is supported"
            x = where(guards.requiring(~drops, complaint) > 0, x, 0)
        elif drops.known():
            raise training_mode()
    return [x, full(x.shape, True, "bool")] if node.wants(1) else [x]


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
    if math.prod(named(shape[axis + 1 :])) == 1:
        return operator(node.data, axis)
    rows = reshape(node.data, [*shape[:axis], math.prod(shape[axis:])])
    return reshape(operator(rows, -1), shape)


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


def gemm(node: Node) -> Array:
    left, right, bias = node.array(), node.array(1), node.optional(2)
    alpha, beta = node.attr("alpha", 1.0), node.attr("beta", 1.0)
    if node.attr("transA") and left.rank > 1:
        left = left.moveaxis(-1, -2)
    product = left @ (right.transpose(1, 0) if node.attr("transB") else right)
    result = _scaled(product, alpha)
    return result if bias is None or beta == 0 else result + _scaled(bias, beta)


def _scaled(x: Array, factor: float) -> Array:
    if not x.is_float and factor % 1:
        raise Error(f"it scales integers by {factor}.")
    return x if factor == 1 else x * factor


def attention(node: Node) -> Array:
    """ONNX Runtime's own, which also projects its input."""
    x, weight, bias, mask, extra = node.array(), node.array(1), *map(node.optional, (2, 3, 5))
    cached = node.input(4) is not None or node.wants(1)
    if cached or node.attr("do_rotary") or (mask and mask.rank not in (2, 3)):
        raise Error("past states, rotary embedding and masks of lengths are not supported.")
    (batch, length, _), heads = x.shape, node.attr("num_heads")
    packed = x @ weight if bias is None else x @ weight + bias
    sizes = node.attr("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    query, key, value = (
        part.reshape(batch, length, heads, size // heads).transpose(0, 2, 1, 3)
        for part, size in zip(packed.split(2, sizes), sizes, strict=True)
    )
    scores = query @ key.moveaxis(3, 2) * (node.attr("scale") or (sizes[0] // heads) ** -0.5)
    if mask is not None:
        hidden = (mask <= 0).reshape(batch, 1, 1 if mask.rank == 2 else length, length)
        scores += hidden.astype(x.dtype) * node.attr("mask_filter_value", -10000.0)
    scores = scores if extra is None else scores + extra
    if node.attr("unidirectional"):
        scores = where(iota(length) <= iota(length).unsqueeze(1), scores, -math.inf)
    mixed = call(relax.op.nn.softmax, scores) @ value
    return mixed.transpose(0, 2, 1, 3).reshape(batch, length, sizes[2])


#: These work half floats out in float32.
FUNCTIONS: dict[str, Converter] = {
    "com.microsoft.Attention": attention,
    "Einsum": lambda node: einsum(node.attr("equation"), node.arrays),
    "Gemm": gemm,
    "LogSoftmax": softmax,
    "MatMul": lambda node: node.array() @ node.array(1),
    "Softmax": softmax,
}
CONVERTERS: dict[str, Converter] = {"Dropout": dropout}
