"""The portable form of `Resize`, which is right on any target and with any pipeline."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from tvm import relax, te, tirx

from tvm_ext.ops import origin, resize_taps
from tvm_ext.ops.tensors import dims
from tvm_ext.support import sizes
from tvm_ext.support.scalar import balanced_sum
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
    is_named = all(isinstance(size, int | sizes.Open) for size in dims(data))
    # The templates unroll the taps.
    if is_named and not resize_taps.are_uncounted(workload):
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
    workload: Resize,
    data: te.Tensor,
    *table_tensors: te.Tensor,
    counts: Sequence[tirx.Expr] = (),
    real: str = "float64",
) -> te.Tensor:
    """Resize one axis after another, given `tables(workload)` as tensors.

    `counts` is the result's shape, if the kernel has variables of its own for it. The weights along
    an open axis are worked out in `real`.
    """
    remaining, by_axis = iter(table_tensors), {}
    for axis in workload.axes:
        if workload.is_open(axis):
            count = tirx.convert((counts or workload.out_shape)[axis])
            by_axis[axis] = resize_taps.tables(workload, axis, data.shape[axis], count, real)
        else:
            by_axis[axis] = list(itertools.islice(remaining, 1 + (workload.mode != "nearest")))
    return by_tables(workload, data, by_axis)


def by_tables(
    workload: Resize, data: te.Tensor, by_axis: Mapping[int, Sequence[te.Tensor]]
) -> te.Tensor:
    """Given the indices and any weights of each axis. `workload` need not have shapes."""
    dtype, last = str(data.dtype), max(by_axis, default=0)
    # Interpolated values are rounded to a narrow type once, after the last axis.
    between = dtype if workload.mode == "nearest" else _arithmetic_type(dtype)
    for axis in sorted(by_axis):
        data = _along(workload, axis, data, dtype if axis == last else between, *by_axis[axis])
    return data


def _along(
    workload: Resize,
    axis: int,
    data: te.Tensor,
    dtype: str,
    index: te.Tensor,
    weight: te.Tensor | None = None,
) -> te.Tensor:
    extrapolates = workload.coordinate_mode == "tf_crop_and_resize"
    if extrapolates and workload.shape and not workload.is_open(axis):
        extrapolates = bool(workload.taps(axis).outside.any())
    shape = [*data.shape[:axis], index.shape[0], *data.shape[axis + 1 :]]

    def tap(at: Sequence[tirx.Expr], number: "int | tirx.Expr") -> tirx.Expr:
        value = data(*at[:axis], te.max(index[at[axis], number], 0), *at[axis + 1 :])
        if weight is None:
            return value
        factor = weight[at[axis], number].astype(_arithmetic_type(dtype))
        term = value.astype(factor.ty.dtype) * factor
        # A request may keep this axis as it is. No infinity must then spoil its neighbours.
        return term if workload.shape else tirx.Select(factor == 0, factor, term)

    sums = None
    if not isinstance(index.shape[1], tirx.IntImm):
        each = te.reduce_axis((0, index.shape[1]), "tap")
        sums = te.compute(shape, lambda *at: te.sum(tap(at, each), each), f"sums_axis{axis}")

    def element(*at: tirx.Expr) -> tirx.Expr:
        if sums is None:
            value = balanced_sum([tap(at, number) for number in range(int(index.shape[1]))])
        else:
            value = sums(*at)
        value = value if weight is None else _narrowed(value, dtype)
        if extrapolates:
            fill = tirx.const(workload.extrapolation_value, "float32").astype(dtype)
            return tirx.Select(index[at[axis], 0] < 0, fill, value)
        return value

    return te.compute(shape, element, name=f"resize_axis{axis}")


def _arithmetic_type(dtype: str) -> str:
    return "float64" if dtype in ("float64", "int32", "uint32", "int64", "uint64") else "float32"


def _narrowed(value: tirx.Expr, dtype: str) -> tirx.Expr:
    if "int" in dtype:
        limits = np.iinfo(dtype)
        value = te.max(te.min(tirx.nearbyint(value), float(limits.max)), float(limits.min))
    return value.astype(dtype)
