"""The portable form of `Resize`, which is right on any target and with any pipeline."""

import itertools
from collections.abc import Sequence

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.ops import origin, resize_taps
from tvm_ext.ops.tensors import dims
from tvm_ext.support import sizes
from tvm_ext.workloads import Resize


def resize(builder: relax.BlockBuilder, data: relax.Expr, workload: Resize) -> relax.Expr:
    """A call that resizes `data`. Its PrimFunc records the workload for our pipeline to find.

    An axis that is not resized may be symbolic in `data`; the call then records nothing.
    """
    if not workload.axes:
        return data
    data = data if isinstance(data, relax.Var) else builder.emit(data)
    constants = [relax.const(table, str(table.dtype)) for table in tables(workload)]

    def define(counts: list[tirx.Expr], *tensors: te.Tensor) -> te.Tensor:
        return compute(workload, *tensors, counts=counts)

    counts = sizes.expressions(list(workload.out_shape))
    call = builder.call_te(define, counts, data, *constants, primfunc_name_hint="resize")
    if all(isinstance(size, int | sizes.Open) for size in dims(data)):
        origin.record_workload(builder, call, workload)
    return call


def tables(workload: Resize) -> list[np.ndarray]:
    """For each resized axis, its indices (-1 where outside) and, unless nearest, its weights.

    An axis of open size has none: the kernel makes them.
    """
    arrays = []
    for axis in itertools.filterfalse(workload.is_open, workload.axes):
        taps = workload.taps(axis)
        arrays.append(np.where(taps.outside[:, None], np.int32(-1), taps.index))
        if workload.mode != "nearest":
            arrays.append(taps.weight)
    return arrays


def compute(
    workload: Resize, data: te.Tensor, *table_tensors: te.Tensor, counts: Sequence[tirx.Expr] = ()
) -> te.Tensor:
    """Resize one axis after another, given `tables(workload)` as tensors.

    `counts` is the result's shape, if the kernel has variables of its own for it.
    """
    remaining = list(table_tensors)
    dtype, axes = str(data.dtype), workload.axes
    # Interpolated values are rounded to a narrow type once, after the last axis.
    between = dtype if workload.mode == "nearest" else _arithmetic_type(dtype)
    for axis in axes:
        if workload.is_open(axis):
            count = tirx.convert((counts or workload.out_shape)[axis])
            remaining[:0] = resize_taps.tables(workload, axis, data.shape[axis], count)
        index = remaining.pop(0)
        weight = None if workload.mode == "nearest" else remaining.pop(0)
        data = _along(workload, axis, data, index, weight, dtype if axis == axes[-1] else between)
    return data


def _along(
    workload: Resize,
    axis: int,
    data: te.Tensor,
    index: te.Tensor,
    weight: te.Tensor | None,
    dtype: str,
) -> te.Tensor:
    extrapolates = not workload.is_open(axis) and workload.taps(axis).outside.any()

    def element(*at: tirx.Expr) -> tirx.Expr:
        def tap(number: int) -> tirx.Expr:
            source = te.max(index[at[axis], number], 0)
            return data(*at[:axis], source, *at[axis + 1 :])

        if weight is None:
            value = tap(0)
        else:
            real = _arithmetic_type(dtype)
            terms = [
                tap(number).astype(real) * weight[at[axis], number].astype(real)
                for number in range(int(index.shape[1]))
            ]
            value = _narrowed(_total(terms), dtype)
        if extrapolates:
            fill = tirx.const(workload.extrapolation_value, "float32").astype(dtype)
            return tirx.Select(index[at[axis], 0] < 0, fill, value)
        return value

    shape = [*data.shape[:axis], index.shape[0], *data.shape[axis + 1 :]]
    return te.compute(shape, element, name=f"resize_axis{axis}")


def _arithmetic_type(dtype: str) -> str:
    return "float64" if dtype in ("float64", "int32", "uint32", "int64", "uint64") else "float32"


def _total(terms: list[tirx.Expr]) -> tirx.Expr:
    """The sum as a balanced tree: an antialiasing filter can have hundreds of taps."""
    middle = len(terms) // 2
    return _total(terms[:middle]) + _total(terms[middle:]) if middle else terms[0]


def _narrowed(value: tirx.Expr, dtype: str) -> tirx.Expr:
    if "int" in dtype:
        limits = np.iinfo(dtype)
        value = te.max(te.min(tirx.nearbyint(value), float(limits.max)), float(limits.min))
    return value.astype(dtype)
