"""One direction of an LSTM, a GRU or a plain recurrent layer, in their usual forms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_ext.support.errors import Error, suggest
from tvm_ext.workloads.base import PLAIN, WEIGHT, Operand, Workload, describe

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}


@dataclass(frozen=True)
class Recurrent(Workload):
    """Its data is the input's product for all steps, biases included, with the gates side by side.

    An LSTM's are input, forget, new and output. A GRU's are update, reset and new, and it resets
    after the product. The results are each step's output, and then the final states.
    """

    op: ClassVar[str] = "recurrent"

    steps: int
    batch: int
    hidden: int
    cell: str = "lstm"
    backwards: bool = False
    constant_weights: bool = True

    def __post_init__(self) -> None:
        if self.cell not in GATES:
            raise Error(f"There is no cell {self.cell!r}.", suggest(self.cell, GATES))

    @property
    def _states(self) -> list[Operand]:
        names = ["state", "cell"] if self.cell == "lstm" else ["state"]
        return [Operand(name, (self.batch, self.hidden), PLAIN) for name in names]

    @property
    def inputs(self) -> Sequence[Operand]:
        size, width = self.hidden, GATES[self.cell] * self.hidden
        own = [Operand("weight", (size, width), WEIGHT)]
        if self.cell == "gru":
            own = [
                Operand("weight", (size, 2 * size), WEIGHT),
                Operand("new", (size, size), WEIGHT),
            ]
            own.append(Operand("new_bias", (size,), PLAIN))
        return [Operand("data", (self.steps, self.batch, width)), *self._states, *own]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", (self.steps, self.batch, self.hidden)), *self._states]

    @property
    def flops(self) -> int:
        return 2 * self.steps * self.batch * GATES[self.cell] * self.hidden**2

    def reference(self, *arrays: np.ndarray) -> list[np.ndarray]:
        data, *states = arrays[: 1 + len(self._states)]
        weights, out = arrays[1 + len(states) :], np.empty(self.outputs[0].shape)
        for time in range(self.steps)[:: -1 if self.backwards else 1]:
            states = self._step(data[time], states, weights)
            out[time] = states[0]
        return [out, *states]

    def _step(
        self, given: np.ndarray, states: list[np.ndarray], weights: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        recalled = states[0] @ weights[0]
        sums = given[:, : recalled.shape[1]] + recalled
        gates = np.split(1 / (1 + np.exp(-sums)), recalled.shape[1] // self.hidden, 1)
        if self.cell == "lstm":
            cell = gates[1] * states[1] + gates[0] * np.tanh(np.split(sums, 4, 1)[2])
            return [gates[3] * np.tanh(cell), cell]
        if self.cell == "gru":
            past = gates[1] * (states[0] @ weights[1] + weights[2])
            new = np.tanh(given[:, 2 * self.hidden :] + past)
            return [(1 - gates[0]) * new + gates[0] * states[0]]
        return [np.tanh(sums) if self.cell == "tanh" else np.maximum(sums, 0)]

    def __str__(self) -> str:
        sizes = f"{self.steps} steps of {self.batch}x{self.hidden}"
        return f"{self.cell} {sizes}{' backwards' * self.backwards}{describe(self)}"
