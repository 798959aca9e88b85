"""Folds and fuses what follows each convolution and dense layer, and selects implementations."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm.target import Target

from tvm_ext.hardware import libraries
from tvm_ext.kernels import overrides
from tvm_ext.passes import algebra, chains, graph, layout_search, select
from tvm_ext.passes.graph import Anchor, Users, Value, constant
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.workloads import Conv2D, Dense, Relu, Step

_MAX_STEPS = 8
#: An epilogue is one expression, and each step multiplies the work of compiling it: by as often as
#: it holds its operand, and by more if it has an exponential, of which two must not nest.
_GROWTH = {"relu": 2, "clip": 4, "leaky_relu": 3, "prelu": 3, "hard_swish": 5}
_GROWTH |= {"sigmoid": 9, "silu": 9}
_MAX_GROWTH = 80


@dataclass(frozen=True)
class _Link:
    """One value of an epilogue, as a step applied to the value before it."""

    value: Value
    step: Step
    operand: Value | None = None


def run(roots: list[Value], target: Target, joins_chains: bool = True) -> None:
    """Rewrite the graph in place; afterwards each layer has its `choice`."""
    users = graph.users(roots)
    for layer in _weighted_layers(roots):
        _fold_into_weights(layer, users)
    users = graph.users(roots)
    for layer in _weighted_layers(roots):
        _fuse_epilogue(layer, users, target)
    for value in graph.in_order(roots):
        if value.op != "layer" or value.attrs.choice:
            continue
        (data, *_), anchor = value.inputs, value.attrs
        joins_arithmetic = data.op in ("elementwise", "step") and len(users[data]) == 1
        if joins_arithmetic and _is_plain_relu(value, target):
            value.become(algebra.step("relu", data))
        else:
            place = Surroundings(value, value, users, target)
            anchor.choice = select.choose(anchor.name, anchor.workload, target, place)
    # The choices so far were made one at a time, to settle what each layer fuses.
    layout_search.run(roots, target)
    if joins_chains:
        chains.join(roots, target)


def _weighted_layers(roots: list[Value]) -> list[Value]:
    layers = [value for value in graph.in_order(roots) if value.op == "layer"]
    return [value for value in layers if isinstance(value.attrs.workload, Conv2D | Dense)]


def _sole_user(value: Value, users: Users) -> Value | None:
    user = users[value][0] if len(users[value]) == 1 else None
    return user if user and user.shape == value.shape else None


def _channel_axis(layer: Value) -> int:
    return 1 if isinstance(layer.attrs.workload, Conv2D) else len(layer.shape) - 1


def _channel_vector(operand: Value, layer: Value) -> Value | None:
    """`operand` as one value for each of the layer's channels, if that is all it is."""
    axis, shape = _channel_axis(layer), algebra.with_rank(operand, len(layer.shape)).shape
    channels = layer.shape[axis]
    if any(size != 1 for at, size in enumerate(shape) if at != axis):
        return None
    if operand.array is not None:
        return constant(np.broadcast_to(operand.array.reshape(-1), channels))
    return algebra.reshape(operand, [channels]) if shape[axis] == channels else None


def _arithmetic(value: Value, before: Value, layer: Value) -> _Link | None:
    """`value` as a bias, a scale or a residual."""
    if value.op != "elementwise" or len(value.inputs) != 2:
        return None
    name, first = value.attrs, value.inputs[0] is before
    other = value.inputs[1 if first else 0]
    vector = _channel_vector(other, layer)
    if vector is None or (other.shape == value.shape and other.array is None):
        is_residual = name == "add" and other.shape == value.shape
        return _Link(value, Step("residual"), other) if is_residual else None
    if first and vector.array is not None and name in ("subtract", "divide"):
        with np.errstate(all="ignore"):
            vector = constant(-vector.array if name == "subtract" else 1 / vector.array)
        name = "add" if name == "subtract" else "multiply"
    kind = {"add": "bias", "multiply": "scale"}.get(name)
    return _Link(value, Step(kind), vector) if kind else None


def _fold_into_weights(layer: Value, users: Users) -> None:
    """Turn a run of constant scales and biases, such as a batch norm, into weights and a bias."""
    data, weight = layer.inputs
    if weight.array is None:
        return
    scale, bias = np.ones(weight.shape[0]), np.zeros(weight.shape[0])
    last = layer
    while (user := _sole_user(last, users)) and (link := _arithmetic(user, last, layer)):
        vector = link.operand.array if link.operand else None
        if vector is None or link.step.kind == "residual" or not np.isfinite(vector).all():
            break
        if link.step.kind == "scale":
            scale, bias = scale * vector, bias * vector
        else:
            bias = bias + vector
        last = user
    if (scale == 1).all() and last in (layer, *users[layer]):
        return
    by_channel = scale.astype("float32").reshape(-1, *[1] * (len(weight.shape) - 1))
    # A new value, since `layer` stands for the model's own tensor, which is no longer computed.
    scaled = Value("layer", [data, constant(weight.array * by_channel)], layer.attrs, layer.shape)
    shift = algebra.along(constant(bias.astype("float32")), _channel_axis(layer), len(layer.shape))
    last.become(Value("elementwise", [scaled, shift], "add", layer.shape))


def _is_plain_relu(value: Value, target: Target) -> bool:
    """Whether `value` is a relu that the user has neither overridden nor singled out."""
    if value.op != "layer" or not isinstance(value.attrs.workload, Relu):
        return False
    anchor = value.attrs
    chosen = select.choose(anchor.name, anchor.workload, target).implementation
    ours = chosen.is_builtin or chosen.library in libraries.LIBRARIES
    return ours and not overrides.concerns(anchor.name)


def _link(value: Value, before: Value, layer: Value, target: Target) -> _Link | None:
    if _is_plain_relu(value, target):
        return _Link(value, Step("relu"))
    if value.op != "step":
        return _arithmetic(value, before, layer)
    if value.inputs[0] is not before:
        return None
    if not value.attrs.takes_operand:
        return _Link(value, value.attrs)
    slope = _channel_vector(value.inputs[1], layer)
    return _Link(value, value.attrs, slope) if slope else None


def _fuse_epilogue(layer: Value, users: Users, target: Target) -> None:
    anchor: Anchor = layer.attrs
    links: list[_Link] = []
    last = layer
    while len(links) < _MAX_STEPS and (user := _sole_user(last, users)):
        if not (link := _link(user, last, layer, target)):
            break
        if math.prod(_GROWTH.get(each.step.kind, 1) for each in (*links, link)) > _MAX_GROWTH:
            break
        links.append(link)
        last = user

    def workload() -> Any:
        return replace(anchor.workload, epilogue=tuple(link.step for link in links))

    # The winner takes the steps that it can fuse. A shorter epilogue may have another winner.
    while True:
        place = Surroundings(layer, links[-1].value if links else layer, users, target)
        choice = select.choose(anchor.name, workload(), target, place)
        fusable = len(select.fusable(choice.implementation, workload()).epilogue)
        # A record was measured with just the steps that its implementation fuses.
        settled = fusable == len(links) or choice.seconds is not None
        del links[fusable:]
        if settled:
            break

    relus = [link.value.attrs.name for link in links if link.value.op == "layer"]
    operands = [link.operand for link in links if link.operand]
    fused = Anchor(anchor.name, workload(), relus, choice)
    last = links[-1].value if links else layer
    for link in links:
        for each in link.value.inputs:
            users[each] = [last if user is link.value else user for user in users[each]]
    last.become(Value("layer", [*layer.inputs, *operands], fused, layer.shape))
