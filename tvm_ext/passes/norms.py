"""Recognises layer and RMS norms, also where they are spelt out in primitives.

Each framework has its own spelling, so none is matched. What lies around a square root is tried on
some numbers instead.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.target import Target

from tvm_ext.kernels import registry
from tvm_ext.passes import algebra, graph, select
from tvm_ext.passes.anchors import Anchors, NotApplicableError, recognises
from tvm_ext.passes.graph import (
    TO_NCHW,
    TO_NHWC,
    Anchor,
    Elementwise,
    Opaque,
    Transpose,
    Users,
    Value,
    called,
    constant,
)
from tvm_ext.support.sizes import capped, is_open
from tvm_ext.workloads import Norm, Relu, Step

_ALGEBRAIC = ("add", "subtract", "multiply", "divide", "negative", "square", "sqrt", "rsqrt")
_LONGEST_SPELLING = 8
_MOST_VALUES = 32
#: Stands in for an open length. No constant can vary along such an axis.
_OPEN_LENGTH = 7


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
    return algebra.reshape(_affine(result, gamma, beta), data.shape)


def _affine(norm: Value, gamma: Value, beta: Value) -> Value:
    for name, operand, neutral in (("multiply", gamma, 1), ("add", beta, 0)):
        # Along an open axis, one number is spread out.
        source, *_ = called(operand, "broadcast_to") or [operand]
        operand = source if math.prod(source.shape) == 1 else operand
        if operand.array is None or (operand.array != neutral).any():
            flat = algebra.reshape(operand, [math.prod(operand.shape)])
            norm = algebra.elementwise(name, norm, flat)
    return norm


def join(roots: list[Value], anchors: Anchors) -> None:
    """Replace each norm that is spelt out, with its scale and shift, in place."""
    users = graph.users(roots)
    for root in graph.in_order(roots):
        if root.op not in (Elementwise("sqrt"), Elementwise("rsqrt")):
            continue
        spread = root.inputs[0]
        epsilon = algebra.scalar(spread.inputs[1]) if spread.op == Elementwise("add") else None
        if epsilon is not None and 0 <= epsilon < math.inf:
            with contextlib.suppress(NotApplicableError):
                _replace(root, epsilon, users, anchors)


def _replace(root: Value, epsilon: float, users: Users, anchors: Anchors) -> None:
    """Look for data before the square root, and for a norm of it after."""
    variance = root.inputs[0].inputs[0]
    # Some keep a rounding error from making it negative, which a true variance never is.
    is_clamped = variance.op == Step("clip", (0, math.inf)) or (
        isinstance(variance.op, Anchor) and isinstance(variance.op.workload, Relu)
    )
    unclamped = variance.inputs[0] if is_clamped else variance
    means = [each for each in _near(unclamped, lambda value: value.inputs) if called(each, "mean")]
    for x, axes in ((x, graph.reduced_axes(it)) for it in reversed(means) for x in _sources(it)):
        if algebra.is_nhwc(x):
            x, axes = x.inputs[0], [TO_NHWC[axis] for axis in axes]
        is_last = axes == [len(x.shape) - 1]
        if not (is_last or (axes == [1] and len(x.shape) == 4)) or capped(2, x.shape[axes[0]]) < 2:
            continue
        trial = _Trial(x, axes[0], epsilon)
        trial.equate(variance, unclamped)
        results = (each for each in _near(root, users.__getitem__) if each.shape == x.shape)
        for result, centred in itertools.product(results, (True, False)):
            if found := trial.scale_and_shift(result, centred):
                norm = _norm(
                    anchors, x if is_last else algebra.transpose(x, TO_NHWC), epsilon, centred
                )
                found = [each[:1] for each in found] if is_open(x.shape[axes[0]]) else found
                norm = _affine(norm, *map(constant, found))
                result.become(norm if is_last else algebra.transpose(norm, TO_NCHW))
                return


def _data_of(mean: Value) -> Value:
    assert isinstance(mean.op, Opaque)
    return mean.op.arguments[0]


def _sources(mean: Value) -> list[Value]:
    """What may be the norm's data: what is averaged, or what that is the square of."""
    data = _data_of(mean)
    if algebra.is_nhwc(data):
        return [data, *(algebra.transpose(x, TO_NHWC) for x in _unsquared(data.inputs[0]))]
    return [data, *_unsquared(data)]


def _unsquared(value: Value) -> list[Value]:
    squares = isinstance(value.op, Elementwise) and value.op.name in ("multiply", "power", "square")
    return [each for each in value.inputs[:squares] if each.shape == value.shape]


def _is_algebraic(value: Value) -> bool:
    """Functions of these alone that agree on random numbers agree everywhere."""
    if isinstance(value.op, Elementwise):
        is_square = value.op.name == "power" and algebra.scalar(value.inputs[1]) == 2
        return is_square or value.op.name in _ALGEBRAIC
    return isinstance(value.op, Transpose) or bool(called(value, "mean"))


def _near(start: Value, neighbours: Callable[[Value], Sequence[Value | None]]) -> list[Value]:
    """The algebraic values that lie within a spelling's length of `start`, the nearest first."""
    found, latest = [start], [start]
    for _ in range(_LONGEST_SPELLING):
        reached = dict.fromkeys(each for value in latest for each in neighbours(value))
        latest = [each for each in reached if each and each not in found and _is_algebraic(each)]
        found += latest
    return found[:_MOST_VALUES]


class _Trial:
    """Evaluates what follows `x` on a few rows, of all magnitudes. The first axis counts trials."""

    def __init__(self, x: Value, axis: int, epsilon: float) -> None:
        self._rank, self._axis, self._epsilon = len(x.shape), axis + 1, epsilon
        shape = [capped(2, size) for size in x.shape]
        shape[axis] = _OPEN_LENGTH if is_open(x.shape[axis]) else x.shape[axis]
        sizes = np.geomspace(math.sqrt(epsilon) or 1, 1e3, 6).reshape(-1, *[1] * self._rank)
        self._x = (np.random.default_rng(0).standard_normal((6, *shape)) + 0.5) * sizes
        self._known: dict[Value, np.ndarray | None] = {x: self._x}

    def equate(self, value: Value, other: Value) -> None:
        self._known[value] = self._of(other, _LONGEST_SPELLING)

    def scale_and_shift(self, value: Value, centred: bool) -> list[np.ndarray] | None:
        """Those for each channel, if they make `value` of the norm of `x`."""
        found = self._of(value, 2 * _LONGEST_SPELLING)
        if found is None or found.shape != self._x.shape or not np.isfinite(found).all():
            return None
        found, x = (np.moveaxis(each, self._axis, -1) for each in (found, self._x))
        found, x = found.reshape(-1, x.shape[-1]), x.reshape(-1, x.shape[-1])
        normal = Norm(x.shape, self._epsilon, centred).reference(x)
        varying = normal - normal.mean(0)
        scale = (varying * found).sum(0) / (varying * varying).sum(0)
        shift = (found - scale * normal).mean(0)
        noise = 1e-10 * np.abs(found).max(0)
        if (np.abs(found - scale * normal - shift) > noise).any():
            return None
        return [
            np.where(np.abs(each) > noise, each, 0).astype("float32") for each in (scale, shift)
        ]

    def _of(self, value: Value, depth: int) -> np.ndarray | None:
        if value not in self._known:
            self._known[value] = self._computed(value, depth)
        return self._known[value]

    def _computed(self, value: Value, depth: int) -> np.ndarray | None:
        if value.array is not None:
            is_vector = value.array.size == max(value.shape, default=1)
            return value.array.astype("float64") if is_vector else None
        if not depth or not _is_algebraic(value) or len(value.shape) != self._rank:
            return None
        inputs = [_data_of(value)] if isinstance(value.op, Opaque) else value.inputs
        given = [array for each in inputs if (array := self._of(each, depth - 1)) is not None]
        if len(given) < len(inputs):
            return None
        if isinstance(value.op, Transpose):
            return given[0].transpose(0, *(axis + 1 for axis in value.op.axes))
        if isinstance(value.op, Opaque):
            return given[0].mean(tuple(at + 1 for at in graph.reduced_axes(value)), keepdims=True)
        assert isinstance(value.op, Elementwise)
        # A constant along another axis than the channels does not broadcast against the rows.
        with np.errstate(all="ignore"), contextlib.suppress(ValueError):
            return algebra.ELEMENTWISE[value.op.name](*given)
        return None


def take_sum(layer: Value, users: Users, target: Target) -> None:
    """Let a norm add the two tensors before it, where no earlier layer has fused that."""
    norm, total = layer.anchor.workload, layer.inputs[0]
    if not isinstance(norm, Norm) or total.op != Elementwise("add") or len(users[total]) != 1:
        return
    summing, parts = replace(norm, summed=True), total.inputs
    if any(each.shape != total.shape for each in parts):
        return
    if select.is_ours(layer.anchor, target) and registry.applies(summing, target):
        layer.anchor.workload, layer.inputs = summing, list(parts)
        for each in parts:
            users[each] = [layer if user is total else user for user in users[each]]
