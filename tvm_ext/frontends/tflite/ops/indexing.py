"""Slices, gathers, scatters, and the choice of boxes."""

import functools
import math
from typing import cast

import numpy as np
import tflite
from flatbuffers import flexbuffers

from tvm_ext.frontends import limits
from tvm_ext.frontends.tflite.ops.operator import Converter, Operator
from tvm_ext.ops import arithmetic, guards, indexing, padding, reductions, selection
from tvm_ext.ops.array import Array, concat, constant, full, iota, where
from tvm_ext.ops.suppression import Suppression, zero_padded
from tvm_ext.support.errors import Error


def strided_slice(op: Operator) -> Array:
    x, options, axis = op.array(), op.options(tflite.StridedSliceOptions), 0
    bounds = list(zip(*(op.constant(number).tolist() for number in (1, 2, 3)), strict=True))
    for at, (begin, end, step) in enumerate(bounds):
        bit = 1 << at
        if options.EllipsisMask() & bit:
            later = range(at + 1, len(bounds))
            axis = x.rank - sum(not options.NewAxisMask() >> each & 1 for each in later)
        elif options.NewAxisMask() & bit:
            x, axis = x.unsqueeze(axis), axis + 1
        elif options.ShrinkAxisMask() & bit:
            x = x.select(axis, 0 if options.BeginMask() & bit else begin)
        else:
            end = end + begin if options.Offset() else end
            first = None if options.BeginMask() & bit else begin
            x = x.slice(axis, first, None if options.EndMask() & bit else end, step)
            axis += 1
    return x


def slice_(op: Operator) -> Array:
    x, starts = op.array(), op.array(1)
    for axis, size in enumerate(op.constant(2).tolist()):
        start = starts.select(0, axis)
        if not start.is_constant and size >= 0:
            x = indexing.take(x, iota(size) + start.astype("int64"), axis, from_end=False)
        else:
            x = x.slice(axis, int(start.known()), None if size < 0 else int(start.known()) + size)
    return x


def split_v(op: Operator) -> list[Array]:
    x, sizes, axis = op.array(), op.constant(1).tolist(), op.constant(2).item()
    rest = x.shape[axis] - sum(size for size in sizes if size >= 0)
    return x.split(axis, [size if size >= 0 else rest for size in sizes])


def mirror_pad(op: Operator) -> Array:
    mode = ("reflect", "symmetric")[op.options(tflite.MirrorPadOptions).Mode()]
    return padding.repeating(op.array(), op.constant(1).tolist(), mode)


def gather(op: Operator) -> Array:
    (data, indices), options = op.arrays, op.options(tflite.GatherOptions)
    axis, shared = data.axis(options.Axis()), range(indices.rank + 1)[options.BatchDims()]
    shared -= options.BatchDims() < 0
    if not shared:
        return indexing.take(data, indices, axis, from_end=False)
    places = guards.positions(indices, data.shape[axis], from_end=False)
    places = places.reshape(*places.shape[:shared], *[1] * (axis - shared), *places.shape[shared:])
    outer = [iota(size).along(at, places.rank) for at, size in enumerate(data.shape[:axis])]
    return indexing.index(data, [*outer, places])


def gather_nd(op: Operator) -> Array:
    return indexing.index(op.array(), indexing.columns(op.array(), op.array(1), from_end=False))


def scatter_nd(op: Operator) -> Array:
    blank = full(op.constant(2).tolist(), 0, op.array(1).dtype)
    return indexing.scatter(
        blank, indexing.columns(blank, op.array(), from_end=False), op.array(1), "add"
    )


def sparse_to_dense(op: Operator) -> Array:
    indices, blank = op.array(), op.array(3).reshape().broadcast_to(op.constant(1).tolist())
    places = indexing.columns(blank, indices.reshape(-1, blank.rank), from_end=False)
    return indexing.scatter(blank, places, op.array(2))


def segments(combine: str, op: Operator) -> Array:
    """An entry whose segment is negative is dropped. Sorted segments give their own number."""
    data, ids = op.array(), op.array(1)
    count = op.constant(2).item() if op.input(2) is not None else int(op.constant(1).max()) + 1
    limits: np.finfo | np.iinfo = np.finfo(data.dtype) if data.is_float else np.iinfo(data.dtype)
    start = cast(float, {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combine])
    places = guards.positions(ids.maximum(0), count, from_end=False)
    blank = full([count + 1, *data.shape[ids.rank :]], start, data.dtype)
    return indexing.scatter(blank, [where(ids < 0, count, places)], data, combine).slice(
        0, 0, count
    )


def one_hot(op: Operator) -> Array:
    chosen = indexing.one_hot(
        op.array(), op.constant(1).item(), op.options(tflite.OneHotOptions).Axis()
    )
    return where(chosen, op.array(2).reshape(), op.array(3).reshape())


def reverse_sequence(op: Operator) -> Array:
    options = op.options(tflite.ReverseSequenceOptions)
    return indexing.reverse_prefixes(op.array(), op.array(1), options.BatchDim(), options.SeqDim())


def set_diagonal(op: Operator) -> Array:
    """Of the first input, or without one, of zeros."""
    diagonal = op.arrays[-1]
    rows, columns = op.array().shape[-2:] if op.input(1) is not None else diagonal.shape[-1:] * 2
    on_it = iota(rows).unsqueeze(1).equal(iota(columns))
    spread = indexing.take(diagonal, iota(columns).minimum(diagonal.shape[-1] - 1), -1).unsqueeze(
        -2
    )
    return where(on_it, spread, 0 if op.input(1) is None else op.array())


def unique(op: Operator) -> list[Array]:
    values, _, inverse, _ = selection.distinct(op.array(), 0, in_order=False)
    return [values, inverse.astype(op.dtype(1))]


def range_(op: Operator) -> Array:
    """TVM's counts one too many where whole numbers fall."""
    start, limit, step = (op.constant(number) for number in range(3))
    if step == 0 or (limit - start) * step < 0:
        raise Error(f"steps of {step} do not lead from {start} to {limit}.")
    count = math.ceil((limit - start) / step)
    limits.check_tensor("its result", [count])
    return constant((start + np.arange(count) * step).astype(start.dtype))


def non_max_suppression(op: Operator) -> list[Array]:
    boxes, scores, most = op.array(), op.array(1), op.constant(2).item()
    if op.input(5) is not None and op.constant(5).item():
        raise Error("soft suppression, with a sigma above 0, is not supported.")
    rows, count = Suppression(at_overlap=True, best=max(most, 1))(
        boxes.unsqueeze(0), scores.reshape(1, 1, -1), *op.arrays[2:5]
    )
    chosen = zero_padded(rows, count).slice(0, 0, most).select(1, 2)
    kept = where(iota(most) < count, indexing.index(scores, [chosen]), 0)
    results = [chosen.astype("int32"), kept, count.reshape().astype("int32")]
    return results if op.input(5) is not None else results[::2]


def detection_postprocess(op: Operator) -> list[Array]:
    """SSD's boxes, classes and scores, best first and padded with zeros, and how many there are."""
    settings = flexbuffers.Loads(op.proto.CustomOptionsAsNumpy().tobytes())
    codes, scores, anchors = op.arrays
    most, regular = settings["max_detections"], settings.get("use_regular_nms", False)
    if codes.shape[0] != 1 or settings.get("max_classes_per_detection", 1) != 1:
        raise Error("only one image, and one class for each detection, are supported.")
    scales = constant([settings[f"{name}_scale"] for name in "yxhw"], "float32")
    moves, growths = (codes.slice(2, 0, 4) / scales).split(2, [2, 2])
    centres, sizes = anchors.split(1, [2, 2])
    middle, half = moves * sizes + centres, arithmetic.exp(growths) * sizes / 2
    boxes = concat([middle - half, middle + half], 2)
    by_box = scores.slice(2, -settings["num_classes"], None)
    ranked = (by_box if regular else reductions.largest(by_box, [2], True)).transpose(0, 2, 1)
    limit = constant(settings.get("detections_per_class", 100) if regular else most)
    floor = np.nextafter(np.float32(settings["nms_score_threshold"]), np.float32(-np.inf))
    overlap = boxes.like(settings["nms_iou_threshold"])
    rows, count = Suppression(best=most)(boxes, ranked, limit, overlap, constant(floor))
    image, kind, box = (zero_padded(rows, count).select(1, at) for at in range(3))
    found, real = indexing.index(ranked, [image, kind, box]), iota(most) < count
    if not regular:
        kind = reductions.place_of("max", indexing.index(by_box, [image, box]), 1)
    return [
        where(real.unsqueeze(1), indexing.index(boxes, [box], 1), 0),
        where(real, kind.astype("float32"), 0).unsqueeze(0),
        where(real, found, 0).unsqueeze(0),
        count.astype("float32"),
    ]


CONVERTERS: dict[str, Converter] = {
    "RANGE": range_,
    "EMBEDDING_LOOKUP": lambda op: indexing.take(op.array(1), op.array(), 0, from_end=False),
    "GATHER": gather,
    "GATHER_ND": gather_nd,
    "MATRIX_DIAG": set_diagonal,
    "MATRIX_SET_DIAG": set_diagonal,
    "MIRROR_PAD": mirror_pad,
    "NON_MAX_SUPPRESSION_V4": non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": non_max_suppression,
    "ONE_HOT": one_hot,
    "REVERSE_SEQUENCE": reverse_sequence,
    "REVERSE_V2": lambda op: functools.reduce(
        Array.flip, op.constant(1).ravel().tolist(), op.array()
    ),
    "SCATTER_ND": scatter_nd,
    "SEGMENT_SUM": functools.partial(segments, "add"),
    "SLICE": slice_,
    "SPARSE_TO_DENSE": sparse_to_dense,
    "SPLIT_V": split_v,
    "STRIDED_SLICE": strided_slice,
    "DETECTION_POSTPROCESS": detection_postprocess,
    "TILE": lambda op: indexing.tile(op.array(), op.constant(1).tolist()),
    "UNIQUE": unique,
    "UNSORTED_SEGMENT_MAX": functools.partial(segments, "max"),
    "UNSORTED_SEGMENT_MIN": functools.partial(segments, "min"),
    "UNSORTED_SEGMENT_PROD": functools.partial(segments, "mul"),
    "UNSORTED_SEGMENT_SUM": functools.partial(segments, "add"),
    "WHERE": lambda op: selection.coordinates(op.array(), 1),
}
