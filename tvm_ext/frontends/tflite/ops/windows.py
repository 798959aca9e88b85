"""Convolutions and pools, with MediaPipe's custom ones. Activations are NHWC throughout."""

import struct
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tflite
from tvm import relax

from tvm_ext.frontends.tflite.ops.operator import Converter, Operator, activated, tensor_shape
from tvm_ext.ops import convolution, padding, pooling
from tvm_ext.ops.array import Array
from tvm_ext.ops.tensors import const, dims, dtype_of, named, reshape, static, transpose
from tvm_ext.ops.window import Sizes, Window
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import typical

# MediaPipe stores the C structs of TFLite's kernels, whose padding enum differs from the schema's.
_STRUCT_SAME = 1


def conv(op: Operator) -> Array:
    weight = op.inputs[1]
    groups = dims(op.data)[3] // dims(weight)[3]
    return _conv(op, op.options(tflite.Conv2DOptions), transpose(weight, [1, 2, 3, 0]), groups)


def depthwise_conv(op: Operator) -> Array:
    weight = transpose(op.inputs[1], [1, 2, 0, 3])
    return _conv(op, op.options(tflite.DepthwiseConv2DOptions), weight, dims(op.data)[3])


def _conv(
    op: Operator,
    options: tflite.Conv2DOptions | tflite.DepthwiseConv2DOptions,
    weight: relax.Expr,
    groups: int,
) -> Array:
    dilation = (options.DilationHFactor(), options.DilationWFactor())
    window = _from_options(op, options, dims(op.inputs[1])[1:3], dilation)
    data, window = padding.fixed(op.data, window, 0, first_axis=1)
    result = relax.op.nn.conv2d(
        data, weight, window.strides, window.padding, dilation, groups, "NHWC", "HWIO"
    )
    return activated(_biased(result, op.input(2)), options.FusedActivationFunction())


def transpose_conv(op: Operator) -> Array:
    options, wanted = op.options(tflite.TransposeConvOptions), op.constant(0).tolist()[1:3]
    window = _window(dims(op.inputs[1])[1:3], (options.StrideH(), options.StrideW()))
    # The padding is that of the forward convolution from the wanted size.
    if options.Padding() == tflite.Padding.SAME:
        window = window.same(wanted)
    result = _transposed(op, op.array(2), op.array(1).moveaxis(3, 0), window, wanted)
    return activated(_biased(result, op.input(3)), options.FusedActivationFunction())


def transpose_conv_3d(op: Operator) -> Array:
    options, wanted = op.options(tflite.Conv3DOptions), op.constant(0).tolist()[1:4]
    strides = options.StrideD(), options.StrideH(), options.StrideW()
    dilation = options.DilationDFactor(), options.DilationHFactor(), options.DilationWFactor()
    window = Window(static(op.array(1).shape[:3]), strides, dilation, (0,) * 3, (0,) * 3)
    if options.Padding() == tflite.Padding.SAME:
        window = window.same(wanted)
    result = _transposed(op, op.array(2), op.array(1).transpose(4, 3, 0, 1, 2), window, wanted)
    return activated(_biased(result, op.input(3)), options.FusedActivationFunction())


def transpose_conv_with_bias(op: Operator) -> relax.Expr:
    mode, stride_x, stride_y = _struct(op, 3)
    window = _window(dims(op.inputs[1])[1:3], (stride_y, stride_x))
    sizes = static(dims(op.data)[1:3])
    wanted = list(window.covered(sizes))
    if mode == _STRUCT_SAME:
        wanted = [size * stride for size, stride in zip(sizes, window.strides, strict=True)]
        # Several output sizes suit one input size; the file says which it was made for.
        if list(sizes) == tensor_shape(op.graph.Tensors(op.proto.Inputs(0)))[1:3]:
            wanted = tensor_shape(op.declared_output())[1:3]
        window = window.same(wanted)
    return _biased(
        _transposed(op, op.array(), op.array(1).moveaxis(3, 0), window, wanted), op.input(2)
    )


def _transposed(
    op: Operator, x: Array, weight: Array, window: Window, wanted: list[int]
) -> relax.Expr:
    """`weight` is [in, out, ...]."""
    spans = zip(window.covered(named(x.shape[1:-1])), static(window.before), wanted, strict=True)
    window = replace(window, after=static([span - pad - size for span, pad, size in spans]))
    result = convolution.conv_transpose(op.builder, x.moveaxis(-1, 1).expr, weight.expr, window, 1)
    return Array(result).moveaxis(1, -1).expr


def _pool(operator: Callable[..., relax.Expr]) -> Converter:
    def convert(op: Operator) -> Array:
        options = op.options(tflite.Pool2DOptions)
        window = _from_options(op, options, (options.FilterHeight(), options.FilterWidth()))
        return activated(_pooled(operator, op, window), options.FusedActivationFunction())

    return convert


def _pooled(operator: Callable[..., relax.Expr], op: Operator, window: Window) -> relax.Expr:
    data = op.data
    if operator is relax.op.nn.max_pool2d:
        data, window = padding.fixed(data, window, -np.inf, first_axis=1)
    static(window.padding)
    return operator(data, window.kernel, window.strides, window.padding, layout="NHWC")


def max_pool_with_argmax(op: Operator) -> list[relax.Expr]:
    """The indices count within each window, and are stored as floats."""
    mode, stride_x, stride_y, width, height, activation = _struct(op, 6)
    window = _window((height, width), (stride_y, stride_x))
    if mode == _STRUCT_SAME:
        window = window.same(static(dims(op.data)[1:3]))
    pooled = op.builder.emit(_pooled(relax.op.nn.max_pool2d, op, window))
    indices = pooling.max_indices(
        op.builder, op.data, pooled, window, first_axis=1, within_window=True
    )
    return [activated(pooled, activation), relax.op.astype(indices, "float32")]


def max_unpool(op: Operator) -> relax.Expr:
    """Windows do not overlap, so each output just asks whether its window's index names it."""
    _, stride_x, stride_y, width, height = _struct(op, 5)
    if (stride_y, stride_x) != (height, width):
        raise Error(f"its stride {stride_y}x{stride_x} differs from its window {height}x{width}.")
    batch, rows, columns, channels = static(dims(op.data))
    spread = [batch, rows, 1, columns, 1, channels]
    indices = relax.op.astype(reshape(op.inputs[1], spread), "int32")
    places = const(np.arange(height * width).reshape(height, 1, width, 1), "int32")
    chosen = relax.op.equal(indices, places)
    result = relax.op.where(chosen, reshape(op.data, spread), const(0, dtype_of(op.data)))
    return reshape(result, [batch, rows * height, columns * width, channels])


def _window(kernel: Sizes, strides: Sizes, dilation: Sizes = (1, 1)) -> Window:
    return Window(kernel, strides, dilation, (0, 0), (0, 0))


def _from_options(
    op: Operator,
    options: tflite.Conv2DOptions | tflite.DepthwiseConv2DOptions | tflite.Pool2DOptions,
    kernel: Sizes,
    dilation: Sizes = (1, 1),
) -> Window:
    window = _window(kernel, (options.StrideH(), options.StrideW()), dilation)
    sizes = named(dims(op.data)[1:3])
    if options.Padding() == tflite.Padding.SAME:
        return window.same(sizes)
    window.positions(typical(sizes))  # Refuses a small input.
    return window


def _biased(value: relax.Expr, bias: relax.Expr | None) -> relax.Expr:
    return value if bias is None else relax.op.add(value, bias)


def _struct(op: Operator, count: int) -> tuple[int, ...]:
    if op.proto.CustomOptionsLength() < 4 * count:
        raise Error("its custom options are cut short.")
    return struct.unpack_from(f"<{count}i", op.proto.CustomOptionsAsNumpy().tobytes())


CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": _pool(relax.op.nn.avg_pool2d),
    "CONV_2D": conv,
    "CONV_3D_TRANSPOSE": transpose_conv_3d,
    "DEPTHWISE_CONV_2D": depthwise_conv,
    "MAX_POOL_2D": _pool(relax.op.nn.max_pool2d),
    "TRANSPOSE_CONV": transpose_conv,
    "Convolution2DTransposeBias": transpose_conv_with_bias,
    "MaxPoolingWithArgmax2D": max_pool_with_argmax,
    "MaxUnpooling2D": max_unpool,
}
