"""Values that arrive at run time and could do harm: indices, lengths and divisors.

A guard replaces a bad value by a harmless one, so on no target does a kernel leave its tensors.
On a CPU, `passes.assertions` has it raise an error instead.
"""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import te, tirx

from tvm_ext.ops import origin
from tvm_ext.ops.array import Array, Size, compute, constant, site
from tvm_ext.support.errors import Error

#: On a guard's PrimFunc: the text of its error. The value that it stores is one `Select`, whose
#: condition says that all is well.
MESSAGE = "tvm_ext.guard"


def positions(indices: Array, extent: Size, *, from_end: bool = True) -> Array:
    """`indices` as int64 from 0 to `extent` - 1. With `from_end`, negative ones count back."""
    if "int" not in indices.dtype:
        raise Error(f"its indices are {indices.dtype}, not integers.")
    complaint = f"an index is out of range for an axis of {extent}"
    if indices.is_constant and isinstance(extent, int):
        values = indices.known().astype(np.int64)
        bad = values[(values < (-extent if from_end else 0)) | (values >= extent)]
        if bad.size:
            raise Error(f"its index {bad[0]} is out of range for an axis of {extent}.")
        return constant(np.where(values < 0, values + extent, values))
    if isinstance(extent, int) and extent == 0:
        raise Error("it indexes an empty axis.")

    def checked(given: tirx.Expr, size: Size) -> tirx.Expr:
        index = given.astype("int64")
        index = tirx.Select(index < 0, index + size, index) if from_end else index
        return tirx.Select(tirx.all(index >= 0, index < size), index, tirx.const(0, "int64"))

    return _guard("check_indices", complaint, checked, indices, extent)


def nonzero(divisor: Array) -> Array:
    """An integer divisor, of which 0 would stop the process."""
    if divisor.is_constant:
        if not divisor.known().all():
            raise Error("it divides integers by zero.")
        return divisor

    def checked(value: tirx.Expr) -> tirx.Expr:
        return tirx.Select(value != 0, value, tirx.const(1, divisor.dtype))

    return _guard("check_divisor", "an integer is divided by zero", checked, divisor)


def requiring(condition: Array, complaint: str) -> Array:
    """Ones, where `condition` holds as it must. Multiply a result by them to keep the check."""
    if condition.is_constant and not condition.known().all():
        raise Error(f"{complaint}.")
    one, zero = tirx.const(1, "int32"), tirx.const(0, "int32")
    return _guard(
        "check",
        complaint,
        lambda holds: tirx.Select(holds != 0, one, zero),
        condition.astype("int32"),
    )


def _guard(
    name: str, complaint: str, checked: Callable[..., tirx.Expr], values: Array, *more: Size
) -> Array:
    def value(at: Sequence[tirx.Expr], source: te.Tensor, *rest: "te.Tensor | Size") -> tirx.Expr:
        return checked(source(*at), *rest)

    attrs = {MESSAGE: f"In {site.get().node}, {complaint}.", "op_pattern": origin.OPAQUE_PATTERN}
    return compute(name, values.shape, value, values, *more, **attrs)
