"""The discrete Fourier transform, as a product with a table."""

import numpy as np

from tvm_ext.ops import padding
from tvm_ext.ops.array import Array, constant
from tvm_ext.ops.tensors import static
from tvm_ext.support.errors import Error

#: The table of a transform of this length takes 0.25 GiB.
_LONGEST = 4096


def transform(x: Array, length: int, *, inverse: bool = False, one_sided: bool = False) -> Array:
    """Of the last axis but one, which is cut or padded to suit. The last holds complex parts."""
    if length > _LONGEST:
        raise Error(f"its length {length} is over the limit of {_LONGEST}.")
    half, (given, parts) = length // 2 + 1, static(x.shape[-2:])
    terms = half if inverse and one_sided else length
    x = padding.filled(x, [(0, 0)] * (x.rank - 2) + [(0, terms - given), (0, 0)], x.like(0))
    turns = np.outer(np.arange(terms), np.arange(half if one_sided and not inverse else length))
    roots = np.exp((2j if inverse else -2j) * np.pi * (turns % length) / length).round(15)
    roots = roots / length if inverse else roots
    if inverse and one_sided:  # All terms but the first and the middle one have a mirror image.
        roots[1 : (length + 1) // 2] *= 2
    by_part = np.stack([roots, 1j * roots][:parts], 1)
    table = np.stack([by_part.real] if inverse and one_sided else [by_part.real, by_part.imag], -1)
    rows = x.reshape(*x.shape[:-2], terms * parts)
    product = rows @ constant(table.reshape(terms * parts, -1), x.dtype)
    return product.reshape(*x.shape[:-2], *table.shape[2:])
