"""Small tensors of sizes. Importers work on their elements, which are expressions, at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax, tirx

from tvm_ext.ops.array import compute
from tvm_ext.ops.tensors import NotStatic, const, dims, value_of
from tvm_ext.support import sizes
from tvm_ext.support.sizes import Size

_LONGEST = 64


@dataclass(frozen=True, eq=False)
class Sizes:
    """Its elements, in an array of objects, follow from named sizes."""

    array: np.ndarray
    dtype: str


def of(values: object, dtype: str) -> "Sizes | relax.Expr":
    """A constant, unless some element is open."""
    items = np.array(values, object)
    return Sizes(items, dtype) if sizes.is_open(list(items.flat)) else const(items, dtype)


def elements(value: "Sizes | relax.Expr") -> np.ndarray:
    """Floats count only if they are whole, since then their arithmetic is that of integers."""
    if isinstance(value, Sizes):
        return value.array
    known = value_of(value) if math.prod(sizes.typical(dims(value))) <= _LONGEST else None
    if known is None or (known.dtype.kind == "f" and (known % 1 != 0).any()):
        raise NotStatic
    return known.astype(np.int64).astype(object)


def computed(value: "Sizes | relax.Expr | None") -> "relax.Expr | None":
    """`value` for a kernel to read."""
    if not isinstance(value, Sizes):
        return value
    shape = value.array.shape

    def element(at: Sequence[tirx.Expr], *items: Size) -> tirx.Expr:
        place = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(at))
        result, *rest = (tirx.convert(each).astype(value.dtype) for each in items)
        for number, item in enumerate(rest, 1):
            result = tirx.Select(place == number, item, result)
        return result

    return compute("sizes", shape, element, *value.array.flat).expr
