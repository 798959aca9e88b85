"""Weights that Winograd's G has transformed, and that remember what they were.

A saved model stores the plain ones, and C code transforms them again as it loads. Both must give
the same bits. So each row of G is a scale times powers of two, whose products are exact whether or
not a compiler fuses them, and both sum them in one order, by `Spectra.of_filter`.
"""

import contextlib
import contextvars
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import numpy as np
import tvm

#: So many filters at once stay in the cache, as doubles.
_AT_ONCE = 4096


class _Number(Protocol):
    def __add__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: float, /) -> Self: ...


_Doubles = TypeVar("_Doubles", bound=_Number)


@dataclass(frozen=True, eq=False)
class Spectra:
    """G w Gᵀ over the axes 1 and 2 of `plain`, which is float32 and ends with whole vectors."""

    #: G for each of the two axes.
    down: np.ndarray
    across: np.ndarray
    plain: np.ndarray

    def of_filter(self, rows: Sequence[Sequence[_Doubles]]) -> list[_Doubles]:
        """One filter's spectrum, row after row."""
        columns = (_unscaled(self.down, column) for column in zip(*rows, strict=True))
        return [
            value * (_scale(first) * _scale(second))
            for half, first in zip(zip(*columns, strict=True), self.down, strict=True)
            for value, second in zip(_unscaled(self.across, half), self.across, strict=True)
        ]

    def transformed(self) -> "Transformed":
        sides, (panels, *taps) = (len(self.down), len(self.across)), self.plain.shape[:3]
        flat = self.plain.reshape(panels, *taps, -1)
        result = np.empty((panels, math.prod(sides), flat.shape[3]), np.float32)
        step = max(_AT_ONCE // flat.shape[3], 1)
        with np.errstate(all="ignore"):
            for part in (slice(first, first + step) for first in range(0, panels, step)):
                rows = [list(row) for row in flat[part].transpose(1, 2, 0, 3).astype(np.float64)]
                for at, value in enumerate(self.of_filter(rows)):
                    result[part, at] = value
        marked = result.reshape(panels, *sides, *self.plain.shape[3:]).view(Transformed)
        marked.source = self
        return marked


def _scale(row: np.ndarray) -> float:
    return float(row[row != 0][0])


def _unscaled(matrix: np.ndarray, values: Sequence[_Doubles]) -> Iterator[_Doubles]:
    for row in matrix:
        pairs = ((x, float(by)) for x, by in zip(values, row / _scale(row), strict=True) if by)
        yield functools.reduce(operator.add, (x if by == 1 else x * by for x, by in pairs))


class Transformed(np.ndarray):
    """What is computed from it has no `source`."""

    source: Spectra | None = None


Sources = dict[tvm.runtime.Tensor, Spectra]
_sources = contextvars.ContextVar[Sources | None]("sources", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[Sources]:
    """The constants that are `note`d meanwhile."""
    found: Sources = {}
    token = _sources.set(found)
    try:
        yield found
    finally:
        _sources.reset(token)


def note(constant: tvm.runtime.Tensor, array: np.ndarray) -> None:
    """`constant` holds `array`."""
    if isinstance(array, Transformed) and array.source and (found := _sources.get()) is not None:
        found[constant] = array.source
