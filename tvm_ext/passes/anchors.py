"""Recognises the Relax operators that go through an op strategy, and states their workloads.

Each function takes a call and its tensors, and returns None to leave the call to TVM.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax

from tvm_ext.passes import algebra
from tvm_ext.passes.graph import TO_NCHW, TO_NHWC, Anchor, Value
from tvm_ext.support.relax_utils import static_shape
from tvm_ext.workloads import Conv2D, Dense, Pool2D, Relu, Resize, Softmax, Workload


def _ints(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, values))


def _relaid(value: Value, source: str, dest: str) -> Value:
    return algebra.transpose(value, [source.index(letter) for letter in dest])


def _is_order_of(layout: Any, letters: str) -> bool:
    return sorted(str(layout)) == sorted(letters)


class Anchors:
    """Makes layers, and names each by its op and its place among the layers of that op."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self.recognisers: dict[str, Callable[..., Value | None]] = {
            "nn.conv1d": self._conv1d,
            "nn.conv2d": self._conv2d,
            "nn.conv2d_transpose": self._conv2d_transpose,
            "matmul": self._matmul,
            "nn.relu": lambda call, data: self.relu(data),
            "nn.softmax": self._softmax,
            "nn.log_softmax": self._softmax,
            "nn.max_pool2d": self._pool2d,
            "nn.avg_pool2d": self._pool2d,
            "nn.adaptive_avg_pool2d": self._adaptive_pool2d,
            "mean": self._mean,
            "image.resize2d": self._resize2d,
        }

    def _layer(self, workload: Workload, *inputs: Value) -> Value:
        name = f"{workload.op}_{self._counts[workload.op]}"
        self._counts[workload.op] += 1
        return Value("layer", list(inputs), Anchor(name, workload), workload.out_shape)

    def relu(self, data: Value) -> Value:
        """A relu layer."""
        if algebra.is_nhwc(data):
            return algebra.in_nchw([data], self.relu)
        return self._layer(Relu(data.shape), data)

    def resize(self, resize: Resize, data: Value) -> Value:
        """A resize layer."""
        if not resize.axes:
            return data
        if not algebra.is_nhwc(data):
            return self._layer(resize, data)
        per_axis = {name: getattr(resize, name) for name in ("shape", "out_shape", "scales", "roi")}
        turned: Any = {key: old and tuple(old[a] for a in TO_NCHW) for key, old in per_axis.items()}
        return algebra.in_nchw([data], lambda x: self.resize(replace(resize, **turned), x))

    def _convolution(self, data: Value, weight: Value, groups: int, **fields: Any) -> Value:
        if not fields.get("transposed"):
            data, border = algebra.split_spatial_pad(data)
            fields["padding"] = tuple(map(sum, zip(fields["padding"], border, strict=True)))
        fields["constant_weights"] = weight.array is not None
        conv = Conv2D(data.shape, weight.shape[0], weight.shape[2:], groups=int(groups), **fields)
        return self._layer(conv, data, weight)

    def _conv1d(self, call: relax.Call, data: Value, weight: Value) -> Value | None:
        attrs = call.attrs
        if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) != ("NCW", "OIW", "NCW"):
            return None
        row, taps = (algebra.reshape(v, (*v.shape[:2], 1, v.shape[2])) for v in (data, weight))
        left, right = _ints(attrs.padding)
        steps = {"strides": (1, *_ints(attrs.strides)), "dilation": (1, *_ints(attrs.dilation))}
        out = self._convolution(row, taps, attrs.groups, padding=(0, left, 0, right), **steps)
        return algebra.reshape(out, (*out.shape[:2], out.shape[3]))

    def _conv2d(
        self, call: relax.Call, data: Value, weight: Value, transposed: bool = False
    ) -> Value | None:
        attrs = call.attrs
        layouts = ((attrs.data_layout, "NCHW"), (attrs.out_layout, "NCHW"))
        if not all(_is_order_of(*pair) for pair in (*layouts, (attrs.kernel_layout, "OIHW"))):
            return None
        fields: dict[str, Any] = {
            name: _ints(getattr(attrs, name)) for name in ("strides", "padding", "dilation")
        }
        weight = _relaid(weight, str(attrs.kernel_layout), "IOHW" if transposed else "OIHW")
        if transposed:
            inputs, outputs, *kernel = weight.shape
            by_group = algebra.reshape(
                weight, (attrs.groups, inputs // attrs.groups, outputs, *kernel)
            )
            swapped = algebra.transpose(by_group, (0, 2, 1, 3, 4))
            weight = algebra.reshape(swapped, (attrs.groups * outputs, swapped.shape[2], *kernel))
            top, left, bottom, right = fields["padding"]
            more_rows, more_cols = _ints(attrs.output_padding)
            fields |= {"padding": (top, left, bottom - more_rows, right - more_cols)}
            fields |= {"transposed": True}
        data = _relaid(data, str(attrs.data_layout), "NCHW")
        out = self._convolution(data, weight, attrs.groups, **fields)
        return _relaid(out, "NCHW", str(attrs.out_layout))

    def _conv2d_transpose(self, call: relax.Call, data: Value, weight: Value) -> Value | None:
        return self._conv2d(call, data, weight, transposed=True)

    def _matmul(self, call: relax.Call, data: Value, weight: Value) -> Value | None:
        if len(weight.shape) != 2:
            return None
        dense = Dense(data.shape, weight.shape[1], constant_weights=weight.array is not None)
        return self._layer(dense, data, algebra.transpose(weight, (1, 0)))

    def _softmax(self, call: relax.Call, data: Value) -> Value | None:
        if not data.shape:
            return None
        axis, log = int(call.attrs.axis) % len(data.shape), "log" in call.op.name
        return self._layer(Softmax(data.shape, axis, log), data)

    def _pooling(self, call: relax.Call, data: Value, make: Callable[..., Any]) -> Value | None:
        """`make(shape, out_size)` gives the workload, whatever the call's layout."""
        layout, out_layout = str(call.attrs.layout), str(call.attrs.out_layout)
        if not _is_order_of(layout, "NCHW") or not _is_order_of(out_layout, "NCHW"):
            return None
        data = _relaid(data, layout, "NCHW")
        out_size = tuple(int(call.ty.shape[out_layout.index(letter)]) for letter in "HW")
        pool = make(data.shape, out_size)
        return pool and _relaid(self._layer(pool, data), "NCHW", out_layout)

    def _pool2d(self, call: relax.Call, data: Value) -> Value | None:
        attrs, kind = call.attrs, "max" if "max" in call.op.name else "avg"
        geometry = [_ints(each) for each in (attrs.strides, attrs.padding, attrs.dilation)]
        counted = kind == "avg" and bool(attrs.count_include_pad)

        def make(shape: tuple[int, ...], out_size: tuple[int, ...]) -> Pool2D:
            strides, padding, dilation = geometry
            kernel = _ints(attrs.pool_size)
            return Pool2D(shape, kind, kernel, out_size, strides, padding, dilation, counted)

        return self._pooling(call, data, make)

    def _adaptive_pool2d(self, call: relax.Call, data: Value) -> Value | None:
        def make(shape: tuple[int, ...], out_size: tuple[int, ...]) -> Pool2D | None:
            kernel, rests = zip(*map(divmod, shape[2:], out_size), strict=True)
            return None if any(rests) else Pool2D(shape, "avg", kernel, out_size, kernel)

        return self._pooling(call, data, make)

    def _mean(self, call: relax.Call, data: Value) -> Value | None:
        if len(data.shape) != 4 or call.attrs.axis is None:
            return None
        axes = sorted(axis % 4 for axis in _ints(call.attrs.axis))
        nhwc = axes == [1, 2] and algebra.is_nhwc(data)
        if not nhwc and axes != [2, 3]:
            return None
        data = data.inputs[0] if nhwc else data
        pooled = self._layer(Pool2D(data.shape, "avg", data.shape[2:], (1, 1)), data)
        if nhwc and call.attrs.keepdims:
            return algebra.transpose(pooled, TO_NHWC)
        return algebra.reshape(pooled, _ints(call.ty.shape.values))

    def _resize2d(self, call: relax.Call, data: Value) -> Value | None:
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
            return self.resize(resize, data)
        # Ties round in TVM's own way here, so look for the settings that pick the same pixels.
        axes = [layout.index(letter) for letter in "HW"]
        wanted = [_nearest_pixels(resize, axis, str(attrs.rounding_method)) for axis in axes]
        roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        preferred = sorted(roundings, key=lambda name: name != attrs.rounding_method)
        for rounding, by_reciprocal in itertools.product(preferred, (False, True)):
            trial = replace(resize, nearest_mode=rounding, by_reciprocal=by_reciprocal)
            if all(map(np.array_equal, (trial.taps(axis).index[:, 0] for axis in axes), wanted)):
                return self.resize(trial, data)
        return None


def _nearest_pixels(resize: Resize, axis: int, rounding: str) -> Any:
    """The inputs that a nearest `resize2d` picks along `axis`, in exact arithmetic; or None."""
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
        return None
    picked = {
        "round": np.round(source),
        "round_prefer_floor": np.ceil(source - 0.5),
        "round_prefer_ceil": np.floor(source + 0.5),
        "floor": np.floor(source),
        "ceil": np.ceil(source),
    }.get(rounding or ("round" if mode == "align_corners" else "floor"), math.nan)
    return np.clip(picked, 0, size - 1)
