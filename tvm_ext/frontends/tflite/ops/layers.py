"""Resizes, dense layers, activations and reshapes."""

import itertools
import math
from dataclasses import replace

import tflite
from tvm import relax

from tvm_ext.frontends import limits
from tvm_ext.frontends.tflite.ops.operator import Converter, Operator, activated, tensor_shape
from tvm_ext.ops import fourier, padding, tensors
from tvm_ext.ops.array import Array
from tvm_ext.ops.resize import resize
from tvm_ext.ops.resize_requests import Request, at_run_time
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import cast, const, dims, dtype_of, named, static, value_of
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import NotStatic, typical
from tvm_ext.workloads import Resize


def _resize(
    kind: type[tflite.ResizeBilinearOptions | tflite.ResizeNearestNeighborOptions], mode: str
) -> Converter:
    def convert(op: Operator) -> relax.Expr:
        options = op.options(kind)
        corners = options is not None and options.AlignCorners()
        centres = options is not None and options.HalfPixelCenters()
        if corners and centres:
            raise Error("it sets both align_corners and half_pixel_centers.")
        centred = "tf_half_pixel_for_nn" if mode == "nearest" else "half_pixel"
        manner = Resize(
            *((), (), ()),
            mode,
            "align_corners" if corners else centred if centres else "asymmetric",
            "round_prefer_ceil" if corners else "floor",
            by_reciprocal=True,
        )
        try:
            shape = named(dims(op.data))
            out_shape = (shape[0], *op.constant(1).ravel().tolist(), shape[3])
        except NotStatic:
            return at_run_time(op.array(), manner, Request((1, 2), op.array(1).reshape(2))).expr
        limits.check_tensor("its result", typical(out_shape))
        workload = replace(manner, shape=shape, out_shape=out_shape, scales=(0.0,) * 4)
        return resize(op.builder, op.data, workload)

    return convert


def fully_connected(op: Operator) -> Array:
    options, weight, bias = op.options(tflite.FullyConnectedOptions), op.inputs[1], op.input(2)
    if options is not None and options.WeightsFormat():
        raise Error("its weights are in a shuffled format.")
    units, depth = dims(weight)
    rows = op.data if dims(op.data)[1:] == (depth,) else tensors.reshape(op.data, [-1, depth])
    result = relax.op.matmul(rows, tensors.transpose(weight, [1, 0]))
    if bias is not None:
        result = relax.op.add(result, bias)
    if options is None:
        return Array(result)
    result = activated(result, options.FusedActivationFunction())
    if options.KeepNumDims():
        return result.reshape(*dims(op.data)[:-1], units)
    return result


def softmax(op: Operator) -> relax.Expr:
    beta = op.options(tflite.SoftmaxOptions).Beta()
    logits = op.data if beta == 1 else relax.op.multiply(op.data, const(beta, dtype_of(op.data)))
    return relax.op.nn.softmax(logits, -1)


def reshape(op: Operator) -> relax.Expr | None:
    options = op.options(tflite.ReshapeOptions)
    if isinstance(op.input(1), Sizes):
        return tensors.reshape(op.data, op.constant(1).tolist())
    if op.input(1) is not None and len(dims(op.inputs[1])) == 1:
        wanted = value_of(op.inputs[1])
        return None if wanted is None else tensors.reshape(op.data, wanted.tolist())
    if options is not None and options.NewShapeLength():
        return tensors.reshape(op.data, options.NewShapeAsNumpy().tolist())
    return tensors.reshape(op.data, tensor_shape(op.declared_output()))


def pad(op: Operator) -> Array:
    return padding.filled(op.array(), op.constant(1).tolist(), op.optional(2) or op.array().like(0))


def squeeze(op: Operator) -> Array:
    x, options = op.array(), op.options(tflite.SqueezeOptions)
    if options is not None and options.SqueezeDimsLength():
        return x.squeeze(*options.SqueezeDimsAsNumpy().tolist())
    return x.reshape(*(size for size in static(x.shape) if size != 1))


def space_to_batch(op: Operator) -> Array:
    x, blocks = op.array(), op.constant(1).tolist()
    margins = [(0, 0), *op.constant(2).tolist()] + [(0, 0)] * (x.rank - 1 - len(blocks))
    x, end = padding.filled(x, margins, x.like(0)), 1 + len(blocks)
    small = [size // block for size, block in zip(x.shape[1:end], blocks, strict=True)]
    split = x.reshape(x.shape[0], *itertools.chain(*zip(small, blocks, strict=True)), -1)
    order = [*range(2, 2 * end, 2), 0, *range(1, 2 * end, 2)]
    return split.transpose(*order).reshape(-1, *small, *x.shape[end:])


def batch_to_space(op: Operator) -> Array:
    x, blocks = op.array(), op.constant(1).tolist()
    count, end = len(blocks), 1 + len(blocks)
    split = x.reshape(*blocks, x.shape[0] // math.prod(blocks), *x.shape[1:end], -1)
    order = [count, *itertools.chain(*((end + axis, axis) for axis in range(count))), -1]
    large = [size * block for size, block in zip(x.shape[1:end], blocks, strict=True)]
    x = split.transpose(*order).reshape(-1, *large, *x.shape[end:])
    for axis, (before, after) in enumerate(op.constant(2).tolist(), 1):
        x = x.slice(axis, before, -after or None)
    return x


def real_fft(op: Operator) -> Array:
    """TVM holds complex numbers as a last axis of two parts."""
    height, width = op.constant(1).tolist()
    rows = fourier.transform(op.array().unsqueeze(-1), width, one_sided=True)
    return fourier.transform(rows.moveaxis(-3, -2), height).moveaxis(-3, -2)


def as_real(op: Operator) -> relax.Expr:
    """QUANTIZE and DEQUANTIZE: the tensors' own parameters do the rest, as for any operator."""
    return op.data if dtype_of(op.data) == "float32" else cast(op.data, "float32")


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": batch_to_space,
    "EXPAND_DIMS": lambda op: op.array().unsqueeze(op.constant(1).item()),
    "SPACE_TO_BATCH_ND": space_to_batch,
    "SQUEEZE": squeeze,
    "DEQUANTIZE": as_real,
    "FULLY_CONNECTED": fully_connected,
    "PAD": pad,
    "PADV2": pad,
    "PRELU": lambda op: tensors.prelu(op.data, op.inputs[1]),
    "QUANTIZE": as_real,
    "RESHAPE": reshape,
    "RESIZE_BILINEAR": _resize(tflite.ResizeBilinearOptions, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": _resize(tflite.ResizeNearestNeighborOptions, "nearest"),
    "RFFT2D": real_fft,
    "SOFTMAX": softmax,
}
