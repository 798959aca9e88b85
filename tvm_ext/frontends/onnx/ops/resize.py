"""Resize and Upsample, of every opset."""

import math
from dataclasses import replace

import numpy as np
from tvm import relax

from tvm_ext.frontends import limits
from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import size_tensors
from tvm_ext.ops.array import Array, Size, site
from tvm_ext.ops.resize import resize as emit_resize
from tvm_ext.ops.resize_requests import Request, at_run_time
from tvm_ext.ops.resize_taps import INWARDS
from tvm_ext.ops.tensors import NotStatic, dims, static
from tvm_ext.support.errors import Error
from tvm_ext.support.size_scaling import scaled
from tvm_ext.support.sizes import Open, is_open, typical
from tvm_ext.workloads import Resize

_COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


def resize(node: Node) -> relax.Expr:
    if node.opset < 11:
        return upsample(node)
    rank = len(dims(node.data))
    axes = [range(rank)[axis] for axis in node.attr("axes", range(rank))]
    coordinate_mode = node.choice("coordinate_transformation_mode", *_COORDINATE_MODES)
    mode = node.choice("mode", "nearest", "linear", "cubic")
    manner = Resize(
        *((), (), ()),
        mode=mode,
        coordinate_mode=coordinate_mode,
        nearest_mode=node.choice(
            "nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        ),
        cubic_a=node.attr("cubic_coeff_a", -0.75),
        antialias=bool(node.attr("antialias")) and mode != "nearest",
        exclude_outside=bool(node.attr("exclude_outside")),
        extrapolation_value=node.attr("extrapolation_value", 0.0),
    )
    cropping = coordinate_mode == "tf_crop_and_resize"
    try:
        scales, sizes = node.constant(2), node.constant(3)
        if (
            sizes is not None
            and _policy(node) != "stretch"
            and is_open([dims(node.data)[at] for at in axes] + sizes.tolist())
        ):
            raise NotStatic  # No formula says which side decides.
        roi = _roi(node, axes) if cropping else ()
    except NotStatic:
        # TVM's converter is right for plain sizes, which a symbolic shape computes.
        if isinstance(node.input(3), relax.ShapeExpr) and _is_plain(node):
            raise
        wanted = list(filter(None, (_given(node, 2), _given(node, 3))))
        if len(wanted) != 1:
            raise _neither() from None
        request = Request(axes, wanted[0], _policy(node), _given(node, 1) if cropping else None)
        return at_run_time(node.array(), manner, request).expr
    if scales is not None and sizes is None:
        geometry = _by_scales(node, axes, scales)
    elif sizes is not None and scales is None:
        geometry = _by_sizes(node, axes, sizes)
    else:
        raise _neither()
    workload = replace(
        manner, shape=geometry.shape, out_shape=geometry.out_shape, scales=geometry.scales, roi=roi
    )
    return emit_resize(node.builder, node.data, workload)


def _given(node: Node, number: int) -> Array | None:
    """An input, unless it is omitted or empty."""
    value = size_tensors.computed(node.input(number))
    return None if value is None or Array(value).is_empty else Array(value)


def _policy(node: Node) -> str:
    return node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")


def upsample(node: Node) -> relax.Expr:
    """Upsample, and the Resize of opset 10 that only renamed it."""
    is_nearest = node.choice("mode", "nearest", "linear", "bilinear") == "nearest"
    try:
        scales = node.attr("scales", node.constant(1))
    except NotStatic:
        manner = Resize((), (), (), "nearest" if is_nearest else "linear", "asymmetric", INWARDS)
        request = Request(range(node.array().rank), node.array(1))
        return at_run_time(node.array(), manner, request).expr
    if scales is None:
        scales = [1, 1, node.attr("height_scale"), node.attr("width_scale")]
    whole = _by_scales(node, list(range(len(dims(node.data)))), np.array(scales, np.float32))
    whole = replace(whole, coordinate_mode="asymmetric", nearest_mode="floor")
    if not is_nearest:
        return emit_resize(node.builder, node.data, replace(whole, mode="linear"))
    # These opsets round down along an axis that grows, and up along one that shrinks.
    sides = zip(whole.shape, whole.out_shape, whole.scales, strict=True)
    small = tuple(new if scale < 1 else old for old, new, scale in sides)
    down, up = (tuple(bound(scale, 1.0) for scale in whole.scales) for bound in (min, max))
    shrink = replace(whole, out_shape=small, scales=down, nearest_mode="ceil")
    data = node.builder.normalize(emit_resize(node.builder, node.data, shrink))
    return emit_resize(node.builder, data, replace(whole, shape=small, scales=up))


def _by_scales(node: Node, axes: list[int], given: np.ndarray) -> Resize:
    if given.shape != (len(axes),) or not (np.isfinite(given) & (given > 0)).all():
        raise Error(f"it needs {len(axes)} positive scales, not {given.tolist()}.")
    scales = dict(zip(axes, given.tolist(), strict=True))
    shape = dims(node.data)
    if any(_is_unnamed(shape[axis]) and scale != 1 for axis, scale in scales.items()):
        # TVM's converter derives the scale from the sizes, which is right only for a whole one.
        if node.opset >= 11 and _is_plain(node) and (given % 1 == 0).all():
            raise NotStatic
        raise Error("it resizes an axis of symbolic size.", "Give static input shapes.")
    what = site.get().node
    sizes = {at: scaled(what, "float32", shape[at], by) for at, by in scales.items() if by != 1}
    return _geometry(shape, sizes, scales)


def _is_unnamed(size: Size) -> bool:
    return not isinstance(size, int | Open)


def _by_sizes(node: Node, axes: list[int], given: np.ndarray) -> Resize:
    if given.shape != (len(axes),):
        raise Error(f"it needs {len(axes)} sizes, not {given.tolist()}.")
    shape = dims(node.data)
    if is_open((shape, given.tolist())) and _policy(node) == "stretch":
        return _geometry(
            shape, dict(zip(axes, given.tolist(), strict=True)), dict.fromkeys(axes, 0)
        )
    if not _is_plain(node) and not all(isinstance(shape[axis], int) for axis in axes):
        raise Error("it resizes an axis of symbolic size.", "Give static input shapes.")
    old = dict(zip(axes, static([shape[axis] for axis in axes]), strict=True))
    sizes = dict(zip(axes, given.tolist(), strict=True))
    scales = {axis: sizes[axis] / old[axis] for axis in axes}
    if (policy := _policy(node)) != "stretch":
        common = (min if policy == "not_larger" else max)(scales.values())
        scales = dict.fromkeys(axes, common)
        sizes = {
            axis: math.floor(np.float32(common) * np.float32(old[axis]) + 0.5) for axis in axes
        }
    return _geometry(shape, sizes, scales)


def _geometry(shape: tuple[Size, ...], sizes: dict[int, int], scales: dict[int, float]) -> Resize:
    # An unnamed symbolic axis is never resized here, so any size can stand in for it.
    before = tuple(1 if _is_unnamed(size) else size for size in shape)
    after = tuple(sizes.get(axis, size) for axis, size in enumerate(before))
    limits.check_tensor("its result", typical(after))
    if 0 in after:
        raise Error(f"it would shrink {list(before)} to the empty shape {list(after)}.")
    return Resize(before, after, tuple(scales.get(axis, 1.0) for axis in range(len(shape))))


def _roi(node: Node, axes: list[int]) -> tuple[tuple[float, float], ...]:
    region = node.constant(1)
    given = (np.repeat([0.0, 1.0], len(axes)) if region is None else region).tolist()
    if len(given) != 2 * len(axes):
        raise Error(f"its roi needs {2 * len(axes)} values, not {len(given)}.")
    spans = {axis: (given[at], given[len(axes) + at]) for at, axis in enumerate(axes)}
    shape = dims(node.data)
    if any(span != (0, 1) and _is_unnamed(shape[axis]) for axis, span in spans.items()):
        raise Error("it crops an axis of symbolic size.", "Give static input shapes.")
    return tuple(spans.get(axis, (0.0, 1.0)) for axis in range(len(shape)))


def _is_plain(node: Node) -> bool:
    """Whether the node uses none of the attributes that TVM's converter ignores."""
    return (
        not (node.attr("antialias") or node.attr("axes"))
        and node.attr("keep_aspect_ratio_policy", "stretch") == "stretch"
        and node.attr("coordinate_transformation_mode") != "tf_crop_and_resize"
    )


def _neither() -> Error:
    return Error("it must have either scales or sizes.")


CONVERTERS: dict[str, Converter] = {"Resize": resize, "Upsample": upsample}
