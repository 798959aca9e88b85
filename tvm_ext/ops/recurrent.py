"""LSTM, GRU and plain recurrent layers: one kernel with a loop over time.

The caller multiplies the input by its weights for all steps at once, and adds the biases.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from tvm_ext.ops import guards, serial
from tvm_ext.ops.array import Array, note_workload
from tvm_ext.support.code import Code, Ref
from tvm_ext.support.scalar import number, relu
from tvm_ext.support.sizes import Open
from tvm_ext.workloads import Recurrent

#: A function of one element. A vector is one too, of its index.
Function = Callable[[tirx.Expr], tirx.Expr]


def unchanged(x: tirx.Expr) -> tirx.Expr:
    return x


class Cell(Protocol):
    def step(
        self, code: Code, given: Function, states: Sequence[Ref], weights: Mapping[str, Ref]
    ) -> None:
        """Update `states`, of which the first is the output, from one step's projected input."""


def _product(code: Code, start: Function, vector: Ref, matrix: Ref) -> Ref:
    """start + vector @ matrix. The inner loop runs along rows, which LLVM makes vectors of."""
    sums = code.vector(matrix.shape[1], start, matrix.dtype)
    with code.loop(matrix.shape[0]) as row, code.loop(matrix.shape[1]) as column:
        sums[column] = sums[column] + vector[row] * matrix[row, column]
    return sums


@dataclass(frozen=True)
class Plain:
    """Its weights are "recurrent" [hidden, hidden]."""

    activation: Function

    def step(
        self, code: Code, given: Function, states: Sequence[Ref], weights: Mapping[str, Ref]
    ) -> None:
        (hidden,) = states
        sums = _product(code, given, hidden, weights["recurrent"])
        with code.loop(hidden.shape[0]) as at:
            hidden[at] = self.activation(sums[at])


@dataclass(frozen=True)
class Gru:
    """The input holds the update, reset and new parts, in that order.

    Its weights are "gates" [hidden, 2 * hidden], "new" [hidden, hidden] and "new_bias" [hidden].
    """

    gate: Function
    activation: Function
    reset_after_product: bool

    def step(
        self, code: Code, given: Function, states: Sequence[Ref], weights: Mapping[str, Ref]
    ) -> None:
        (hidden,) = states
        size, dtype = hidden.shape[0], hidden.dtype
        sums = _product(code, given, hidden, weights["gates"])
        gates = code.vector(2 * size, lambda at: self.gate(sums[at]), dtype)
        source = hidden
        if not self.reset_after_product:
            source = code.vector(size, lambda at: hidden[at] * gates[size + at], dtype)
        recalled = _product(code, weights["new_bias"].__getitem__, source, weights["new"])
        with code.loop(size) as at:
            past = recalled[at] * gates[size + at] if self.reset_after_product else recalled[at]
            recalled[at] = past + given(2 * size + at)
            new = self.activation(recalled[at])
            hidden[at] = (number(1, new) - gates[at]) * new + gates[at] * hidden[at]


@dataclass(frozen=True)
class Lstm:
    """The states are the output and the cell. Parts go: input gate, forget gate, new, output gate.

    Its weights are "recurrent" [output, 4 * cell], and optionally "peephole" [4, cell]; "norm" and
    "norm_bias" [4, cell], to normalise each part; "projection" [cell, output] and its
    "projection_bias".
    """

    gate: Function
    activation: Function
    cell_activation: Function
    #: The gate that is one less the other: "input", "forget" or neither.
    coupled: str = ""
    #: What is done to the cell and to the output before they are kept.
    keep_cell: Function = unchanged
    keep_output: Function = unchanged

    def step(
        self, code: Code, given: Function, states: Sequence[Ref], weights: Mapping[str, Ref]
    ) -> None:
        output, cell = states
        size, dtype = cell.shape[0], cell.dtype
        sums = _product(code, given, output, weights["recurrent"])

        def part(which: int, function: Function) -> Ref:
            values = code.vector(size, lambda at: sums[which * size + at], dtype)
            if "peephole" in weights and which != 2:
                with code.loop(size) as at:
                    values[at] = values[at] + weights["peephole"][which, at] * cell[at]
            if "norm" in weights:
                _standardize(code, values)
                with code.loop(size) as at:
                    scaled = values[at] * weights["norm"][which, at]
                    values[at] = scaled + weights["norm_bias"][which, at]
            return code.vector(size, lambda at: function(values[at]), dtype)

        enter, stay, new = part(0, self.gate), part(1, self.gate), part(2, self.activation)
        with code.loop(size) as at:
            if self.coupled:
                derived, free = (enter, stay) if self.coupled == "input" else (stay, enter)
                derived[at] = number(1, free[at]) - free[at]
            cell[at] = self.keep_cell(stay[at] * cell[at] + enter[at] * new[at])
        leave = part(3, self.gate)
        result = code.vector(size, lambda at: leave[at] * self.cell_activation(cell[at]), dtype)
        if "projection" in weights:
            bias = weights["projection_bias"].__getitem__
            result = _product(code, bias, result, weights["projection"])
        with code.loop(output.shape[0]) as at:
            output[at] = self.keep_output(result[at])


def _standardize(code: Code, values: Ref) -> None:
    size = values.shape[0]
    moments = code.vector(2, lambda _: tirx.const(0, values.dtype), values.dtype)
    with code.loop(size) as at:
        moments[0] = moments[0] + values[at] / size.astype(values.dtype)
    with code.loop(size) as at:
        values[at] = values[at] - moments[0]
        moments[1] = moments[1] + values[at] * values[at] / size.astype(values.dtype)
    with code.loop(size) as at:
        values[at] = values[at] / tirx.sqrt(moments[1] + tirx.const(1e-8, values.dtype))


#: The cells that are the workload `Recurrent`, by its names for them.
USUAL: dict[str, Cell] = {
    "lstm": Lstm(tirx.sigmoid, tirx.tanh, tirx.tanh),
    "gru": Gru(tirx.sigmoid, tirx.tanh, reset_after_product=True),
    "tanh": Plain(tirx.tanh),
    "relu": Plain(relu),
}
_USUAL_WEIGHTS = {"recurrent", "gates", "new", "new_bias"}


def run(
    cell: Cell,
    projected: Array,
    initial: Sequence[Array],
    weights: Mapping[str, Array],
    *,
    lengths: Array | None = None,
    backwards: bool = False,
) -> list[Array]:
    """Every step's output [time, batch, size], then each final state [batch, size].

    `projected` is [time, batch, parts]. Steps past a sequence's length give zeros.
    """
    steps, batch, _ = projected.shape
    counts = [] if lengths is None else [guards.positions(lengths, steps + 1, from_end=False)]

    def write(code: Code, given: Ref, *refs: Ref) -> None:
        starts, rest = refs[: len(initial)], refs[len(initial) :]
        named, (outputs, *finals) = (
            dict(zip(weights, rest, strict=False)),
            refs[-len(initial) - 1 :],
        )
        with code.loop(given.shape[1]) as row:
            count = rest[len(weights)][row] if counts else given.shape[0]
            states = [code.scratch(start.shape[1:], start.dtype) for start in starts]
            for state, start in zip(states, starts, strict=True):
                with code.loop(state.shape[0]) as at:
                    state[at] = start[row, at]
            with code.loop(given.shape[0]) as time, code.loop(outputs.shape[2]) as at:
                outputs[time, row, at] = 0
            with code.loop(count) as step:
                time = count - 1 - step if backwards else step
                cell.step(code, lambda at: given[time, row, at], states, named)
                with code.loop(outputs.shape[2]) as at:
                    outputs[time, row, at] = states[0][at]
            for state, final in zip(states, finals, strict=True):
                with code.loop(state.shape[0]) as at:
                    final[row, at] = state[at]

    size = initial[0].shape[1]
    shapes = [(steps, batch, size), *(state.shape for state in initial)]
    outputs = [(shape, projected.dtype) for shape in shapes]
    inputs = [projected, *initial, *weights.values(), *counts]
    results = serial.kernel(type(cell).__name__.lower(), write, inputs, outputs)
    usual = next((name for name, each in USUAL.items() if each == cell), None)
    is_known = all(isinstance(each, int | Open) for each in (steps, batch)) and isinstance(
        size, int
    )
    if usual and is_known and not counts and not set(weights) - _USUAL_WEIGHTS:
        note_workload(results[0], Recurrent(steps, batch, size, usual, backwards))
    return results
