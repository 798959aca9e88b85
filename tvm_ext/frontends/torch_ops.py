"""Converters for the PyTorch operators that TVM lacks or gets wrong."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontends import limits
from tvm_ext.frontends.refusals import training_mode
from tvm_ext.ops import convolution, pooling, tensors
from tvm_ext.ops.resize import resize
from tvm_ext.ops.tensors import NotStatic, const, dims, dtype_of, static
from tvm_ext.ops.window import Sizes, Window
from tvm_ext.workloads import Resize

# A call's arguments by the names of its ATen schema, with the defaults filled in.
Arguments = Mapping[str, Any]
# Returns the output, or a list of them. To leave the call to TVM's own converter, it returns None
# or raises NotStatic.
Converter = Callable[[relax.BlockBuilder, Arguments], Any]

# Each of `interpolate`'s operators, with the fields of its resize.
_NEAREST = {"coordinate_mode": "asymmetric", "nearest_mode": "floor"}
_EXACT = {"coordinate_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
_SMOOTHED = {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}
_RESIZES: dict[str, dict[str, Any]] = {
    **{f"upsample_nearest{rank}d": _NEAREST for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _EXACT for rank in (1, 2, 3)},
    "upsample_linear1d": {"mode": "linear"},
    "upsample_bilinear2d": {"mode": "linear"},
    "upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic"},
    "_upsample_bilinear2d_aa": {"mode": "linear", **_SMOOTHED},
    "_upsample_bicubic2d_aa": {"mode": "cubic", **_SMOOTHED},
}


def interpolate(fields: dict[str, Any], builder: relax.BlockBuilder, args: Arguments) -> relax.Expr:
    data = args["self"]
    old = dims(data)[2:]
    factors = args.get("scale_factors") or [
        args[name] for name in ("scales", "scales_d", "scales_h", "scales_w") if name in args
    ]
    factors = factors or [None] * len(old)
    if not all(isinstance(size, int) for size in [*old, *(args["output_size"] or ())]):
        # TVM's converter derives the scale from the sizes, which is right only for a whole one.
        if fields.get("antialias") or not all(factor and factor % 1 == 0 for factor in factors):
            raise Error("it resizes an axis of symbolic size.", "Export it with static sizes.")
        raise NotStatic
    new = args["output_size"] or [math.floor(n * f) for n, f in zip(old, factors, strict=True)]
    corners = bool(args.get("align_corners"))
    scales = [
        _scale(fields, before, after, factor, corners)
        for before, after, factor in zip(old, new, factors, strict=True)
    ]
    # The batch may be symbolic: it is not resized, so any size can stand in for it.
    outer = tuple(size if isinstance(size, int) else 1 for size in dims(data)[:2])
    limits.check_tensor("its result", (*outer, *new))
    workload = Resize(
        (*outer, *old), (*outer, *new), (1.0, 1.0, *scales), by_reciprocal=True, **fields
    )
    if corners and not workload.antialias:
        workload = replace(workload, coordinate_mode="align_corners")
    return resize(builder, data, workload)


def _scale(
    fields: dict[str, Any], old: int, new: int, factor: float | None, corners: bool
) -> float:
    if corners and fields.get("antialias") and old > 1:
        # PyTorch's antialiasing takes the corner-aligned scale, yet samples at pixel centres. For
        # a single output its step through the input is 0, which a vast scale expresses.
        return (new - 1) / (old - 1) if new > 1 else 1e30
    # An axis that keeps its size is copied, whatever the factor, by all but the plain cubic kernel.
    copied = old == new and (fields.get("mode") != "cubic" or fields.get("antialias"))
    return new / old if corners or copied or not factor else factor


def conv(builder: relax.BlockBuilder, args: Arguments) -> relax.Expr:
    weight = args["weight"]
    window = _window(args, static(dims(weight)[2:]))
    operator = convolution.conv
    if args["transposed"]:
        extra = _each(args["output_padding"], len(window.kernel))
        after = tuple(pad - more for pad, more in zip(window.after, extra, strict=True))
        operator, window = convolution.conv_transpose, replace(window, after=after)
    result = operator(builder, args["self"], weight, window, args["groups"])
    return convolution.add_bias(result, args["bias"], window)


def max_pool(rank: int, builder: relax.BlockBuilder, args: Arguments) -> list[relax.Expr]:
    """The maxima and their indices."""
    data = _batched(builder, args["self"], rank)
    window = _window(args, _each(args["kernel_size"], rank))
    if args["ceil_mode"]:
        window = window.rounded_up(static(dims(data)[2:]))
    results = [builder.emit(pooling.max_pool(data, window))]
    if 1 in args["outputs_used"]:
        if not all(isinstance(size, int) for size in dims(data)[2:]):
            raise Error("its indices need static sizes.", "Export it with static sizes.")
        results.append(pooling.max_indices(builder, data, results[0], window))
    return [_unbatched(result, args["self"], rank) for result in results]


def average_pool(rank: int, builder: relax.BlockBuilder, args: Arguments) -> relax.Expr:
    data = _batched(builder, args["self"], rank)
    window, divisor = _window(args, _each(args["kernel_size"], rank)), args["divisor_override"]
    if divisor is None:
        ceil, count_padding = args["ceil_mode"], args["count_include_pad"]
        result = pooling.average_pool(data, window, ceil=ceil, count_padding=count_padding)
    else:
        window = window.rounded_up(static(dims(data)[2:])) if args["ceil_mode"] else window
        result = pooling.average_pool(data, window, ceil=False, count_padding=True)
        share = const(math.prod(window.kernel) / divisor, dtype_of(data))
        result = relax.op.multiply(result, share)
    return _unbatched(result, args["self"], rank)


def max_unpool(rank: int, builder: relax.BlockBuilder, args: Arguments) -> relax.Expr:
    outer = static(dims(args["self"])[:-rank])
    shape = (*outer, *static(args["output_size"]))
    limits.check_tensor("its result", shape)
    return pooling.unpool(builder, args["self"], args["indices"], shape, len(outer))


def prelu(builder: relax.BlockBuilder, args: Arguments) -> relax.Expr:
    data = args["self"]
    slope = tensors.reshape(args["weight"], [-1] + [1] * (len(dims(data)) - 2))
    return tensors.prelu(data, builder.normalize(slope))


def _refuse_training(builder: relax.BlockBuilder, args: Arguments) -> None:
    """Batch norm without running statistics is the same in both modes, and so is no dropout."""
    updates_statistics = args.get("training") and args.get("running_mean") is not None
    if updates_statistics or (args.get("train") and args["p"]):
        raise training_mode()


def _window(args: Arguments, kernel: Sizes) -> Window:
    strides = _each(args["stride"] or kernel, len(kernel))
    padding = _each(args["padding"], len(kernel))
    return Window(kernel, strides, _each(args.get("dilation", 1), len(kernel)), padding, padding)


def _each(value: Any, rank: int) -> Sizes:
    """A value for each axis, where one may stand for all."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return static(values * rank if len(values) == 1 else values)


def _batched(builder: relax.BlockBuilder, data: relax.Expr, rank: int) -> relax.Expr:
    return data if len(dims(data)) == rank + 2 else builder.emit(relax.op.expand_dims(data, 0))


def _unbatched(result: relax.Expr, data: relax.Expr, rank: int) -> relax.Expr:
    return result if len(dims(data)) == rank + 2 else relax.op.squeeze(result, [0])


# Operators to keep whole: PyTorch would decompose them into index arithmetic and `where`.
KEPT_WHOLE: dict[str, Converter] = {
    **{
        f"{name}.{overload}": functools.partial(interpolate, fields)
        for name, fields in _RESIZES.items()
        for overload in ("vec", "default")
    },
    "max_unpool2d.default": functools.partial(max_unpool, 2),
    "max_unpool3d.default": functools.partial(max_unpool, 3),
    "prelu.default": prelu,
    "silu.default": lambda builder, args: relax.op.nn.silu(args["self"]),
}

CONVERTERS: dict[str, Converter] = {
    **KEPT_WHOLE,
    "_native_batch_norm_legit_functional.default": _refuse_training,
    "avg_pool2d.default": functools.partial(average_pool, 2),
    "avg_pool3d.default": functools.partial(average_pool, 3),
    "batch_norm.default": _refuse_training,
    "convolution.default": conv,
    "dropout.default": _refuse_training,
    "max_pool2d_with_indices.default": functools.partial(max_pool, 2),
    "max_pool3d_with_indices.default": functools.partial(max_pool, 3),
    "native_dropout.default": _refuse_training,
}
