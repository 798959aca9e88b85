"""Reshapes of open sizes as kernels that can be fused, where that takes no open divisor.

The axes fall into runs that hold equally many elements before and after. An index then needs
dividing only within its run.
"""

import itertools
import math
import operator
from collections.abc import Sequence

from tvm import relax, te, tirx

from tvm_ext.support import sizes
from tvm_ext.support.relax_utils import static_shape
from tvm_ext.support.sizes import Size


def _runs(before: Sequence[Size], after: Sequence[Size]) -> list[tuple[range, range]] | None:
    """The axes of each on both sides."""
    old, new = (
        {count: at for at, count in enumerate(itertools.accumulate(shape, operator.mul, initial=1))}
        for shape in (before, after)
    )
    cuts = [(0, 0), *sorted((at, new[count]) for count, at in old.items() if count in new)]
    if cuts[-1] != (len(before), len(after)):
        return None
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


def legalized(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Or else `call` itself, which stays a view."""
    before, after = static_shape(call.args[0].ty), static_shape(call.ty)
    if before is None or after is None or (runs := _runs(before, after)) is None:
        return call
    if any(sizes.is_open(before[old.start + 1 : old.stop]) for old, _ in runs):
        return call

    def reshape(data: te.Tensor, shape: Sequence[tirx.Expr]) -> te.Tensor:
        def element(*at: tirx.Expr) -> tirx.Expr:
            source = []
            for old, new in runs:
                flat = tirx.const(0, "int64")
                for axis in new:
                    flat = flat * shape[axis] + at[axis]
                for axis in old:
                    index = flat // math.prod(before[axis + 1 : old.stop])
                    source.append(index if axis == old.start else index % before[axis])
            return data(*source)

        return te.compute(shape, element, "T_reshape")

    return builder.call_te(reshape, call.args[0], list(call.ty.shape.values))
