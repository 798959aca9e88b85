"""Winograd's transforms with whole coefficients, one direction at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm.tirx import Expr

from tvm_ext.schedules import vectors

_Pass = Callable[..., list[Expr]]


def times(x: Expr, factor: int) -> Expr:
    return x * vectors.like(factor, x)


def _inputs_2(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _weights_2(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    return [a, a + c + b, a + c - b, c]


def _outputs_2(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + a + b + c, b - c - d - d]


def _inputs_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even, odd, near, far = e - times(c, 4), d - times(b, 4), e - c, times(d - b, 2)
    last = f - d - far - far
    return [times(a - c, 4) + near, even + odd, even - odd, near + far, near - far, last]


def _weights_4(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    even, odd = a + times(c, 4), b + b
    return [a, a + c + b, a + c - b, even + odd, even - odd, c]


def _outputs_4(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    near, far = times(b + c, 4), d + e
    second = times(d - e, 2) - times(b - c, 4)
    last = second + times(d - e + times(f, 4), 6)
    return [times(a, 6) + far - near, second, times(far, 4) - near, last]


@dataclass(frozen=True)
class Transform:
    """F(outputs, 3). In both directions together it multiplies sums by `odd << shift`."""

    outputs: int
    of_inputs: _Pass
    of_weights: _Pass
    of_outputs: _Pass
    odd: int
    shift: int

    @property
    def side(self) -> int:
        return self.outputs + 2


# Transformed bytes are at most 100 * 128, and transformed weights 49 * 255: both fit 16 bits.
F2 = Transform(2, _inputs_2, _weights_2, _outputs_2, 1, 2)
F4 = Transform(4, _inputs_4, _weights_4, _outputs_4, 9, 6)
