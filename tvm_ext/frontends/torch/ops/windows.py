"""Convolutions, pools, resizes and other sampling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict, cast

from tvm import relax

from tvm_ext.frontends import limits
from tvm_ext.frontends.torch.ops.call import Result, Rule, rules
from tvm_ext.ops import convolution, pooling, sampling
from tvm_ext.ops.array import Array, call, site
from tvm_ext.ops.regions import RoiAlign
from tvm_ext.ops.resize import resize
from tvm_ext.ops.tensors import NotStatic, named, static
from tvm_ext.ops.window import Sizes, Window
from tvm_ext.support.errors import Error
from tvm_ext.support.size_rules import require_at_least
from tvm_ext.support.size_scaling import scaled
from tvm_ext.support.sizes import Open, is_open, typical
from tvm_ext.workloads import Resize


class _Fields(TypedDict, total=False):
    """Those of a `Resize`."""

    mode: str
    coordinate_mode: str
    nearest_mode: str
    antialias: bool
    exclude_outside: bool
    cubic_a: float


#: The largest denominator of a factor along an open axis.
# Each of `interpolate`'s operators, with the fields of its resize.
_NEAREST: _Fields = {"coordinate_mode": "asymmetric", "nearest_mode": "floor"}
_EXACT: _Fields = {"coordinate_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
_SMOOTHED: _Fields = {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}
_RESIZES: dict[str, _Fields] = {
    **{f"upsample_nearest{rank}d": _NEAREST for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _EXACT for rank in (1, 2, 3)},
    "upsample_linear1d": {"mode": "linear"},
    "upsample_bilinear2d": {"mode": "linear"},
    "upsample_trilinear3d": {"mode": "linear"},
    "upsample_bicubic2d": {"mode": "cubic"},
    "_upsample_bilinear2d_aa": {"mode": "linear", **_SMOOTHED},
    "_upsample_bicubic2d_aa": {"mode": "cubic", **_SMOOTHED},
}


def interpolate(
    fields: _Fields,
    x: Array,
    output_size: Sequence[int] | None,
    align_corners: bool = False,
    scale_factors: Sequence[float] | None = None,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> relax.Expr:
    old = x.shape[2:]
    each = [scales] if len(old) == 1 else [scales_d, scales_h, scales_w][-len(old) :]
    factors: Sequence[float | None] = scale_factors or each
    if not all(isinstance(size, int | Open) for size in [*old, *(output_size or ())]):
        # TVM's converter derives the scale from the sizes, which is right only for a whole one.
        if fields.get("antialias") or not all(factor and factor % 1 == 0 for factor in factors):
            raise Error("it resizes an axis of symbolic size.", "Export it with static sizes.")
        raise NotStatic
    new = output_size or list(map(_scaled, old, factors))
    if not x.is_float and fields.get("mode"):
        raise Error("PyTorch interpolates integers in fixed point.", "Convert them to float first.")
    steps = [
        _scale(fields, before, after, factor, align_corners)
        for before, after, factor in zip(old, new, factors, strict=True)
    ]
    # The batch may be symbolic: it is not resized, so any size can stand in for it.
    outer = tuple(size if isinstance(size, int | Open) else 1 for size in x.shape[:2])
    limits.check_tensor("its result", typical((*outer, *new)))
    workload = Resize(
        (*outer, *old), (*outer, *new), (1.0, 1.0, *steps), by_reciprocal=True, **fields
    )
    if align_corners and not workload.antialias:
        workload = replace(workload, coordinate_mode="align_corners")
    return resize(site.get().builder, x.expr, workload)


def _scaled(size: int, factor: float | None) -> int:
    return scaled(site.get().node, "float64", size, cast(float, factor))


def _scale(fields: _Fields, old: int, new: int, factor: float | None, corners: bool) -> float:
    if is_open((old, new)):
        if factor and 1 < factor < 2:  # A short axis would keep its size, and be copied.
            require_at_least(site.get().node, new - old, 1)
        return 0 if corners or not factor else factor
    if corners and fields.get("antialias") and old > 1:
        # PyTorch's antialiasing takes the corner-aligned scale, yet samples at pixel centres. For
        # a single output its step through the input is 0, which a vast scale expresses.
        return (new - 1) / (old - 1) if new > 1 else 1e30
    # An axis that keeps its size is copied, whatever the factor, by all but the plain cubic kernel.
    copied = old == new and (fields.get("mode") != "cubic" or fields.get("antialias"))
    return new / old if corners or copied or not factor else factor


def conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> relax.Expr:
    window, operator = (
        _window(static(weight.shape[2:]), stride, padding, dilation),
        convolution.conv,
    )
    if transposed:
        extra = _each(output_padding, len(window.kernel))
        after = tuple(pad - more for pad, more in zip(window.after, extra, strict=True))
        operator, window = convolution.conv_transpose, replace(window, after=after)
    result = operator(site.get().builder, x.expr, weight.expr, window, groups)
    return convolution.add_bias(result, bias and bias.expr, window)


def max_pool(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    result: Result,
) -> list[Array]:
    """The maxima and their indices."""
    data, window = _batched(x, rank), _window(_each(kernel_size, rank), stride, padding, dilation)
    if ceil_mode:
        window = window.rounded_up(named(data.shape[2:]))
    found = [Array(pooling.max_pool(data.expr, window))]
    if result.is_used(1):
        if not all(isinstance(size, int) for size in data.shape[2:]):
            raise Error("its indices need static sizes.", "Export it with static sizes.")
        found.append(
            Array(pooling.max_indices(site.get().builder, data.expr, found[0].expr, window))
        )
    return [_unbatched(each, x) for each in found]


def average_pool(
    rank: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    if not x.is_float:
        raise Error("it averages integers, which is not supported.")
    data, window = _batched(x, rank), _window(_each(kernel_size, rank), stride, padding, (1,))
    if divisor_override is None:
        means = pooling.average_pool(
            data.expr, window, ceil=ceil_mode, count_padding=count_include_pad
        )
        return _unbatched(Array(means), x)
    window = window.rounded_up(static(data.shape[2:])) if ceil_mode else window
    means = pooling.average_pool(data.expr, window, ceil=False, count_padding=True)
    return _unbatched(Array(means) * (math.prod(window.kernel) / divisor_override), x)


def adaptive_average_pool(x: Array, output_size: Sizes) -> Array:
    operator = getattr(relax.op.nn, f"adaptive_avg_pool{len(output_size)}d")
    return _unbatched(call(operator, _batched(x, len(output_size)), list(output_size)), x)


def max_unpool(
    x: Array, indices: Array, output_size: Sizes, stride: Sizes = (), padding: Sizes = ()
) -> relax.Expr:
    """PyTorch only checks `stride` and `padding`."""
    outer = static(x.shape[: -len(output_size)])
    shape = (*outer, *static(output_size))
    limits.check_tensor("its result", shape)
    return pooling.unpool(site.get().builder, x.expr, indices.expr, shape, len(outer))


def grid_sample(
    x: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    edges = ("zeros", "border", "reflection")[padding_mode]
    return sampling.grid_sample(x, grid, mode, edges, align_corners)


def roi_align(
    x: Array,
    rois: Array,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Array:
    align = RoiAlign((pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned)
    return align(x, rois.slice(1, 1, None), rois.select(1, 0).astype("int64"))


def _window(kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    stride, padding, dilation = (
        _each(v, len(kernel)) for v in (stride or kernel, padding, dilation)
    )
    return Window(kernel, stride, dilation, padding, padding)


def _each(value: Sizes | int, rank: int) -> Sizes:
    """A value for each axis, where one may stand for all."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return static(values * rank if len(values) == 1 else values)


def _batched(x: Array, rank: int) -> Array:
    return x if x.rank == rank + 2 else x.unsqueeze(0)


def _unbatched(result: Array, x: Array) -> Array:
    return result if result.rank == x.rank else result.squeeze(0)


RULES: dict[str, Rule] = {
    **{name: Rule(functools.partial(interpolate, fields)) for name, fields in _RESIZES.items()},
    **rules("", {"max_unpool2d": max_unpool, "max_unpool3d": max_unpool}),
    **rules(
        "widened",
        {
            "_adaptive_avg_pool2d": adaptive_average_pool,
            "_adaptive_avg_pool3d": adaptive_average_pool,
            "avg_pool2d": functools.partial(average_pool, 2),
            "avg_pool3d": functools.partial(average_pool, 3),
            "convolution": conv,
            "grid_sampler_2d": grid_sample,
            "grid_sampler_3d": grid_sample,
            "max_pool2d_with_indices": functools.partial(max_pool, 2),
            "max_pool3d_with_indices": functools.partial(max_pool, 3),
            "torchvision::roi_align": roi_align,
        },
    ),
}
