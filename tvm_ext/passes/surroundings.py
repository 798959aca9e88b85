"""The layouts around a layer, and the time that converting to and from them would take."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable

from tvm.target import Target

from tvm_ext import targets, workloads
from tvm_ext.kernels import registry
from tvm_ext.kernels.layouts import BLOCKED, PLAIN
from tvm_ext.passes import propagation
from tvm_ext.passes.graph import Anchor, Users, Value
from tvm_ext.support.sizes import typical

#: One more pass over a tensor: starting a kernel, and a strided load and store on one core.
_START_SECONDS = 3e-6
_SECONDS_PER_VALUE = 1e-9
#: A GPU's compute unit moves about this many times as much as a CPU's core.
_GPU_SPEEDUP = 2


def pass_seconds(shape: tuple[int, ...], target: Target) -> float:
    """An estimate for a kernel that reads and writes a tensor of `shape` once."""
    speedup = targets.hardware(target).cores * (_GPU_SPEEDUP if targets.is_gpu(target) else 1)
    return _START_SECONDS + typical(math.prod(shape)) * _SECONDS_PER_VALUE / speedup


class Surroundings:
    """Where `layer` stands in its graph. `result` is the last value that is fused into it.

    Neighbours that have no choice yet are taken to keep their default.
    """

    def __init__(self, layer: Value, result: Value, users: Users, target: Target) -> None:
        self._layer, self._result, self._users, self._target = layer, result, users, target
        self._lanes = targets.hardware(target).lanes
        self._usual: dict[Anchor, registry.Implementation] = {}

    @functools.cached_property
    def arrives(self) -> str:
        """The layout in which the layer's first input is made."""
        made: dict[Value, str] = {}
        pending = [self._layer.inputs[0]]
        while pending:
            value = pending[-1]
            unknown = [each for each in value.inputs if each not in made]
            # Most values come out the same whatever their inputs' layouts, which ends the search.
            ends = (lambda each: made.get(each, PLAIN), lambda each: made.get(each, BLOCKED))
            possible = {self._forms(value, guess).made for guess in ends}
            if len(possible) == 1:
                made[pending.pop()] = possible.pop()
            else:
                pending.append(unknown[0])
        return made[self._layer.inputs[0]]

    @functools.cached_property
    def wanted(self) -> set[str]:
        """The layouts in which the result is read, by those that do not take it as it comes."""
        found, pending, seen = set(), [self._result], {self._result}
        while pending:
            tensor = pending.pop()
            for user in self._users[tensor]:
                if user is None:
                    found.add(PLAIN)
                    continue
                plain = self._forms(user, lambda _: PLAIN)
                blocked = self._forms(
                    user, defaultdict(lambda: PLAIN, {tensor: BLOCKED}).__getitem__
                )
                reads = zip(user.inputs, plain.reads, blocked.reads, strict=True)
                found |= {one for each, one, other in reads if each is tensor and one == other}
                if plain.made != blocked.made and user not in seen:
                    seen.add(user)
                    pending.append(user)
        return found

    def extra_seconds(self, implementation: registry.Implementation) -> float:
        """For the conversions that `implementation` needs here."""
        data, result = self._layer.inputs[0], workloads.results(self._layer.anchor.workload)[0]
        reads, writes = implementation.layouts_for(self.arrives)
        before = pass_seconds(data.shape, self._target) if reads != self.arrives else 0.0
        return before + len(self.wanted - {writes}) * pass_seconds(result.shape, self._target)

    def _forms(self, value: Value, made: Callable[[Value], str]) -> propagation.Forms:
        chosen = self._implementation(value.op) if isinstance(value.op, Anchor) else None
        return propagation.forms(value, made, self._lanes, chosen)

    def _implementation(self, anchor: Anchor) -> registry.Implementation:
        if anchor.choice:
            return anchor.choice.implementation
        if anchor not in self._usual:
            self._usual[anchor] = registry.implementations(anchor.workload, self._target)[0]
        return self._usual[anchor]
