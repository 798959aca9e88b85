"""The algebra of Winograd's F(m, r): m outputs of an r-tap filter from m + r - 1 products."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

#: Interpolation points come in pairs of opposite sign, which share half of their arithmetic.
#: Zero and infinity complete the set.
_PAIRS = (1.0, 2.0, 0.5)


@dataclass(frozen=True)
class Transform:
    """F(`outputs`, `taps`). Their sum must be odd, and at most 9."""

    outputs: int
    taps: int

    @property
    def size(self) -> int:
        """The inputs that one tile reads along an axis, and the products that it needs."""
        return self.outputs + self.taps - 1

    @property
    def points(self) -> list[float]:
        """The finite points: zero, then each pair."""
        return [0.0, *(sign * p for p in _PAIRS[: self.size // 2 - 1] for sign in (1, -1))]

    @functools.cached_property
    def _lagrange(self) -> list[np.ndarray]:
        """For each point, infinity last, the polynomial that is zero at the other finite ones."""
        others: list[Sequence[float] | np.ndarray] = [
            np.delete(self.points, index) for index in range(self.size - 1)
        ]
        return [np.polynomial.polynomial.polyfromroots(roots) for roots in [*others, self.points]]

    def weight_matrix(self) -> np.ndarray:
        """G. It takes all the divisions, so that the run-time transforms are exact in binary."""
        rows = [
            point ** np.arange(self.taps) / np.polynomial.polynomial.polyval(point, basis)
            for point, basis in zip(self.points, self._lagrange, strict=False)
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])

    def of_input(self, values: Sequence[Expr]) -> list[Expr]:
        """Bᵀ times a column of `size` expressions."""
        rows = [_dot(self._lagrange[0], values)]
        for index in range(1, self.size - 1, 2):
            basis = self._lagrange[index]
            even = _dot(basis[::2], values[::2])
            # The point divides the odd terms; taking it out lets an FMA put it back.
            point = self.points[index]
            odd = _dot(basis[1::2] / point, values[1::2])
            rows += [_dot([point, 1], [odd, even]), _dot([-point, 1], [odd, even])]
        return [*rows, _dot(self._lagrange[-1], values)]

    def of_products(self, values: Sequence[Expr]) -> list[Expr]:
        """Aᵀ times a column of `size` expressions."""
        plus, minus = values[1:-1:2], values[2:-1:2]
        sums = [a + b for a, b in zip(plus, minus, strict=True)]
        differences = [a - b for a, b in zip(plus, minus, strict=True)]
        rows = [
            _dot([p**power for p in self.points[1::2]], differences if power % 2 else sums)
            for power in range(self.outputs)
        ]
        rows[0] = rows[0] + values[0]
        rows[-1] = rows[-1] + values[-1]
        return rows


def _dot(coefficients: Iterable[float], values: Sequence[Expr]) -> Expr:
    """A sum of products that starts from a plain term, so that each other one is a single FMA."""
    terms = [(float(c), v) for c, v in zip(coefficients, values, strict=False) if abs(c) > 1e-12]
    terms.sort(key=lambda term: term[0] != 1)
    total = None
    for coefficient, value in terms:
        if total is not None and coefficient == -1:
            total = total - value
            continue
        term = value if coefficient == 1 else value * tirx.const(coefficient, "float32")
        total = term if total is None else term + total
    return total


def pick(index: Expr, rows: Sequence[Expr]) -> Expr:
    """`rows[index]`. Once the loop over `index` is unrolled, only that row is left."""
    chosen = rows[-1]
    for number in reversed(range(len(rows) - 1)):
        chosen = tirx.Select(index == number, rows[number], chosen)
    return chosen
