"""A size times a float, as a formula that agrees with a framework's rounded product.

10 x 0.7 is 7 in float32, though the exact product is less. Mostly a plain fraction does the same.
But 20 x 1.05 is 21 and 60 x 1.05 is 62, so some formulas must round too.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from tvm_ext.support import sizes
from tvm_ext.support.named_sizes import MAX_ELEMENTS
from tvm_ext.support.size_rules import require_at_least
from tvm_ext.support.sizes import Size

#: A formula is tried on every size up to this, and a rule keeps calls within what was tried.
_TRIED = 2**16
#: With these bits in a factor, its product with any size that was tried is an exact double.
_BITS = 35


def scaled(what: str, dtype: str, size: Size, factor: float) -> Size:
    """The whole part of the product in `dtype`. `what` is named by the rule on an open size."""
    real = np.dtype(dtype).type
    if not sizes.is_open(size):
        return int(real(size) * real(factor))
    above, below = float(factor).as_integer_ratio()
    if below <= 64:
        if dtype == "float32":
            require_at_least(what, 2**24 // above, size)  # Then nothing is rounded.
        return size * above // below
    tried = np.arange(1, _TRIED + 1)
    wanted = (tried.astype(dtype) * real(factor)).astype("int64")

    def reach(formula: Callable[[Size], Size]) -> int:
        return int(np.append(formula(tried) == wanted, False).argmin())

    best = max(_formulas(dtype, Fraction(factor)), key=reach)
    require_at_least(what, reach(best), size)
    return best(size)


def _formulas(dtype: str, factor: Fraction) -> Iterator[Callable[[Size], Size]]:
    meant = factor.limit_denominator(1000)
    if meant.numerator * _TRIED <= MAX_ELEMENTS:
        yield lambda size: size * meant.numerator // meant.denominator
    if dtype == "float64" and abs(factor - meant) < 1e-12:
        # A float32 has 29 bits less. With an error so much larger, it rounds as the double does.
        factor = meant + (factor - meant) * 2**29
    below = 2 ** max(_BITS - math.frexp(factor)[1], 0)
    near = Fraction(math.ceil(factor * below), below)
    yield lambda size: sizes.in_float32(size * near.numerator) // near.denominator
