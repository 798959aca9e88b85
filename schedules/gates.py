"""The arithmetic of one step of a recurrent layer, for one hidden unit."""

from collections.abc import Callable

from tvm import tirx

from tvm_ext.support.code import Index, Ref
from tvm_ext.support.scalar import relu


class Place:
    """One element of a buffer. Storing each gate keeps exponentials from nesting."""

    def __init__(self, buffer: Ref, *at: Index) -> None:
        self._buffer, self._at = buffer, at

    def get(self) -> tirx.Expr:
        return self._buffer[self._at]

    def set(self, value: tirx.Expr) -> tirx.Expr:
        self._buffer[self._at] = value
        return self.get()


def update(
    cell: str, sums: list[Place], given: list[tirx.Expr], old: list[tirx.Expr], new: list[Place]
) -> None:
    """Set the `new` states, from the `sums` over the `old` output and the `given` input's."""

    def gate(at: int, function: Callable[[tirx.Expr], tirx.Expr] = tirx.sigmoid) -> tirx.Expr:
        return sums[at].set(function(sums[at].get() + given[at]))

    if cell == "lstm":
        kept = new[1].set(gate(1) * old[1] + gate(0) * gate(2, tirx.tanh))
        new[0].set(gate(3) * tirx.tanh(kept))
    elif cell == "gru":
        sums[2].set(sums[2].get() * gate(1))
        keeps = gate(0)
        new[0].set((1 - keeps) * gate(2, tirx.tanh) + keeps * old[0])
    else:
        new[0].set(gate(0, tirx.tanh if cell == "tanh" else relu))
