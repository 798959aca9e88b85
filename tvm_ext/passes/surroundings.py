"""The layouts around a layer, and the time that converting to and from them would take."""

import functools
import math
from typing import Any

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels import registry
from tvm_ext.kernels.layouts import ANY, BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.passes.graph import TO_NCHW, TO_NHWC, Value

#: The operators that keep their inputs' channels blocked.
FOLLOWERS = ("elementwise", "step", "concat", "pad")
#: One more pass over a tensor: starting a kernel, and a strided load and store on one core.
_START_SECONDS = 3e-6
_SECONDS_PER_VALUE = 1e-9
#: A GPU's compute unit moves about this many times as much as a CPU's core.
_GPU_SPEEDUP = 2


def pass_seconds(shape: tuple[int, ...], target: Target) -> float:
    """An estimate for a kernel that reads and writes a tensor of `shape` once."""
    speedup = targets.hardware(target).cores * (_GPU_SPEEDUP if targets.is_gpu(target) else 1)
    return _START_SECONDS + math.prod(shape) * _SECONDS_PER_VALUE / speedup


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
            if made == ANY or value.op in FOLLOWERS:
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
                if reads != ANY and not (user and user.op in FOLLOWERS):
                    found.add(reads)
                elif user not in seen:
                    seen.add(user)
                    pending.append(user)
        return found

    def extra_seconds(self, implementation: registry.Implementation) -> float:
        """For the conversions that `implementation` needs here."""
        workload, target = self._layer.attrs.workload, self._target
        reads, writes = implementation.layouts_for(self.arrives)
        before = pass_seconds(workload.shape, target) if reads != self.arrives else 0.0
        return before + len(self.wanted - {writes}) * pass_seconds(workload.out_shape, target)

    def _neighbour(self, value: Value) -> registry.Implementation:
        anchor = value.attrs
        if anchor.choice:
            return anchor.choice.implementation
        return registry.implementations(anchor.workload, self._target)[0]
