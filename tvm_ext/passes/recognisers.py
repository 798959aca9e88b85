"""States the workloads of the built-in operators that need the graph around their calls.

Each function takes a call and its tensors, and returns None to leave the call to TVM.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import SupportsInt, TypeVar

import numpy as np
from tvm import relax

from tvm_ext.passes import algebra, viewing
from tvm_ext.passes.anchors import Anchors, NotApplicableError, recognises
from tvm_ext.passes.graph import TO_NCHW, TO_NHWC, Value
from tvm_ext.support.relax_utils import static_shape
from tvm_ext.support.sizes import broadcast, is_open, whole
from tvm_ext.workloads import Conv2D, Dense, Matmul, Pool2D, Relu, Resize, Workload
from tvm_ext.workloads.base import Shape

_Item = TypeVar("_Item")


def _ints(values: Iterable[SupportsInt]) -> tuple[int, ...]:
    return tuple(map(whole, values))


def _relaid(value: Value, source: str, dest: str) -> Value:
    return algebra.transpose(value, [source.index(letter) for letter in dest])


def _is_order_of(layout: str, letters: str) -> bool:
    return sorted(str(layout)) == sorted(letters)


def noted(anchors: Anchors, workload: Workload, tensors: Sequence[Value]) -> Value | None:
    """The layer of a PrimFunc that says which workload it computes."""
    with contextlib.suppress(NotApplicableError):
        if isinstance(workload, Resize):
            return _resized(anchors, workload, *tensors)
        return anchors.layer(workload, *tensors)
    return None


@recognises("relax.nn.relu")
def _relu(anchors: Anchors, call: relax.Call, data: Value) -> Value:
    if algebra.is_nhwc(data):
        return algebra.in_nchw([data], lambda x: _relu(anchors, call, x))
    if algebra.is_stack(data):
        return algebra.stack(_relu(anchors, call, algebra.planes_of(data)), data.shape[0])
    return anchors.layer(Relu(data.shape), data)


def _resized(anchors: Anchors, resize: Resize, data: Value) -> Value:
    if not resize.axes:
        return data
    if not algebra.is_nhwc(data):
        return anchors.layer(resize, data)
    shape, out_shape = (_in_nchw(each) for each in (resize.shape, resize.out_shape))
    scales, roi = _in_nchw(resize.scales), resize.roi and _in_nchw(resize.roi)
    turned = replace(resize, shape=shape, out_shape=out_shape, scales=scales, roi=roi)
    return algebra.in_nchw([data], lambda x: _resized(anchors, turned, x))


def _in_nchw(per_axis: Sequence[_Item]) -> tuple[_Item, ...]:
    return tuple(per_axis[axis] for axis in TO_NCHW)


def _convolution(anchors: Anchors, data: Value, weight: Value, conv: Conv2D) -> Value:
    """A border of zeros around `data` joins the padding."""
    if is_open((conv.in_channels, weight.shape)):
        raise NotApplicableError
    joined, inner = with_border(conv, data)
    # Only the integer kernels take padding that depends on an open size.
    conv, data = (conv, data) if is_open(joined.padding) else (joined, inner)
    return anchors.layer(conv, data, weight)


def with_border(conv: Conv2D, data: Value) -> tuple[Conv2D, Value]:
    """`conv` with any border of zeros around `data` in its padding, and what it then reads."""
    if conv.transposed:
        return conv, data
    data, border = algebra.split_spatial_pad(data)
    padding = tuple(map(sum, zip(conv.padding, border, strict=True)))
    return replace(conv, shape=data.shape, padding=padding), data


@recognises("relax.nn.conv1d")
def _conv1d(anchors: Anchors, call: relax.Call, data: Value, weight: Value) -> Value | None:
    attrs = call.attrs
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCW", "OIW", "NCW"):
        return None
    row, taps = (algebra.reshape(v, (*v.shape[:2], 1, v.shape[2])) for v in (data, weight))
    left, right = _ints(attrs.padding)
    window = (1, *_ints(attrs.strides)), (0, left, 0, right), (1, *_ints(attrs.dilation))
    conv = Conv2D(row.shape, taps.shape[0], taps.shape[2:], *window, int(attrs.groups))
    out = _convolution(anchors, row, taps, conv)
    return algebra.reshape(out, (*out.shape[:2], out.shape[3]))


@recognises("relax.nn.conv2d")
def _conv2d(
    anchors: Anchors, call: relax.Call, data: Value, weight: Value, transposed: bool = False
) -> Value | None:
    attrs = call.attrs
    layouts = ((attrs.data_layout, "NCHW"), (attrs.out_layout, "NCHW"))
    if not all(_is_order_of(*pair) for pair in (*layouts, (attrs.kernel_layout, "OIHW"))):
        return None
    strides, padding, dilation = map(_ints, (attrs.strides, attrs.padding, attrs.dilation))
    weight = _relaid(weight, str(attrs.kernel_layout), "IOHW" if transposed else "OIHW")
    if transposed:
        inputs, outputs, *kernel = weight.shape
        by_group = algebra.reshape(weight, (attrs.groups, inputs // attrs.groups, outputs, *kernel))
        swapped = algebra.transpose(by_group, (0, 2, 1, 3, 4))
        weight = algebra.reshape(swapped, (attrs.groups * outputs, swapped.shape[2], *kernel))
        top, left, bottom, right = padding
        more_rows, more_cols = _ints(attrs.output_padding)
        padding = (top, left, bottom - more_rows, right - more_cols)
    data = _relaid(data, str(attrs.data_layout), "NCHW")
    window = (weight.shape[2:], strides, padding, dilation)
    conv = Conv2D(data.shape, weight.shape[0], *window, int(attrs.groups), transposed)
    out = _convolution(anchors, data, weight, conv)
    return _relaid(out, "NCHW", str(attrs.out_layout))


@recognises("relax.nn.conv2d_transpose")
def _conv2d_transpose(
    anchors: Anchors, call: relax.Call, data: Value, weight: Value
) -> Value | None:
    return _conv2d(anchors, call, data, weight, transposed=True)


@recognises("relax.matmul")
def _matmul(anchors: Anchors, call: relax.Call, data: Value, weight: Value) -> Value | None:
    if len(weight.shape) == 2 and not is_open(weight.shape):
        dense = Dense(data.shape, weight.shape[1])
        return anchors.layer(dense, data, algebra.transpose(weight, (1, 0)))
    # A vector is a matrix of one row on the left, and of one column on the right.
    left = algebra.with_rank(data, max(len(data.shape), 2))
    right = weight if len(weight.shape) > 1 else algebra.reshape(weight, (*weight.shape, 1))
    stack = broadcast(left.shape[:-2], right.shape[:-2])
    sides = [viewing.see(each, stack) for each in (left, right)]
    shape, views = (*stack, left.shape[-2], right.shape[-1]), [each.view for each in sides]
    matmul = Matmul(shape, left.shape[-1], views[0], views[1], sides[0].scale * sides[1].scale)
    product = anchors.layer(matmul, *(each.base for each in sides))
    return algebra.reshape(product, _ints(call.ty.shape.values))


def _pooling(
    anchors: Anchors, call: relax.Call, data: Value, make: Callable[[Shape, Shape], Pool2D | None]
) -> Value | None:
    """`make(shape, out_size)` gives the workload, whatever the call's layout."""
    layout, out_layout = str(call.attrs.layout), str(call.attrs.out_layout)
    if not _is_order_of(layout, "NCHW") or not _is_order_of(out_layout, "NCHW"):
        return None
    data = _relaid(data, layout, "NCHW")
    out_size = tuple(whole(call.ty.shape[out_layout.index(letter)]) for letter in "HW")
    pool = make(data.shape, out_size)
    return _relaid(anchors.layer(pool, data), "NCHW", out_layout) if pool else None


@recognises("relax.nn.max_pool2d", "relax.nn.avg_pool2d")
def _pool2d(anchors: Anchors, call: relax.Call, data: Value) -> Value | None:
    attrs, kind = call.attrs, "max" if "max" in call.op.name else "avg"
    geometry = [_ints(each) for each in (attrs.strides, attrs.padding, attrs.dilation)]
    counted = kind == "avg" and bool(attrs.count_include_pad)

    def make(shape: tuple[int, ...], out_size: tuple[int, ...]) -> Pool2D:
        strides, padding, dilation = geometry
        kernel = _ints(attrs.pool_size)
        return Pool2D(shape, kind, kernel, out_size, strides, padding, dilation, counted)

    return _pooling(anchors, call, data, make)


@recognises("relax.nn.max_pool1d", "relax.nn.avg_pool1d")
def _pool1d(anchors: Anchors, call: relax.Call, data: Value) -> Value | None:
    attrs, kind = call.attrs, "max" if "max" in call.op.name else "avg"
    if (attrs.layout, attrs.out_layout) != ("NCW", "NCW"):
        return None
    row, shape = (
        algebra.reshape(data, (*data.shape[:2], 1, data.shape[2])),
        _ints(call.ty.shape.values),
    )
    kernel, strides, dilation = (
        (1, *_ints(x)) for x in (attrs.pool_size, attrs.strides, attrs.dilation)
    )
    (left, right), counted = _ints(attrs.padding), kind == "avg" and bool(attrs.count_include_pad)
    pool = Pool2D(
        row.shape, kind, kernel, (1, shape[2]), strides, (0, left, 0, right), dilation, counted
    )
    return algebra.reshape(anchors.layer(pool, row), shape)


@recognises("relax.nn.adaptive_avg_pool2d")
def _adaptive_pool2d(anchors: Anchors, call: relax.Call, data: Value) -> Value | None:
    def make(shape: tuple[int, ...], out_size: tuple[int, ...]) -> Pool2D | None:
        kernel, rests = zip(*map(divmod, shape[2:], out_size), strict=True)
        return None if rests != (0, 0) else Pool2D(shape, "avg", kernel, out_size, kernel)

    return _pooling(anchors, call, data, make)


@recognises("relax.mean")
def _mean(anchors: Anchors, call: relax.Call, data: Value) -> Value | None:
    if len(data.shape) != 4 or call.attrs.axis is None:
        return None
    axes = sorted(axis % 4 for axis in _ints(call.attrs.axis))
    nhwc = axes == [1, 2] and algebra.is_nhwc(data)
    if not nhwc and axes != [2, 3]:
        return None
    data = data.inputs[0] if nhwc else data
    pooled = anchors.layer(Pool2D(data.shape, "avg", data.shape[2:], (1, 1)), data)
    if nhwc and call.attrs.keepdims:
        return algebra.transpose(pooled, TO_NHWC)
    return algebra.reshape(pooled, _ints(call.ty.shape.values))


@recognises("relax.image.resize2d")
def _resize2d(anchors: Anchors, call: relax.Call, data: Value) -> Value | None:
    attrs, layout = call.attrs, str(call.attrs.layout)
    out_shape = static_shape(call.ty)
    if out_shape is None or not _is_order_of(layout, "NCHW"):
        return None
    top, left, bottom, right = (float(each) for each in attrs.roi)
    crops = attrs.coordinate_transformation_mode == "tf_crop_and_resize"
    boxes = {"H": (top, bottom), "W": (left, right)}
    resize = Resize(
        data.shape,
        out_shape,
        scales=tuple(new / old for new, old in zip(out_shape, data.shape, strict=True)),
        mode=str(attrs.method).removesuffix("_neighbor"),
        coordinate_mode=str(attrs.coordinate_transformation_mode),
        cubic_a=float(attrs.cubic_alpha),
        exclude_outside=attrs.method == "cubic" and bool(attrs.cubic_exclude),
        roi=tuple(boxes.get(letter, (0.0, 1.0)) for letter in layout) if crops else (),
        extrapolation_value=float(attrs.extrapolation_value),
        by_reciprocal=True,
    )
    if resize.coordinate_mode == "tf_half_pixel_for_nn" and resize.mode != "nearest":
        return None
    if resize.mode != "nearest":
        return _resized(anchors, resize, data)
    # Ties round in TVM's own way here, so look for the settings that pick the same pixels.
    axes = [layout.index(letter) for letter in "HW"]
    wanted = [_nearest_pixels(resize, axis, str(attrs.rounding_method)) for axis in axes]
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    preferred = sorted(roundings, key=lambda name: name != attrs.rounding_method)
    for rounding, by_reciprocal in itertools.product(preferred, (False, True)):
        trial = replace(resize, nearest_mode=rounding, by_reciprocal=by_reciprocal)
        if all(map(np.array_equal, (trial.taps(axis).index[:, 0] for axis in axes), wanted)):
            return _resized(anchors, trial, data)
    return None


def _nearest_pixels(resize: Resize, axis: int, rounding: str) -> np.ndarray:
    """The inputs that a nearest `resize2d` picks along `axis`, in exact arithmetic; or NaN."""
    size, count, mode = resize.shape[axis], resize.out_shape[axis], resize.coordinate_mode
    out = np.arange(count)
    if mode == "pytorch_half_pixel":
        mode = "half_pixel" if count > 1 else "asymmetric"
    source = {
        "half_pixel": ((2 * out + 1) * size - count) / (2 * count),
        "tf_half_pixel_for_nn": (2 * out + 1) * size / (2 * count),
        "asymmetric": out * size / count,
        "align_corners": out * (size - 1) / max(count - 1, 1),
    }.get(mode)
    if source is None:
        return np.full(count, math.nan)
    picked = {
        "round": np.round(source),
        "round_prefer_floor": np.ceil(source - 0.5),
        "round_prefer_ceil": np.floor(source + 0.5),
        "floor": np.floor(source),
        "ceil": np.ceil(source),
    }.get(rounding or ("round" if mode == "align_corners" else "floor"), math.nan)
    return np.clip(picked, 0, size - 1)
