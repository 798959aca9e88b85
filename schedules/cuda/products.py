"""Convolution with channels last, dense layers and matmul, each stated as a product."""

import math
import operator
from collections.abc import Callable

import numpy as np
from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cuda import gemm
from tvm_ext.schedules.cuda.expressions import Scalar
from tvm_ext.schedules.cuda.gemm import PIECE, Side, Windows, in_pieces
from tvm_ext.schedules.cuda.gemm_tiling import Sizes
from tvm_ext.schedules.gpu.conv2d_direct import is_pointwise
from tvm_ext.schedules.gpu.work_items import within
from tvm_ext.workloads import Conv2D, Dense, GatedConv2D, Matmul
from tvm_ext.workloads.views import View

VERSION = 1


def _piece(conv: Conv2D) -> int:
    """Half a piece holds the three colours of an image in float16."""
    return PIECE // 2 if conv.dtype == "float16" and conv.weight_shape[1] <= 4 else PIECE


def _members(conv: Conv2D) -> int:
    """The input channels of a group, with the zeros that fill their last piece."""
    return in_pieces(conv.weight_shape[1], conv.dtype, _piece(conv))


def conv2d_sizes(precision: str, conv: Conv2D) -> Sizes:
    pixels = conv.shape[0] * math.prod(conv.out_shape[2:])
    terms = in_pieces(math.prod(conv.kernel) * _members(conv), conv.dtype)
    return Sizes(conv.groups, pixels, conv.out_channels // conv.groups, terms, precision)


def pack_conv2d(cfg: Config, conv: Conv2D, weight: np.ndarray) -> np.ndarray:
    """A row for each output channel, by tap and then by input channel."""
    taps = layouts.pad_axis(weight, 1, _members(conv)).transpose(0, 2, 3, 1)
    return layouts.pad_axis(taps.reshape(conv.out_channels, -1), 1, in_pieces(1, conv.dtype))


def _padded(conv: Conv2D, read: Callable[..., Expr]) -> te.Tensor:
    """The input with `_members` in each group, from `read(image, y, x, channel)`."""
    real, members = conv.weight_shape[1], _members(conv)

    def element(image: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        value = read(image, y, x, channel // members * real + channel % members)
        return tirx.if_then_else(channel % members < real, value, tirx.const(0, conv.dtype))

    return te.compute((conv.shape[0], *conv.shape[2:], conv.groups * members), element, "padded")


def _patches(conv: Conv2D, data: te.Tensor) -> Side:
    """A row for each output pixel."""
    members, (height, width), (*_, rows, columns) = _members(conv), conv.shape[2:], conv.out_shape
    channels, taps = conv.groups * members, math.prod(conv.kernel)
    if is_pointwise(conv) and _piece(conv) == PIECE:
        return Side(data, lambda group, pixel: pixel * channels + group * members)
    # A transposed convolution's windows run backwards over the input, spread out by the strides.
    strides, sign = ((1, 1), -1) if conv.transposed else (conv.strides, 1)
    spread = conv.strides if conv.transposed else (1, 1)

    def corner(pixel: Expr) -> tuple[Scalar, Scalar]:
        y, x = pixel // columns % rows * strides[0], pixel % columns * strides[1]
        return y - sign * conv.padding[0], x - sign * conv.padding[1]

    def start(group: Expr, pixel: Expr) -> Scalar:
        y, x = (0, 0) if conv.transposed else corner(pixel)
        return ((pixel // (rows * columns) * height + y) * width + x) * channels + group * members

    def offsets(k: Expr) -> tuple[Scalar, Scalar]:
        tap_y, tap_x = k // members // conv.kernel[1], k // members % conv.kernel[1]
        return tap_y * (sign * conv.dilation[0]), tap_x * (sign * conv.dilation[1])

    def shift(y: Expr, x: Expr, k: Expr) -> Scalar:
        down, right = offsets(k)
        if conv.transposed:
            down, right = (y + down) // spread[0], (x + right) // spread[1]
        return (down * width + right) * channels + k % members

    def has(y: Expr, x: Expr, k: Expr) -> Scalar:
        sides = list(
            zip(map(operator.add, (y, x), offsets(k)), (height, width), spread, strict=True)
        )
        checked = sides if any(conv.padding) or conv.transposed else sides[:1]
        tests = [within(at, size * step) for at, size, step in checked]
        tests += [at % step == 0 for at, _, step in sides if step > 1]
        tests += [k < taps * members] if taps * members % in_pieces(1, conv.dtype) else []
        return tirx.all(*tests)

    return Side(data, start, Windows(corner, shift, has), _piece(conv))


def _convolved(
    precision: str, cfg: Config, conv: Conv2D, data: te.Tensor, weight: te.Tensor, *rest: te.Tensor
) -> te.Tensor:
    sizes = conv2d_sizes(precision, conv)
    filters = Side.of(weight, View.plain(sizes.batch, sizes.columns, sizes.terms))
    gate, operands = None, rest
    if isinstance(conv, GatedConv2D):
        area = math.prod(conv.out_shape[2:])
        gate = Side(rest[0], lambda _, pixel: pixel // area * conv.in_channels)
        operands = rest[1:]
    return gemm.product(
        *(cfg, sizes, (_patches(conv, data), filters), conv.epilogue, operands),
        constant_weights=conv.constant_weights,
        grouped=True,
        gate=gate,
    )


def takes_gate(conv: Conv2D) -> bool:
    """Whether each piece of a pixel's channels meets one piece of the gate."""
    plain = (
        conv.kernel == (1, 1) and conv.groups == 1 and not (conv.transposed or any(conv.padding))
    )
    return plain and conv.in_channels == in_pieces(conv.in_channels, conv.dtype)


def conv2d(
    precision: str, cfg: Config, conv: Conv2D, data: te.Tensor, *rest: te.Tensor
) -> te.Tensor:
    """Of NHWC, which is copied first if its groups do not come in whole pieces."""
    whole = _members(conv) == conv.weight_shape[1]
    return _convolved(precision, cfg, conv, data if whole else _padded(conv, data), *rest)


def first_layer(
    precision: str, cfg: Config, conv: Conv2D, data: te.Tensor, *rest: te.Tensor
) -> te.Tensor:
    """Of NCHW, whose padded copy turns it too."""
    padded = _padded(
        conv, lambda image, y, x, channel: data[image, channel, y, x].astype(conv.dtype)
    )
    return _convolved(precision, cfg, conv, padded, *rest)


def dense_sizes(precision: str, layer: Dense) -> Sizes:
    terms = in_pieces(layer.shape[-1], layer.dtype)
    return Sizes(1, math.prod(layer.shape[:-1]), layer.out_channels, terms, precision)


def pack_dense(cfg: Config, layer: Dense, weight: np.ndarray) -> np.ndarray:
    return layouts.pad_axis(weight, 1, in_pieces(1, layer.dtype))


def dense(
    precision: str, cfg: Config, layer: Dense, data: te.Tensor, weight: te.Tensor, *rest: te.Tensor
) -> te.Tensor:
    sizes = dense_sizes(precision, layer)
    shape = (1, sizes.rows, layer.shape[-1])
    left = gemm.aligned(data, View.plain(*shape), shape)
    sides = left, Side.of(weight, View.plain(1, sizes.columns, sizes.terms))
    known = layer.constant_weights
    return gemm.product(cfg, sizes, sides, layer.epilogue, rest, constant_weights=known)


def matmul_sizes(precision: str, layer: Matmul) -> Sizes:
    return Sizes(*layer.sizes, in_pieces(layer.depth, layer.dtype), precision)


def matmul(
    precision: str, cfg: Config, layer: Matmul, left: te.Tensor, right: te.Tensor, *rest: te.Tensor
) -> te.Tensor:
    """A side whose sum does not run along adjacent elements is copied first."""
    (batch, rows, columns), view = layer.sizes, layer.right
    turned = view._replace(row=view.column, column=view.row)
    sides = (
        gemm.aligned(left, layer.left, (batch, rows, layer.depth)),
        gemm.aligned(right, turned, (batch, columns, layer.depth)),
    )
    sizes = matmul_sizes(precision, layer)
    return gemm.product(cfg, sizes, sides, layer.epilogue, rest, scale=layer.scale)
