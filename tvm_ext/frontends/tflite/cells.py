"""Recognises an LSTM, a GRU or a plain recurrent layer in the symbols of one step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_ext.frontends.tflite.symbols import Linear, Term, either_way, equals, operands


class Cell(NamedTuple):
    """One of `recurrent.USUAL`. Its parts lie side by side in each matrix."""

    kind: str
    #: Of the step's input; its last row is the bias.
    projection: np.ndarray
    weights: dict[str, np.ndarray]


def find(x: Linear, states: Sequence[Linear], results: Sequence[Term]) -> Cell | None:
    """The cell that makes `results` of `states`, of which the first is its output."""
    state, size = states[0], states[0].matrix.shape[1]
    if len(states) == 2:
        kind, parts = "lstm", _lstm(states[1], *results)
    elif not (parts := _gru(state, results[0])):
        kind = "relu" if operands(results[0], "RELU") else "tanh"
        parts = [_under(results[0], kind.upper())]
    else:
        kind = "gru"
    matrices = [each.matrix for each in parts if each and each.matrix.shape[1] == size]
    if not parts or len(matrices) < len(parts):
        return None
    whole = np.hstack(matrices)
    of_input, of_state = x.matrix.T @ whole, state.matrix.T @ whole
    projection = np.vstack([of_input, whole[-1:]])
    if any((each.matrix.T @ whole).any() for each in states[1:]):
        return None
    if kind != "gru":
        return Cell(kind, projection, {"recurrent": of_state})
    # The last two parts are the new one's: that of the input, and that which the reset scales.
    if of_state[:, 2 * size : 3 * size].any() or of_input[:, 3 * size :].any():
        return None
    weights = {"gates": of_state[:, : 2 * size], "new": of_state[:, 3 * size :]}
    return Cell(kind, projection[:, : 3 * size], weights | {"new_bias": whole[-1, 3 * size :]})


def _under(term: Term, name: str) -> Linear | None:
    """What the function `name` is applied to, if that is linear."""
    return next((each for each in operands(term, name) if isinstance(each, Linear)), None)


def _gate_on(term: Term, value: Term) -> Term | None:
    """g, if `term` is g * value."""
    return next((gate for gate, other in either_way(term, "MUL") if other is value), None)


def _gated_tanh(term: Term) -> tuple[Term, Term] | None:
    """g and y, if `term` is g * tanh(y)."""
    pairs = ((gate, operands(other, "TANH")) for gate, other in either_way(term, "MUL"))
    return next(((gate, inner[0]) for gate, inner in pairs if inner), None)


def _lstm(cell: Linear, output: Term, new_cell: Term) -> list[Linear | None]:
    leaving = _gated_tanh(output)
    for kept, added in either_way(new_cell, "ADD"):
        stay, entering = _gate_on(kept, cell), _gated_tanh(added)
        if stay is not None and entering and leaving and leaving[1] is new_cell:
            gates = [_under(each, "LOGISTIC") for each in (entering[0], stay, leaving[0])]
            return [*gates[:2], entering[1] if isinstance(entering[1], Linear) else None, gates[2]]
    return []


def _gru(state: Linear, output: Term) -> list[Linear | None]:
    for kept, added in either_way(output, "ADD"):
        update, entering = _gate_on(kept, state), _gated_tanh(added)
        rest = operands(entering[0], "SUB") if entering else ()
        if not (entering and rest and equals(rest[0], 1) and rest[1] is update):
            continue
        for given, recalled in either_way(entering[1], "ADD"):
            for reset, past in either_way(recalled, "MUL"):
                if isinstance(given, Linear) and isinstance(past, Linear):
                    return [_under(rest[1], "LOGISTIC"), _under(reset, "LOGISTIC"), given, past]
    return []
