"""Chooses among timed implementations for the whole graph at once, with its layout conversions.

One layer at a time will not do: a run of slow layers would keep its layout, since each of them
alone would add two conversions by leaving it.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels.layouts import BLOCKED, PLAIN
from tvm_ext.passes import graph, propagation, select, surroundings
from tvm_ext.passes.graph import Anchor, Choice, Tuple, Value
from tvm_ext.workloads import operands

#: The search is exact while the live tensors have no more combinations of layouts than this.
_MOST_STATES = 128

#: For each live tensor, the layout in which it was made, and all those that it has by now.
_State = dict[Value, tuple[str, frozenset[str]]]
_Options = Callable[[Anchor, str], list[Choice]]


class _Choices(NamedTuple):
    anchor: Anchor
    choice: Choice
    earlier: "_Choices | None"


class _Path(NamedTuple):
    seconds: float
    state: _State
    choices: _Choices | None


def run(roots: list[Value], target: Target) -> None:
    """Revise the layers' choices in place. Their epilogues stay as they are."""

    @functools.cache
    def options(anchor: Anchor, arrives: str) -> list[Choice]:
        first, workload = anchor.chosen, anchor.workload
        if first.seconds is None:
            return [first]
        found = select.candidates(anchor.name, workload, target, arrives)
        whole = (it for it in found if operands.cut(workload, it.implementation.fuses) == workload)
        return [it for it in whole if it.seconds is not None] or [first]

    values = [value for value in graph.in_order(roots) if value.array is None]
    if all(len(options(it.op, PLAIN)) == 1 for it in values if isinstance(it.op, Anchor)):
        return
    values.append(Value(Tuple(), list(roots)))
    last_reader = {each: value for value in values for each in value.inputs}
    paths = [_Path(0.0, {}, None)]
    for value in values:
        cheapest: dict[Hashable, _Path] = {}
        dead = {each for each in value.inputs if last_reader[each] is value}
        longer = (new for path in paths for new in _extended(path, value, options, dead, target))
        for path in sorted(longer, key=lambda path: path.seconds):
            cheapest.setdefault(tuple(path.state.values()), path)
        paths = list(cheapest.values())[:_MOST_STATES]
    choices = paths[0].choices
    while choices:
        choices.anchor.choice, choices = choices.choice, choices.earlier


def _extended(
    path: _Path, value: Value, options: _Options, dead: set[Value], target: Target
) -> Iterator[_Path]:
    def made(tensor: Value) -> str:
        return path.state[tensor][0] if tensor in path.state else PLAIN

    ways: list[Choice | None] = [None]
    if isinstance(value.op, Anchor):
        ways = [*options(value.op, BLOCKED if made(value.inputs[0]) == BLOCKED else PLAIN)]
    lanes = targets.hardware(target).lanes
    for choice in ways:
        forms = propagation.forms(value, made, lanes, choice.implementation if choice else None)
        state, seconds = dict(path.state), path.seconds + ((choice and choice.seconds) or 0)
        for tensor, layout in zip(value.inputs, forms.reads, strict=True):
            if tensor in state and len(tensor.shape) == 4 and layout not in state[tensor][1]:
                state[tensor] = state[tensor][0], state[tensor][1] | {layout}
                seconds += surroundings.pass_seconds(tensor.shape, target)
        state = {tensor: known for tensor, known in state.items() if tensor not in dead}
        state[value] = forms.made, frozenset([forms.made])
        choices = _Choices(value.anchor, choice, path.choices) if choice else path.choices
        yield _Path(seconds, state, choices)
