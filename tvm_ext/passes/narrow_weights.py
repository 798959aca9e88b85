"""Keeps quantized weights narrow in the layers whose activations are floats."""

import numpy as np

from tvm_ext.passes import algebra
from tvm_ext.passes.graph import Constant, Value, constant
from tvm_ext.passes.integer_products import Declined, Products, whole_weights
from tvm_ext.workloads import Conv2D, Dense
from tvm_ext.workloads.narrow_weights import NarrowConv2D, NarrowDense

#: A smaller block's scales would take as much room as its weights.
_LEAST_BLOCK = 8


def layer_of(value: Value, products: Products) -> Value | None:
    """None unless `value` is a product with quantized weights. Raises `Declined`."""
    (data, weight), layer = value.inputs, value.anchor.workload
    if not isinstance(weight.op, Constant) or weight.op.steps is None:
        return None
    if isinstance(layer, Dense):
        return _dense(layer, data, weight.op.array, weight.op.steps, products)
    if not isinstance(layer, Conv2D):
        return None
    whole, scales = whole_weights(weight)
    if whole.min() < -128 or whole.max() > 127:
        raise Declined("its input is not quantized, and its weights have zero points")
    try:
        sums = products.layer(NarrowConv2D(layer), data, constant(whole.astype("int8")))
    except Declined:
        raise Declined("its input is not quantized, and Winograd is faster on floats") from None
    scale = algebra.along(constant(scales.astype("float32")), 1, 4)
    return algebra.elementwise("multiply", sums, scale)


def _dense(
    dense: Dense, data: Value, weight: np.ndarray, steps: np.ndarray, products: Products
) -> Value:
    channels, depth = weight.shape
    changes = np.flatnonzero((steps[:, 1:] != steps[:, :-1]).any(0)) + 1
    block = int(np.gcd.reduce([depth, *changes]))
    if block < min(_LEAST_BLOCK, depth):
        raise Declined("its weights have a scale for each input")
    whole = np.rint(weight / steps).astype("int16").reshape(channels, -1, block)
    least, spread = whole.min(2), np.ptp(whole, 2).max()
    if spread > 255:
        raise Declined("its weights have zero points that differ where their scales do not")
    bits = 4 if spread < 16 and np.abs(least).max() < 120 else 8
    half = 2 ** (bits - 1)
    has_zero = bool(whole.min() < -half or whole.max() >= half)
    zero = np.clip(-half - least, -128, 127) * has_zero
    stored = (whole + zero[..., None]).reshape(weight.shape).astype("int8")
    given = [stored, steps[:, ::block], *[zero.astype("int8")] * has_zero]
    return products.layer(NarrowDense(dense, bits, block, has_zero), data, *map(constant, given))
