"""Relax operators whose TVM definitions lose a NaN, an infinity or digits, defined again.

Each takes a builder and a call, and returns None to leave the call to TVM.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax, te, tirx, topi

from tvm_ext.ops.array import element
from tvm_ext.ops.tensors import dims, dtype_of, value_of
from tvm_ext.support import scalar, size_rules
from tvm_ext.support.relax_utils import static_shape
from tvm_ext.support.sizes import is_open

Legalizer = Callable[[relax.BlockBuilder, relax.Call], relax.Expr | None]
At = Sequence[tirx.Expr]

#: The terms in one partial sum, and how many of those run side by side.
_STEPS, _LANES = 64, 16


def _name(call: relax.Call) -> str:
    return str(call.op.name).rpartition(".")[2]


def _of_floats(legalizer: Legalizer) -> Legalizer:
    return lambda builder, call: (
        legalizer(builder, call) if "float" in dtype_of(call.args[0]) else None
    )


def _pointwise(function: Callable[..., tirx.Expr]) -> Legalizer:
    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        def define(shape: At, *sources: te.Tensor) -> te.Tensor:
            return te.compute(shape, lambda *at: function(*(element(x, at) for x in sources)))

        return builder.call_te(define, list(dims(call)), *call.args, primfunc_name_hint=_name(call))

    return legalize


def _clip(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    data, *bounds = call.args
    if not all(isinstance(bound, tirx.IntImm | tirx.FloatImm) for bound in bounds):
        return None
    limits = [bound.value for bound in bounds] or [0]

    def define(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *at: scalar.clip(x(*at), *limits))

    return builder.call_te(define, data, primfunc_name_hint=_name(call))


def _with_zero(function: Callable[..., te.Tensor]) -> Legalizer:
    """TVM folds a product with the number 0 to 0, NaN or not, and refuses to divide by it."""

    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        numbers = [value_of(arg) for arg in call.args if arg.ty.ndim == 0]
        return builder.call_te(function, *call.args) if 0 in numbers else None

    return legalize


def _take(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """The default mode reads wherever an index points."""
    if call.attrs.mode != "fast" or not isinstance(call.args[1].ty, relax.TensorType):
        return None
    return builder.call_te(topi.take, *call.args, call.attrs.axis, mode="clip")


def _axes(call: relax.Call, given: Sequence[int] | None) -> list[int]:
    rank = call.args[0].ty.ndim
    return list(range(rank)) if given is None else sorted(int(axis) % rank for axis in given)


def _extreme(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """TVM starts from the last finite value, and passes over a NaN."""
    axes, name = _axes(call, call.attrs.axis), _name(call)
    never = -math.inf if name == "max" else math.inf

    def define(x: te.Tensor) -> te.Tensor:
        def kind(*at: tirx.Expr) -> tirx.Expr:
            counts = (x(*at) != tirx.const(never, x.dtype)).astype("int32")
            return tirx.Select(scalar.isnan(x(*at)), 2, counts)

        plain = getattr(topi, name)(x, axes, call.attrs.keepdims)
        found = topi.max(te.compute(x.shape, kind, "kind"), axes, call.attrs.keepdims)

        def result(*at: tirx.Expr) -> tirx.Expr:
            odd = tirx.Select(found(*at) == 0, *(tirx.const(v, x.dtype) for v in (never, math.nan)))
            return tirx.Select(found(*at) == 1, plain(*at), odd)

        return te.compute(plain.shape, result, name)

    return builder.call_te(define, call.args[0], primfunc_name_hint=name) if axes else None


def _summed(shape: At, axes: Sequence[int], term: Callable[..., tirx.Expr], name: str) -> te.Tensor:
    """The sum of `term(*at)` over `axes`, which are dropped.

    A long one is a sum of partial sums. That keeps the rounding error small, and lets each run in
    a lane of a vector.
    """
    kept = [size for axis, size in enumerate(shape) if axis not in axes]
    sizes = [shape[axis] for axis in axes]

    def at(outer: At, inner: At) -> list[tirx.Expr]:
        rest, summed = iter(outer), iter(inner)
        return [next(summed if axis in axes else rest) for axis in range(len(shape))]

    count = math.prod(getattr(size, "value", 0) for size in sizes)
    if count <= 2 * _STEPS:
        walks = [te.reduce_axis((0, size), "term") for size in sizes]
        if not count and size_rules.active():  # A sum of open length may be long.
            dtype = scalar.dtype_of(term(*[0] * len(shape)))
            wide = te.compute(
                kept,
                lambda *outer: te.sum(term(*at(outer, walks)).astype("float64"), walks),
                "wide",
            )
            return te.compute(kept, lambda *outer: wide(*outer).astype(dtype), name)
        return te.compute(kept, lambda *outer: te.sum(term(*at(outer, walks)), walks), name)
    # A kept axis at the end fills the vectors by itself.
    lanes = _LANES if axes[-1] == len(shape) - 1 else 1
    blocks = -(-count // (_STEPS * lanes))
    steps = -(-count // (blocks * lanes))
    step, rank = te.reduce_axis((0, steps), "step"), len(kept)
    strides = np.cumprod([1, *map(int, sizes[:0:-1])])[::-1].tolist()

    def partial(block: tirx.Expr, *rest: tirx.Expr) -> tirx.Expr:
        flat = (block * steps + step) * lanes + rest[-1]
        inner = [flat // stride % size for stride, size in zip(strides, sizes, strict=True)]
        value = term(*at(rest[:-1], inner))
        return te.sum(scalar.or_zero(flat < count, value), step)

    parts = te.compute([blocks, *kept, lanes], lambda *each: partial(*each), f"{name}_parts")
    return _summed(parts.shape, [0, rank + 1], parts, name)


def _long_sum(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    axes, shape = _axes(call, call.attrs.axis), static_shape(call.args[0].ty)
    count = math.prod(shape[axis] for axis in axes) if shape else 0
    if not is_open(count) and count <= 2 * _STEPS:
        return None

    def define(x: te.Tensor) -> te.Tensor:
        sums = _summed(x.shape, axes, x, "sum")

        def result(*at: tirx.Expr) -> tirx.Expr:
            total = sums(
                *(i for axis, i in enumerate(at) if not call.attrs.keepdims or axis not in axes)
            )
            return total / terms if _name(call) == "mean" else total

        terms = tirx.convert(math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)
        kept = (1 if axis in axes else size for axis, size in enumerate(x.shape))
        return te.compute(list(kept) if call.attrs.keepdims else sums.shape, result, _name(call))

    return builder.call_te(define, call.args[0], primfunc_name_hint=_name(call))


def _standardized(x: te.Tensor, axes: Sequence[int], epsilon: float) -> Callable[..., tirx.Expr]:
    """The elements of (x - mean) / deviation, in float32 at least.

    TVM takes the variance as E[x²] - E[x]², which a large mean wipes out. Here it is taken from
    the deviations, and the mean from the differences to the first element.
    """
    real = "float64" if str(x.dtype) == "float64" else "float32"
    count = tirx.convert(math.prod(x.shape[axis] for axis in axes)).astype(real)

    def outer(at: At) -> list[tirx.Expr]:
        return [index for axis, index in enumerate(at) if axis not in axes]

    def shifted(*at: tirx.Expr) -> tirx.Expr:
        first = x(*(0 if axis in axes else index for axis, index in enumerate(at)))
        return x(*at).astype(real) - first.astype(real)

    sums = _summed(x.shape, axes, shifted, "sum")
    mean = te.compute(sums.shape, lambda *at: sums(*at) / count, "mean")

    def centred(*at: tirx.Expr) -> tirx.Expr:
        return shifted(*at) - mean(*outer(at))

    squares = _summed(x.shape, axes, lambda *at: centred(*at) * centred(*at), "squares")
    small = tirx.const(epsilon, real)
    scale = te.compute(sums.shape, lambda *at: tirx.rsqrt(squares(*at) / count + small), "scale")
    return lambda *at: centred(*at) * scale(*outer(at))


def _norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    attrs, name = call.attrs, _name(call)
    axes = _axes(call, attrs.axes)
    (channel,) = _axes(call, [getattr(attrs, "channel_axis", 0)])

    def define(x: te.Tensor, gamma: te.Tensor, beta: te.Tensor) -> te.Tensor:
        if name == "group_norm":
            groups, shape = int(attrs.num_groups), list(x.shape)
            width = shape[channel] // groups
            split = topi.reshape(x, [*shape[:channel], groups, width, *shape[channel + 1 :]])
            within = sorted([channel + 1, *(axis + (axis > channel) for axis in axes)])
            grouped = _standardized(split, within, attrs.epsilon)

            def normal(*at: tirx.Expr) -> tirx.Expr:
                parts = at[channel] // width, at[channel] % width
                return grouped(*at[:channel], *parts, *at[channel + 1 :])
        else:
            normal = _standardized(x, axes, attrs.epsilon)

        def result(*at: tirx.Expr) -> tirx.Expr:
            own = [at[int(axis)] for axis in (attrs.axes if name == "layer_norm" else [channel])]
            value = normal(*at)
            real = scalar.dtype_of(value)
            value = value * gamma(*own).astype(real) if attrs.scale else value
            value = value + beta(*own).astype(real) if attrs.center else value
            return value.astype(x.dtype)

        return te.compute(x.shape, result, name)

    return builder.call_te(define, *call.args, primfunc_name_hint=name) if axes else None


_OF_FLOATS: dict[str, Legalizer] = {
    "clip": _clip,
    "divide": _with_zero(topi.divide),
    "equal": _pointwise(scalar.equal),
    "max": _extreme,
    "maximum": _pointwise(scalar.maximum),
    "mean": _long_sum,
    "min": _extreme,
    "minimum": _pointwise(scalar.minimum),
    "multiply": _with_zero(topi.multiply),
    "nn.group_norm": _norm,
    "nn.instance_norm": _norm,
    "nn.layer_norm": _norm,
    "nn.relu": _clip,
    "not_equal": _pointwise(scalar.differs),
    "sum": _long_sum,
}
LEGALIZERS: dict[str, Legalizer] = {
    **{f"relax.{name}": _of_floats(legalizer) for name, legalizer in _OF_FLOATS.items()},
    "relax.logical_not": _pointwise(lambda x: scalar.negation(x.astype("bool"))),
    "relax.take": _take,
}
