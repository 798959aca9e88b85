"""The algebra of Winograd's F(m, r): m outputs of an r-tap filter from m + r - 1 products."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from tvm import tirx
from tvm.tirx import Expr

#: Interpolation points come in pairs of opposite sign, which share half of their arithmetic.
#: Zero and infinity complete the set. A ninth point would cost over a digit: errors of 1e-4.
_PAIRS = (1.0, 2.0, 0.5)


@dataclass(frozen=True)
class Transform:
    """F(`outputs`, `taps`). Their sum is from 5 to 9; or both are 1, which changes nothing."""

    outputs: int
    taps: int
    stride: ClassVar[int] = 1

    @property
    def size(self) -> int:
        """The inputs that one tile reads along an axis, and the products that it needs."""
        return self.outputs + self.taps - 1

    @property
    def weights(self) -> int:
        """How many of the products have a weight of their own. The last serves all others."""
        return self.size

    @property
    def points(self) -> list[float]:
        """The finite points: zero, then each pair. An odd size has only half of the last."""
        return [0.0, *(sign * p for p in _PAIRS for sign in (1, -1))][: self.size - 1]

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
        if self.size % 2:
            return self._of_input_with_a_lone_point(values)
        rows = [_dot(self._lagrange[0], values)]
        for index in range(1, self.size - 1, 2):
            basis = self._lagrange[index]
            even = _dot(basis[::2], values[::2])
            # The point divides the odd terms; taking it out lets an FMA put it back.
            point = self.points[index]
            odd = _dot(basis[1::2] / point, values[1::2])
            rows += [_dot([point, 1], [odd, even]), _dot([-point, 1], [odd, even])]
        return [*rows, _dot(self._lagrange[-1], values)]

    def _of_input_with_a_lone_point(self, values: Sequence[Expr]) -> list[Expr]:
        """The other points' polynomials are a smaller transform's, times the lone one's factor."""
        if self.size == 1:
            return list(values)
        smaller = Transform(self.outputs - 1, self.taps)
        lowered = [_dot([-self.points[-1], 1], pair) for pair in itertools.pairwise(values)]
        *finite, infinite = smaller.of_input(lowered)
        return [*finite, _dot(self._lagrange[-2], values), infinite]

    def of_products(self, values: Sequence[Expr]) -> list[Expr]:
        """Aᵀ times a column of `size` expressions."""
        if self.size == 1:
            return list(values)
        end = self.size - 1 - self.size % 2
        plus, minus, lone = values[1:end:2], values[2:end:2], values[end:-1]
        sums = [a + b for a, b in zip(plus, minus, strict=True)]
        differences = [a - b for a, b in zip(plus, minus, strict=True)]
        rows = [
            _dot(
                [p**power for p in self.points[1::2]],
                [*(differences if power % 2 else sums), *lone],
            )
            for power in range(self.outputs)
        ]
        rows[0] = rows[0] + values[0]
        rows[-1] = rows[-1] + values[-1]
        return rows


@dataclass(frozen=True)
class Strided:
    """`outputs` of a 3-tap filter with a stride of 2, from 2 m + 1 products in place of 3 m.

    The outer taps read the even inputs, as F(m, 2). The middle one takes the odd ones as they are.
    """

    outputs: int
    taps: ClassVar[int] = 3
    stride: ClassVar[int] = 2

    @property
    def _outer(self) -> Transform:
        return Transform(self.outputs, 2)

    @property
    def size(self) -> int:
        return 2 * self.outputs + 1

    @property
    def weights(self) -> int:
        return self._outer.size + 1

    def weight_matrix(self) -> np.ndarray:
        return np.vstack([np.insert(self._outer.weight_matrix(), 1, 0, axis=1), [0, 1, 0]])

    def of_input(self, values: Sequence[Expr]) -> list[Expr]:
        return [*self._outer.of_input(values[::2]), *values[1::2]]

    def of_products(self, values: Sequence[Expr]) -> list[Expr]:
        outer, middle = values[: self._outer.size], values[self._outer.size :]
        return [a + b for a, b in zip(self._outer.of_products(outer), middle, strict=True)]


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
