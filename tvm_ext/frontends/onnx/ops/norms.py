"""Normalisation, with ONNX Runtime's fused forms."""

import numpy as np
from tvm import relax

from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.frontends.refusals import training_mode
from tvm_ext.ops import arithmetic, indexing, reductions
from tvm_ext.ops.array import Array, constant, full, iota, where
from tvm_ext.ops.tensors import static
from tvm_ext.support.errors import Error


def batch_norm(node: Node) -> Array:
    # Before opset 14, asking for the running statistics is what selects training.
    if node.attr("training_mode") or any(node.proto.output[1:]):
        raise training_mode()
    x, epsilon = node.array(), node.attr("epsilon", 1e-5)
    gamma, beta, mean, variance = (each.astype(x.dtype) for each in node.arrays[1:5])
    if gamma.rank == 1 and x.rank > 1:
        weights = (each.expr for each in (gamma, beta, mean, variance))
        normal = relax.op.nn.batch_norm(x.expr, *weights, axis=1, epsilon=epsilon, training=False)
        return Array(relax.TupleGetItem(node.emit(normal), 0))
    # A vector has one channel. With spatial=0, old opsets keep statistics for each position.
    return (x - mean) * (gamma / arithmetic.sqrt(variance + epsilon)) + beta


def _statistics(x: Array, axis: int, epsilon: float) -> list[Array]:
    axes = range(x.axis(axis), x.rank)
    deviation = arithmetic.sqrt(reductions.variance(x, axes, True) + epsilon)
    return [reductions.mean(x, axes, True), 1 / deviation]


def layer_norm(node: Node) -> list[Array]:
    given, axis, epsilon = node.array(), node.attr("axis", -1), node.attr("epsilon", 1e-5)
    x, scale, shift = (each and each.widened() for each in map(node.optional, range(3)))
    assert x is not None
    result = reductions.layer_norm(x, axis, epsilon, scale, shift).astype(given.dtype)
    more = _statistics(x, axis, epsilon) if node.wants(1) or node.wants(2) else []
    return [result, *(each.astype("float32") for each in more)]


def skip_layer_norm(node: Node) -> list[Array]:
    x, bias, epsilon = node.array() + node.array(1), node.optional(4), node.attr("epsilon", 1e-12)
    x = x if bias is None else x + bias
    if node.wants(1) or node.wants(2):
        raise training_mode()
    return [reductions.layer_norm(x, -1, epsilon, node.array(2), node.optional(3)), x, x, x]


def embed_layer_norm(node: Node) -> list[Array]:
    tokens, mask = node.array(), node.optional(7)
    places = node.optional(8) or iota(tokens.shape[1])
    x = indexing.take(node.array(2), tokens, 0, from_end=False)
    x += indexing.take(node.array(3), places, 0, from_end=False)
    if segments := node.optional(1):
        x += indexing.take(node.array(4), segments, 0, from_end=False)
    result = reductions.layer_norm(x, -1, node.attr("epsilon", 1e-12), node.array(5), node.array(6))
    if mask is None:
        return [result, full(tokens.shape[:1], 0, "int32"), x]
    return [result, reductions.total(mask.equal(1).astype("int32"), [1]), x]


def group_norm(node: Node) -> Array:
    (x, scale, shift), groups = node.arrays, node.attr("num_groups")
    (channels,) = static(x.shape[1:2])
    if channels % groups:
        raise Error(f"its {channels} channels do not make {groups} groups.")
    if scale.shape != (channels,):  # Opset 18 has one of each for a group.
        own = constant(np.arange(channels) // (channels // groups))
        scale, shift = (indexing.take(each, own, 0) for each in (scale, shift))
    return reductions.group_norm(x, groups, node.attr("epsilon", 1e-5), scale, shift)


def instance_norm(node: Node) -> Array:
    x, scale, shift = node.arrays
    (channels,) = static(x.shape[1:2])
    return reductions.group_norm(x, channels, node.attr("epsilon", 1e-5), scale, shift)


def rms_norm(node: Node) -> Array:
    given, scale = node.arrays
    x = given.widened()
    squares = reductions.mean(x * x, range(x.axis(node.attr("axis", -1)), x.rank), True)
    normal = x / arithmetic.sqrt(squares + node.attr("epsilon", 1e-5))
    return (normal * scale.astype(x.dtype)).astype(scale.dtype)


def mean_variance_norm(node: Node) -> Array:
    x, axes = node.array(), node.attr("axes", [0, 2, 3])
    deviations = reductions.centred(x, axes)
    spread = arithmetic.sqrt(reductions.mean(deviations * deviations, axes, True))
    return deviations / (spread + node.attr("epsilon", 1e-9))


def lp_norm(node: Node) -> Array:
    x, axes, order = node.array(), [node.attr("axis", -1)], node.attr("p", 2)
    if order not in (1, 2):
        raise Error(f"its p is {order}, not 1 or 2.")
    sums = reductions.total(abs(x) if order == 1 else x * x, axes, True)
    norm = sums if order == 1 else arithmetic.sqrt(sums)
    return where(norm.equal(0), 0, x / norm)


def local_response_norm(node: Node) -> Array:
    x, size = node.array(), node.attr("size")
    sums = reductions.window_sums(x * x, 1, (size - 1) // 2, size // 2)
    base = sums * (node.attr("alpha", 1e-4) / size) + node.attr("bias", 1.0)
    return x / arithmetic.power(base, x.like(node.attr("beta", 0.75)))


#: These work half floats out in float32.
FUNCTIONS: dict[str, Converter] = {
    "BatchNormalization": batch_norm,
    "com.microsoft.EmbedLayerNormalization": embed_layer_norm,
    "com.microsoft.SkipLayerNormalization": skip_layer_norm,
    "GroupNormalization": group_norm,
    "InstanceNormalization": instance_norm,
    "LpNormalization": lp_norm,
    "LRN": local_response_norm,
    "MeanVarianceNormalization": mean_variance_norm,
}
CONVERTERS: dict[str, Converter] = {"LayerNormalization": layer_norm, "RMSNormalization": rms_norm}
