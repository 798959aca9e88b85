"""Turns dequantize, layer, quantize into an integer layer. What does not match stays in float32."""

import contextlib
import math
from dataclasses import replace

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.passes import algebra, graph, narrow_weights, select
from tvm_ext.passes.anchors import Anchors
from tvm_ext.passes.graph import (
    Anchor,
    Constant,
    Dequantize,
    Outer,
    Quantize,
    Reshape,
    Users,
    Value,
    called,
)
from tvm_ext.passes.integer_products import Declined, Output, Products
from tvm_ext.passes.requantizing import Requantizer
from tvm_ext.workloads import Step
from tvm_ext.workloads.extreme import Extreme
from tvm_ext.workloads.quantized import BYTES, bounds


def join(roots: list[Value], anchors: Anchors, target: Target) -> dict[str, str]:
    """Rewrite the graph in place. Returns, by name, why layers on quantized tensors did not."""
    values = graph.in_order(roots)
    if not any(each.dtype in BYTES or _has_steps(each) for each in values):
        return {}
    if targets.is_gpu(target):
        in_float = _on_quantized(roots)
        _round_in_floats(values, graph.users(roots))
        return dict.fromkeys(in_float, "a GPU has no integer kernels")
    users, why = graph.users(roots), {}
    requantizer = Requantizer(anchors, target, users)
    products = requantizer.products
    products.kept = {it for it in graph.layers(roots) if not select.is_ours(it.anchor, target)}
    for value in values:
        if isinstance(value.op, Quantize):
            try:
                _replace(value, requantizer.rounded(value.inputs[0], Output(value.op.grid)), users)
            except Declined as reason:
                if isinstance(value.inputs[0].op, Anchor):
                    why[value.inputs[0].anchor.name] = str(reason)
    users = graph.users(roots)
    for value in graph.in_order(roots):
        if Products.is_product(value) and value not in products.kept:
            try:
                _replace(value, _to_floats(value, products), users)
            except Declined as reason:
                why[value.anchor.name] = str(reason)
        elif value.dtype == "int32" and value.array is None:
            _join_integer_product(value, products, users)
        elif value.dtype == "float32" and (called(value, "min") or called(value, "max")):
            _join_extreme(value, products, users)
    why |= {each.anchor.name: "it is pinned or overridden" for each in products.kept}
    return {name: why.get(name, "its result is not quantized") for name in _on_quantized(roots)}


def explain(roots: list[Value], why: dict[str, str]) -> None:
    """Add the reasons that `join` gave to the layers' choices."""
    for anchor in (each.anchor for each in graph.layers(roots)) if why else ():
        if reason := next((why[it] for it in (anchor.name, *anchor.absorbed) if it in why), None):
            reason = f"{anchor.chosen.reason}; in float32: {reason}"
            anchor.choice = replace(anchor.chosen, reason=reason)


def _round_in_floats(values: list[Value], users: Users) -> None:
    """A quantize and its dequantizes become one step, which the layer before them can fuse."""
    for value in values:
        if isinstance(value.op, Quantize) and not isinstance(value.inputs[0].op, Outer):
            grid = value.op.grid
            ends = (float(each - grid.zero) for each in bounds(grid.dtype))
            step = Value(
                Step("requantize", (grid.scale, *ends)), [*value.inputs], value.shape, "float32"
            )
            for user in users[value]:
                if user and user.op == Dequantize(grid):
                    _replace(user, step, users)


def _to_floats(layer: Value, products: Products) -> Value:
    """A product with a float32 result: of bytes, or else of floats and narrow weights."""
    try:
        return products.real(layer)
    except Declined:
        if narrow := narrow_weights.layer_of(layer, products):
            return narrow
        raise


def _join_extreme(value: Value, products: Products, users: Users) -> None:
    """Dynamic quantization takes the range of whole tensors."""
    (data,), kind = value.inputs, "min" if called(value, "min") else "max"
    if math.prod(value.shape) == 1 and math.prod(data.shape) not in (0, 1):
        extreme = products.layer(Extreme(kind, data.shape), data)
        _replace(value, algebra.reshape(extreme, value.shape), users)


def _join_integer_product(value: Value, products: Products, users: Users) -> None:
    """A cast to float32 joins the kernel, so that the scales and biases after it can too."""
    (user, *others) = users[value]
    is_cast = user and not others and called(user, "astype") and user.dtype == "float32"
    result = user if user and is_cast else value
    with contextlib.suppress(Declined):
        if made := products.of_integers(value, result.dtype):
            _replace(result, made, users)


def _replace(value: Value, made: Value, users: Users) -> None:
    """Its readers read `made`. For the block's outputs, it stays as a view of that."""
    for user in filter(None, users[value]):
        user.inputs = [made if each is value else each for each in user.inputs]
    users[made] += users[value]
    value.become(Value(Reshape(), [made]))


def _has_steps(value: Value) -> bool:
    return isinstance(value.op, Constant) and value.op.steps is not None


def _on_quantized(roots: list[Value]) -> list[str]:
    """The float32 layers that read a quantized tensor."""

    def is_quantized(value: Value) -> bool:
        while isinstance(value.op, graph.Reshape | graph.Transpose):
            value = value.inputs[0]
        return isinstance(value.op, Dequantize) or _has_steps(value)

    layers = (each for each in graph.layers(roots) if any(map(is_quantized, each.inputs)))
    return [each.anchor.name for each in layers]
