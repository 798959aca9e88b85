"""Folds and fuses what follows each layer that has an epilogue, and selects implementations."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass

import numpy as np
from tvm.target import Target

from tvm_ext import workloads
from tvm_ext.kernels import registry
from tvm_ext.passes import algebra, chains, gates, graph, layout_search, norms, precision, select
from tvm_ext.passes.graph import Anchor, Elementwise, Users, Value, constant
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Relu, Step, Workload, operands
from tvm_ext.workloads.base import CHANNEL, LIKE_OUTPUT, WEIGHT
from tvm_ext.workloads.epilogue import FIRST_STEPS, KINDS, MAX_GROWTH, step_for

_MAX_STEPS = 8


@dataclass(frozen=True)
class _Link:
    """One value of an epilogue, as a step applied to the value before it."""

    value: Value
    step: Step
    operand: Value | None = None


def run(roots: list[Value], target: Target, joins_chains: bool = True) -> None:
    """Rewrite the graph in place; afterwards each layer has its `choice`."""
    users = graph.users(roots)
    for layer in _with_epilogues(roots):
        _fold_into_weights(layer, users)
    # A relu waits, since most become steps.
    precision.narrow([it for it in graph.layers(roots) if it.anchor.workload.op != "relu"], target)
    users, waiting = graph.users(roots), deque(_with_epilogues(roots))

    @functools.cache
    def spoken_for() -> set[Value]:
        found = (_links(each, users, target) for each in waiting)
        return {link.value for links in found for link in _leading(links, FIRST_STEPS)}

    while waiting:
        layer = waiting.popleft()
        norms.take_sum(layer, users, target)
        _fuse_epilogue(layer, _yielding(_links(layer, users, target), spoken_for), users, target)
    for value in graph.layers(roots):
        data, anchor = value.inputs[0], value.anchor
        if anchor.choice:
            continue
        joins_arithmetic = isinstance(data.op, Elementwise | Step) and len(users[data]) == 1
        if joins_arithmetic and _is_plain_relu(value, target):
            value.become(algebra.step("relu", data))
        else:
            precision.narrow([value] * (anchor.workload.op == "relu"), target)
            place = Surroundings(value, value, users, target)
            anchor.choice = select.choose(anchor.name, anchor.workload, target, place)
    # The choices so far were made one at a time, to settle what each layer fuses.
    layout_search.run(roots, target)
    if joins_chains:
        chains.join(roots, target)
        gates.join(roots, target)


def _with_epilogues(roots: list[Value]) -> list[Value]:
    return [each for each in graph.layers(roots) if operands.takes_steps(each.anchor.workload)]


def _sole_user(value: Value, users: Users) -> Value | None:
    user = users[value][0] if len(users[value]) == 1 else None
    return user if user and user.shape == value.shape else None


def _channel_axis(layer: Value) -> int | None:
    return workloads.results(layer.anchor.workload)[0].channel_axis


def _channel_vector(operand: Value, layer: Value) -> Value | None:
    """`operand` as one value for each of the layer's channels, if that is all it is."""
    axis, shape = _channel_axis(layer), algebra.with_rank(operand, len(layer.shape)).shape
    if axis is None or any(size != 1 for at, size in enumerate(shape) if at != axis):
        return None
    if is_open(channels := layer.shape[axis]):
        return None
    if operand.array is not None:
        return constant(np.broadcast_to(operand.array.reshape(-1), channels))
    return algebra.reshape(operand, [channels]) if shape[axis] == channels else None


def _arithmetic(value: Value, before: Value, layer: Value) -> _Link | None:
    """An elementwise operator as the step that stands for it."""
    if not isinstance(value.op, Elementwise):
        return None
    name, first = value.op.name, value.inputs[0] is before
    operand, role = None, ""
    if len(value.inputs) == 2:
        other = value.inputs[1 if first else 0]
        operand, role = _channel_vector(other, layer), CHANNEL
        if other.shape == value.shape and (operand is None or other.array is None):
            operand, role = other, LIKE_OUTPUT
        elif operand is None:
            return None
        elif first and operand.array is not None and name in ("subtract", "divide"):
            with np.errstate(all="ignore"):
                operand = constant(-operand.array if name == "subtract" else 1 / operand.array)
            name = "add" if name == "subtract" else "multiply"
    step = step_for(name, role)
    return _Link(value, step, operand) if step else None


def _fold_into_weights(layer: Value, users: Users) -> None:
    """Turn a run of constant scales and biases, such as a batch norm, into weights and a bias."""
    arguments, out_axis = workloads.arguments(layer.anchor.workload), _channel_axis(layer)
    linear = (at for at, it in enumerate(arguments) if it.role == WEIGHT)
    place = next((at for at in linear if arguments[at].channel_axis is not None), None)
    if place is None or out_axis is None:
        return
    weight, axis = layer.inputs[place].array, arguments[place].channel_axis
    if weight is None or weight.dtype != "float32":
        return
    scale, bias = np.ones(layer.shape[out_axis]), np.zeros(layer.shape[out_axis])
    last = layer
    while (user := _sole_user(last, users)) and (link := _arithmetic(user, last, layer)):
        vector = link.operand.array if link.operand else None
        if vector is None or link.step.role != CHANNEL or not np.isfinite(vector).all():
            break
        if link.step.kind == "scale":
            scale, bias = scale * vector, bias * vector
        else:
            bias = bias + vector
        last = user
    if (scale == 1).all() and last in (layer, *users[layer]):
        return
    along = [-1 if at == axis else 1 for at in range(weight.ndim)]
    # A new value, since `layer` stands for the model's own tensor, which is no longer computed.
    scaled = Value(layer.op, list(layer.inputs), layer.shape, layer.dtype)
    scaled.inputs[place] = constant(weight * scale.astype("float32").reshape(along))
    shift = algebra.along(constant(bias.astype("float32")), out_axis, len(layer.shape))
    last.become(Value(Elementwise("add"), [scaled, shift]))


def _is_plain_relu(value: Value, target: Target) -> bool:
    """Whether `value` is a float32 relu that the user has neither overridden nor singled out."""
    anchor = value.op
    is_relu = isinstance(anchor, Anchor) and anchor.workload == Relu(value.shape)
    return is_relu and select.is_ours(value.anchor, target)


def _link(value: Value, before: Value, layer: Value, target: Target) -> _Link | None:
    if _is_plain_relu(value, target):
        return _Link(value, Step("relu"))
    if not isinstance(value.op, Step):
        return _arithmetic(value, before, layer)
    if value.inputs[0] is not before:
        return None
    if not value.op.takes_operand:
        return _Link(value, value.op)
    slope = _channel_vector(value.inputs[1], layer)
    return _Link(value, value.op, slope) if slope else None


def _links(layer: Value, users: Users, target: Target) -> list[_Link]:
    """The longest epilogue that the layer could have."""
    links: list[_Link] = []
    last = layer
    while len(links) < _MAX_STEPS and (user := _sole_user(last, users)):
        if not (link := _link(user, last, layer, target)):
            break
        if math.prod(KINDS[each.step.kind].growth for each in (*links, link)) > MAX_GROWTH:
            break
        links.append(link)
        last = user
    return links


def _leading(links: list[_Link], kinds: Container[str]) -> list[_Link]:
    return list(itertools.takewhile(lambda link: link.step.kind in kinds, links))


def _yielding(links: list[_Link], spoken_for: Callable[[], set[Value]]) -> list[_Link]:
    """Leave a sum to the layer that reaches it by `FIRST_STEPS` alone: its records include it."""
    own = len(_leading(links, FIRST_STEPS))
    rest = itertools.takewhile(lambda link: link.value not in spoken_for(), links[own:])
    return [*links[:own], *rest]


def _fuse_epilogue(layer: Value, links: list[_Link], users: Users, target: Target) -> None:
    anchor = layer.anchor

    def workload() -> Workload:
        return operands.with_steps(anchor.workload, tuple(link.step for link in links))

    # The winner takes the steps that it can fuse. A shorter epilogue may have another winner.
    while True:
        while links and not registry.applies(workload(), target):
            links.pop()
        place = Surroundings(layer, links[-1].value if links else layer, users, target)
        choice = select.choose(anchor.name, workload(), target, place)
        fusable = len(_leading(links, choice.implementation.fuses))
        # A record was measured with just the steps that its implementation fuses.
        settled = fusable == len(links) or choice.seconds is not None
        del links[fusable:]
        if settled:
            break

    relus = tuple(link.value.op.name for link in links if isinstance(link.value.op, Anchor))
    inputs = [*layer.inputs, *(link.operand for link in links if link.operand)]
    last = links[-1].value if links else layer
    for link in links:
        for each in link.value.inputs:
            users[each] = [last if user is link.value else user for user in users[each]]
    last.become(Value(Anchor(anchor.name, workload(), relus, choice), inputs))
