"""Recognises layer and RMS norms, also where they are spelt out in primitives."""

import contextlib
import math

from tvm import relax

from tvm_ext.passes import algebra, graph
from tvm_ext.passes.anchors import Anchors, NotApplicableError, recognises
from tvm_ext.passes.graph import Elementwise, Value, called
from tvm_ext.workloads import Norm


def _norm(anchors: Anchors, data: Value, epsilon: float, centred: bool = True) -> Value:
    """Along the last axis."""
    if not algebra.is_nhwc(data):
        return anchors.layer(Norm(data.shape, epsilon, centred), data)
    return algebra.in_nchw(
        [data], lambda x: anchors.layer(Norm(x.shape, epsilon, centred, True), x)
    )


@recognises("relax.nn.layer_norm")
def _layer_norm(
    anchors: Anchors, call: relax.Call, data: Value, gamma: Value, beta: Value
) -> Value | None:
    rank, attrs = len(data.shape), call.attrs
    axes = [int(axis) % rank for axis in attrs.axes]
    if axes != list(range(rank - len(axes), rank)) or data.dtype != "float32":
        return None
    length = math.prod(data.shape[axes[0] :])
    result = _norm(anchors, algebra.reshape(data, (*data.shape[: axes[0]], length)), attrs.epsilon)
    for name, operand, neutral in (("multiply", gamma, 1), ("add", beta, 0)):
        if operand.array is None or (operand.array != neutral).any():
            result = algebra.elementwise(name, result, algebra.reshape(operand, [length]))
    return algebra.reshape(result, data.shape)


def join(roots: list[Value], anchors: Anchors) -> None:
    """Replace each x / sqrt(mean(x * x) + epsilon), and the centring of x before it, in place."""
    for value in graph.in_order(roots):
        if not (found := _quotient(value)):
            continue
        x, spread = found
        epsilon = algebra.scalar(spread.inputs[1]) if spread.op == Elementwise("add") else None
        squared = _squared(_averaged(spread.inputs[0])) if epsilon is not None else None
        if epsilon is None or squared is None or x.shape != value.shape:
            continue
        # Exporters may write the same subtraction twice.
        source = _uncentred(x)
        if squared is x or (source and source is _uncentred(squared)):
            with contextlib.suppress(NotApplicableError):
                value.become(_norm(anchors, source or x, epsilon, source is not None))


def _quotient(value: Value) -> tuple[Value, Value] | None:
    """x and y, if it is x / sqrt(y)."""
    if value.op == Elementwise("divide") and value.inputs[1].op == Elementwise("sqrt"):
        return value.inputs[0], value.inputs[1].inputs[0]
    if value.op != Elementwise("multiply"):
        return None
    for x, factor in (value.inputs, value.inputs[::-1]):
        if factor.op == Elementwise("rsqrt"):
            return x, factor.inputs[0]
        inverted = _quotient(factor) if factor.op == Elementwise("divide") else None
        if inverted and algebra.scalar(inverted[0]) == 1:
            return x, inverted[1]
    return None


def _averaged(value: Value) -> Value | None:
    """x, if it is the mean along the last axis of x, which stays an axis."""
    if not (given := called(value, "mean")):
        return None
    return given[0] if given[0].shape and value.shape == (*given[0].shape[:-1], 1) else None


def _squared(value: Value | None) -> Value | None:
    if value is None or not isinstance(value.op, Elementwise):
        return None
    name, (x, *rest) = value.op.name, value.inputs
    is_power = name == "power" and algebra.scalar(rest[0]) == 2 and x.shape == value.shape
    return x if name == "square" or is_power or (name == "multiply" and rest[0] is x) else None


def _uncentred(value: Value) -> Value | None:
    """x, if it is x less its mean."""
    is_difference = value.op == Elementwise("subtract")
    return (
        value.inputs[0] if is_difference and _averaged(value.inputs[1]) is value.inputs[0] else None
    )
