"""A stack of matrices within a flat tensor, so that head splits and transposes need no copy."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from tvm import tirx

#: An integer, an array of them, or an expression for one.
Index: TypeAlias = "int | np.ndarray | tirx.Expr"


class View(NamedTuple):
    """Where each element lies among the tensor's `size`.

    A matrix's number is read as digits, the fastest first; `batch` has each one's count and stride.
    """

    size: int
    offset: int
    batch: tuple[tuple[int, int], ...]
    row: int
    column: int

    @classmethod
    def plain(cls, batch: int, rows: int, columns: int) -> "View":
        """Of matrices that lie one after the other, row by row."""
        return cls(batch * rows * columns, 0, ((batch, rows * columns),), columns, 1)

    def at(self, matrix: Index, row: Index, column: Index) -> "np.ndarray | tirx.Expr":
        place = matrix * 0 + self.offset + row * self.row + column * self.column
        for count, stride in self.batch:
            place, matrix = place + matrix % count * stride, matrix // count
        return place

    def places(self, shape: Sequence[int]) -> np.ndarray:
        """The position of every element of a stack of this shape."""
        return self.at(*np.indices(shape, sparse=True))


def given(stored: Sequence[object], *shape: int) -> View:
    """A workload's field as a view. An empty one is plain."""
    return View._make(stored) if stored else View.plain(*shape)
