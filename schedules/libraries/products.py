"""Stacks of matrices as a BLAS takes them, and matmul through any such library."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.libraries import calls
from tvm_ext.workloads import Matmul
from tvm_ext.workloads.views import View

VERSION = 1


class Factor(NamedTuple):
    """Matrix i starts at offset + i % period * step. `stride` parts its rows, or its columns."""

    offset: int
    period: int
    step: int
    stride: int
    transposed: bool

    @classmethod
    def plain(cls, period: int, rows: int, columns: int) -> "Factor":
        return cls(0, period, rows * columns, columns, False)


def product(
    function: str,
    sides: Sequence[te.Tensor],
    factors: Sequence[Factor],
    batch: int,
    shape: Sequence[int],
    *numbers: int,
) -> te.Tensor:
    """`shape` is (rows, depth, columns). `Product` in product.h reads all before `numbers`."""
    described = (batch, *shape, *factors[0], *factors[1], *numbers)
    return calls.call(function, sides, (batch, shape[0], shape[2]), *described)


def _factor(view: View, batch: int, rows: int, columns: int) -> Factor | None:
    """The view in a BLAS's terms, unless its matrices are uneven, or have no contiguous side."""
    steps = {stride for count, stride in view.batch if count > 1} or {0}
    step = max(steps)
    if min(steps) < 0 or (step and view.batch != ((batch, step),)):
        return None
    sides = ((rows, view.row, columns, view.column), (columns, view.column, rows, view.row))
    for transposed, (lines, stride, length, gap) in enumerate(sides):
        stride = stride if lines > 1 else length
        # Matrices either follow one another, or lie side by side as heads do.
        apart = not step or step >= lines * stride or length <= step <= stride // batch
        if (gap == 1 or length == 1) and stride >= length and apart:
            return Factor(view.offset, batch if step else 1, step, stride, bool(transposed))
    return None


def _gathered(flat: te.Tensor, view: View, shape: Sequence[int]) -> te.Tensor:
    return te.compute(shape, lambda *at: flat[view.at(*at)], f"{flat.op.name}_plain")


def matmul(
    function: str, numbers: Sequence[int], cfg: Config, workload: Matmul, *inputs: te.Tensor
) -> te.Tensor:
    """A copy of each side that the library cannot read in place, the product, and "out"."""
    (batch, rows, columns), depth = workload.sizes, workload.depth
    sides, factors = list(inputs[:2]), list[Factor]()
    for at, (view, *shape) in enumerate(
        [(workload.left, rows, depth), (workload.right, depth, columns)]
    ):
        factor = _factor(view, batch, *shape)
        # One side at least must have all the matrices.
        if not factor or (at and max(factor.period, factors[0].period) < batch):
            sides[at], factor = (
                _gathered(sides[at], view, (batch, *shape)),
                Factor.plain(batch, *shape),
            )
        factors.append(factor)
    sums = product(function, sides, factors, batch, (rows, depth, columns), *numbers)
    operands = [layouts.reshaped(each, sums.shape) for each in inputs[2:]]

    def finish(*at: Expr) -> Expr:
        scaled = sums(*at).astype("float32") * tirx.const(workload.scale, "float32")
        return epilogue.apply(workload.epilogue, scaled, operands, at, 0).astype(workload.dtype)

    is_done = workload.scale == 1 and not workload.epilogue
    return sums if is_done else te.compute(sums.shape, finish, "out")
