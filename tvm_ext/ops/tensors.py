"""Reading and making Relax tensors, for the operators and the frontends."""

import math
from collections.abc import Sequence

import numpy as np
import tvm
from numpy.typing import ArrayLike, DTypeLike
from tvm import relax, tirx
from tvm_ffi import structural_equal

from tvm_ext.support import size_rules, sizes
from tvm_ext.support.sizes import NotStatic as NotStatic


def dims(tensor: relax.Expr) -> tuple[int | tirx.Expr, ...]:
    """The shape: an int for each static size, an `Open` for a named one, else an expression."""
    shape = getattr(tensor.ty, "shape", None)
    if not isinstance(shape, relax.ShapeExpr):
        raise NotStatic
    return tuple(map(_size, shape.values))


def _size(given: tirx.Expr) -> int | tirx.Expr:
    try:
        return sizes.whole(given)
    except NotStatic:
        return given


def static(shape: Sequence[int | tirx.Expr]) -> tuple[int, ...]:
    """`shape`, if no size is symbolic."""
    if not all(isinstance(size, int) for size in shape):
        raise NotStatic
    return tuple(shape)


def named(shape: Sequence[int | tirx.Expr]) -> tuple[sizes.Size, ...]:
    """`shape`, if every size is static or follows from named ones."""
    return tuple(map(sizes.whole, shape))


def dtype_of(tensor: relax.Expr) -> str:
    return str(tensor.ty.dtype)


def const(value: ArrayLike, dtype: DTypeLike | None = None) -> relax.Expr:
    """A constant that keeps its NumPy type; `relax.const` alone narrows 64-bit ones."""
    array = np.array(value, dtype, order="C")
    return relax.const(array, str(array.dtype))


def value_of(tensor: relax.Expr) -> np.ndarray | None:
    """The array of a constant."""
    return tensor.value.numpy() if isinstance(tensor, tvm.ir.GenericConst) else None


def reshape(tensor: relax.Expr, shape: Sequence[int | tirx.Expr]) -> relax.Expr:
    """A reshape that leaves a constant constant."""
    value = value_of(tensor)
    if (
        size_rules.active()
        and isinstance(tensor, relax.Var)
        and sizes.is_open((dims(tensor), shape))
    ):
        count, rest = math.prod(named(dims(tensor))), math.prod(n for n in named(shape) if n != -1)
        shape = [count // rest if size == -1 else size for size in shape]
        size_rules.require_equal(f"a reshape to {shape}", count, math.prod(shape))
    if value is None:
        return relax.op.reshape(tensor, sizes.expressions(list(shape)))
    return const(value.reshape(shape))


def restated(tensor: relax.Expr, shape: Sequence[sizes.Size]) -> relax.Expr:
    """`tensor` with its open sizes spelt as in `shape`: Relax does not know the rules on them."""
    wanted = relax.ShapeExpr(list(shape))
    if structural_equal(tensor.ty.shape.values, wanted.values):
        return tensor
    return relax.op.reshape(tensor, wanted)


def transpose(tensor: relax.Expr, axes: Sequence[int]) -> relax.Expr:
    """A transpose that leaves a constant constant."""
    value = value_of(tensor)
    if value is None:
        return relax.op.permute_dims(tensor, list(axes))
    return const(value.transpose(axes))


def cast(tensor: relax.Expr, dtype: str) -> relax.Expr:
    """A cast that leaves a constant constant."""
    value = value_of(tensor)
    return relax.op.astype(tensor, dtype) if value is None else const(value, dtype)


def pad_or_crop(
    builder: relax.BlockBuilder,
    data: relax.Expr,
    margins: Sequence[tuple[int, int]],
    value: float = 0.0,
) -> relax.Expr:
    """Grow each axis by its (before, after) margins, or cut it where they are negative."""
    widths = [max(margin, 0) for pair in margins for margin in pair]
    if any(widths):
        data = relax.op.nn.pad(data, widths, pad_value=value)
    data = builder.normalize(data)
    axes = [axis for axis, pair in enumerate(margins) if min(pair) < 0]
    if not axes:
        return data
    begin = [max(-margins[axis][0], 0) for axis in axes]
    end = [dims(data)[axis] + min(margins[axis][1], 0) for axis in axes]
    if sizes.is_open(end):
        return builder.normalize(
            relax.op.strided_slice(data, axes, begin, sizes.expressions(end), assume_inbound=True)
        )
    return builder.normalize(relax.op.strided_slice(data, axes, begin, end))


def prelu(data: relax.Expr, slope: relax.Expr) -> relax.Expr:
    """PReLU with a slope that broadcasts against `data` as in NumPy."""
    shape, slopes = dims(data), static(dims(slope))
    varying = [axis for axis, size in enumerate(slopes, len(shape) - len(slopes)) if size != 1]
    if len(varying) == 1:
        return relax.op.nn.prelu(data, reshape(slope, [-1]), varying[0])
    value = value_of(slope)
    if not varying and value is not None and dtype_of(data) == "float32":
        return relax.op.nn.leakyrelu(data, float(value.item()))
    negative = relax.op.less(data, const(0, dtype_of(data)))
    return relax.op.where(negative, relax.op.multiply(data, slope), data)
