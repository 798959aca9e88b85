"""Fourier transforms, and sampling images at given points."""

import numpy as np
from tvm import relax

from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import fourier, guards, indexing, sampling
from tvm_ext.ops.array import Array, call, concat, constant
from tvm_ext.ops.regions import RoiAlign
from tvm_ext.ops.tensors import static
from tvm_ext.support.errors import Error


def dft(node: Node) -> Array:
    x, inverse, one_sided = node.array(), bool(node.attr("inverse")), bool(node.attr("onesided"))
    axis = x.axis(node.integer("axis", 2, -2 if node.opset >= 20 else 1))
    (given,) = static([x.shape[axis]])
    length = node.integer("dft_length", 1, 2 * (given - 1) if inverse and one_sided else given)
    result = fourier.transform(x.moveaxis(axis, -2), length, inverse=inverse, one_sided=one_sided)
    return result.moveaxis(-2, axis)


def stft(node: Node) -> Array:
    x, step, window = node.array(), node.integer("frame_step", 1), node.optional(2)
    x = x.unsqueeze(2) if x.rank == 2 else x
    (samples,) = static(x.shape[1:2])
    length = node.integer("frame_length", 3, window.shape[0] if window else samples)
    starts = np.arange(0, samples - length + 1, step)
    frames = indexing.index(x, [constant(starts[:, None] + np.arange(length))], 1)
    frames = frames if window is None else frames * window.unsqueeze(1)
    return fourier.transform(frames, length, one_sided=bool(node.attr("onesided", 1)))


def grid_sample(node: Node) -> Array:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    edges = node.choice("padding_mode", "zeros", "border", "reflection")
    image, grid = node.arrays
    if not image.is_float:
        raise Error("it samples integers, which is not supported.")
    corners = bool(node.attr("align_corners"))
    return sampling.grid_sample(
        image, grid.astype(image.dtype), mode.removeprefix("bi"), edges, corners
    )


def affine_grid(node: Node) -> Array:
    sizes = node.integers("size", 1) or []
    return sampling.affine_grid(node.array(), sizes[2:], bool(node.attr("align_corners")))


def roi_align(node: Node) -> Array:
    modes = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    align = RoiAlign(
        (node.attr("output_height", 1), node.attr("output_width", 1)),
        node.attr("spatial_scale", 1.0),
        node.attr("sampling_ratio", 0),
        node.choice("coordinate_transformation_mode", *modes) == "half_pixel",
        node.choice("mode", "avg", "max") == "max",
    )
    return align(*node.arrays)


def max_roi_pool(node: Node) -> Array:
    image, (batches, corners) = node.array(), node.array(1).split(1, [1, 4])
    batches = guards.positions(batches.astype("int64"), image.shape[0], from_end=False)
    boxes = concat([batches.astype(corners.dtype), corners], 1)
    size, scale = tuple(node.attr("pooled_shape")), node.attr("spatial_scale", 1.0)
    return call(relax.op.vision.roi_pool, image, boxes, size, scale)


#: All work half floats out in float32.
FUNCTIONS: dict[str, Converter] = {
    "AffineGrid": affine_grid,
    "DFT": dft,
    "GridSample": grid_sample,
    "MaxRoiPool": max_roi_pool,
    "RoiAlign": roi_align,
    "STFT": stft,
}
