"""Chooses among timed implementations for the whole graph at once, with its layout conversions.

One layer at a time will not do: a run of slow layers would keep its layout, since each of them
alone would add two conversions by leaving it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tvm.target import Target

from tvm_ext.kernels.layouts import BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.passes import graph, select, surroundings
from tvm_ext.passes.graph import TO_NCHW, TO_NHWC, Value
from tvm_ext.passes.select import Choice

#: The search is exact while the live tensors have no more combinations of layouts than this.
_MOST_STATES = 128

#: For each live tensor, the layout in which it was made, and all those that it has by now.
_State = dict[Value, tuple[str, frozenset[str]]]
_Options = Callable[[Value, str], list[Choice]]


class _Path(NamedTuple):
    seconds: float
    state: _State
    #: The choices so far, as nested (layer, choice, earlier ones).
    choices: Any


def run(roots: list[Value], target: Target) -> None:
    """Revise the layers' choices in place. Their epilogues stay as they are."""

    @functools.cache
    def options(layer: Value, arrives: str) -> list[Choice]:
        first, workload = layer.attrs.choice, layer.attrs.workload
        if first.seconds is None:
            return [first]
        found = select.candidates(layer.attrs.name, workload, target, arrives)
        whole = (it for it in found if select.fusable(it.implementation, workload) == workload)
        return [it for it in whole if it.seconds is not None] or [first]

    values = [value for value in graph.in_order(roots) if value.array is None]
    if all(len(options(value, PLAIN)) == 1 for value in values if value.op == "layer"):
        return
    values.append(Value("tuple", list(roots), None, None))
    last_reader = {each: value for value in values for each in value.inputs}
    paths = [_Path(0.0, {}, None)]
    for value in values:
        cheapest: dict[Any, _Path] = {}
        dead = {each for each in value.inputs if last_reader[each] is value}
        longer = (new for path in paths for new in _extended(path, value, options, dead, target))
        for path in sorted(longer, key=lambda path: path.seconds):
            cheapest.setdefault(tuple(path.state.values()), path)
        paths = list(cheapest.values())[:_MOST_STATES]
    choices = paths[0].choices
    while choices:
        layer, layer.attrs.choice, choices = choices


def _extended(
    path: _Path, value: Value, options: _Options, dead: set[Value], target: Target
) -> Iterator[_Path]:
    for choice, made, reads in _ways(value, path.state, options):
        state, seconds = dict(path.state), path.seconds + ((choice and choice.seconds) or 0)
        for tensor, layout in reads:
            if tensor in state and len(tensor.shape or ()) == 4 and layout not in state[tensor][1]:
                state[tensor] = state[tensor][0], state[tensor][1] | {layout}
                seconds += surroundings.pass_seconds(tensor.shape, target)
        state = {tensor: forms for tensor, forms in state.items() if tensor not in dead}
        state[value] = made, frozenset([made])
        yield _Path(seconds, state, (value, choice, path.choices) if choice else path.choices)


def _ways(
    value: Value, state: _State, options: _Options
) -> Iterator[tuple[Choice | None, str, list[tuple[Value, str]]]]:
    """Each way to make `value`: the choice, its layout, and the forms that `emit` would ask for."""
    blocked = [each for each in value.inputs if each in state and state[each][0] == BLOCKED]
    if value.op == "layer":
        data, *others = value.inputs
        arrives = BLOCKED if data in blocked else PLAIN
        for choice in options(value, arrives):
            reads, writes = choice.implementation.layouts_for(arrives)
            yield choice, writes, [(data, reads), *((each, writes) for each in others[1:])]
        return
    made = reads = BLOCKED if blocked and value.op in surroundings.FOLLOWERS else PLAIN
    if value.op == "transpose":
        made = CHANNELS_LAST if value.attrs == TO_NCHW else PLAIN
        reads = CHANNELS_LAST if value.attrs == TO_NHWC else PLAIN
    yield None, made, [(each, reads) for each in value.inputs]
