"""The layouts around a layer, and the time that converting to and from them would take."""

import functools
import math
from typing import Any

from tvm.target import Target

from tvm_ext import registry, targets
from tvm_ext.layouts import ANY, BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.passes.graph import TO_NCHW, TO_NHWC, Value

#: The operators that keep their inputs' channels blocked.
_FOLLOWERS = ("elementwise", "step", "concat", "pad")
#: One more pass over a tensor: starting a kernel, and a strided load and store on one core.
_START_SECONDS = 3e-6
_SECONDS_PER_VALUE = 1e-9
#: A GPU's memory is at least this many times as fast as one core's.
_GPU_SPEEDUP = 16


class Surroundings:
    """Where `layer` stands in its graph. `result` is the last value that is fused into it.

    Neighbours that have no choice yet are taken to keep their default.
    """

    def __init__(self, layer: Value, result: Value, users: Any, target: Target) -> None:
        self._layer, self._result, self._users, self._target = layer, result, users, target

    @functools.cached_property
    def arrives(self) -> str:
        """The layout in which the layer's input is made."""
        data = self._layer.inputs[0]
        if data.op == "transpose" and data.attrs == TO_NCHW:
            return CHANNELS_LAST
        pending, seen = [data], {data}
        while pending:
            value = pending.pop()
            made = self._neighbour(value).out_layout if value.op == "layer" else None
            if made == BLOCKED or (made == CHANNELS_LAST and value is data):
                return str(made)
            if made == ANY or value.op in _FOLLOWERS:
                pending += set(value.inputs) - seen
                seen.update(value.inputs)
        return PLAIN

    @functools.cached_property
    def wanted(self) -> set[str]:
        """The layouts in which the result is read."""
        found, pending, seen = set(), [self._result], {self._result}
        while pending:
            for user in self._users[pending.pop()]:
                reads = PLAIN
                if user and user.op == "layer":
                    reads = self._neighbour(user).layout
                elif user and user.op == "transpose" and user.attrs == TO_NHWC:
                    reads = CHANNELS_LAST
                if reads != ANY and not (user and user.op in _FOLLOWERS):
                    found.add(reads)
                elif user not in seen:
                    seen.add(user)
                    pending.append(user)
        return found

    def extra_seconds(self, implementation: registry.Implementation) -> float:
        """For the conversions that `implementation` needs here."""
        workload = self._layer.attrs.workload
        follows = BLOCKED if self.arrives == BLOCKED else PLAIN
        reads, writes = (
            follows if layout == ANY else layout
            for layout in (implementation.layout, implementation.out_layout)
        )
        before = self.pass_seconds(workload.shape) if reads != self.arrives else 0.0
        return before + len(self.wanted - {writes}) * self.pass_seconds(workload.out_shape)

    def pass_seconds(self, shape: tuple[int, ...]) -> float:
        """An estimate for a kernel that reads and writes a tensor of `shape` once."""
        on_cpu = self._target.kind.name == "llvm"
        speedup = targets.hardware(self._target).cores if on_cpu else _GPU_SPEEDUP
        return _START_SECONDS + math.prod(shape) * _SECONDS_PER_VALUE / speedup

    def _neighbour(self, value: Value) -> registry.Implementation:
        anchor = value.attrs
        if anchor.choice:
            return anchor.choice.implementation
        return registry.implementations(anchor.workload, self._target)[0]
