"""conv2d and dense as matrix products in clBLAS or CLBlast."""

import math

import numpy as np
from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.schedules.gpu.conv2d_direct import flat_operands, is_pointwise
from tvm_ext.schedules.libraries import calls
from tvm_ext.schedules.libraries.products import Factor, product
from tvm_ext.workloads import Conv2D, Dense

VERSION = 1

GEMM = "opencl_gemm"
_MOST_GROUPS = 8


def declines_conv2d(conv: Conv2D) -> str:
    """Why `conv` makes no sensible product, if it makes none."""
    if conv.transposed:
        return "a transposed convolution is no single product"
    if conv.groups > _MOST_GROUPS:
        return f"it would take a call for each of {conv.groups} groups"
    if math.prod(_columns_shape(conv)) > calls.MOST_ELEMENTS // 8:
        return "the unfolded input would take more than 1 GiB"
    return ""


def _columns_shape(conv: Conv2D) -> tuple[int, int, int]:
    depth, pixels = math.prod(conv.weight_shape[1:]), math.prod(conv.out_shape[2:])
    return conv.shape[0] * conv.groups, depth, pixels


def _columns(conv: Conv2D, data: te.Tensor) -> te.Tensor:
    """For each image and group, a column of inputs for each output pixel."""
    if is_pointwise(conv):
        return layouts.reshaped(data, _columns_shape(conv))
    taps, (height, width) = math.prod(conv.kernel), conv.shape[2:]
    source = layouts.reshaped(data, (_columns_shape(conv)[0], conv.weight_shape[1], height, width))

    def element(image: Expr, depth: Expr, pixel: Expr) -> Expr:
        tap_y, tap_x = depth % taps // conv.kernel[1], depth % conv.kernel[1]
        row, col = pixel // conv.out_shape[3], pixel % conv.out_shape[3]
        y = row * conv.strides[0] + tap_y * conv.dilation[0] - conv.padding[0]
        x = col * conv.strides[1] + tap_x * conv.dilation[1] - conv.padding[1]
        inside = tirx.all(work_items.within(y, height), work_items.within(x, width))
        return tirx.if_then_else(inside, source[image, depth // taps, y, x], work_items.ZERO)

    return te.compute(_columns_shape(conv), element, "columns")


def _product(clblas: bool, left: te.Tensor, right: te.Tensor) -> te.Tensor:
    """Of two plain stacks. The left one repeats, if it is the shorter."""
    (groups, rows, depth), (batch, _, columns) = (map(int, each.shape) for each in (left, right))
    factors = Factor.plain(groups, rows, depth), Factor.plain(batch, depth, columns)
    return product(GEMM, (left, right), factors, batch, (rows, depth, columns), clblas)


def conv2d(
    clblas: bool,
    cfg: Config,
    conv: Conv2D,
    data: te.Tensor,
    weight: te.Tensor,
    *operands: te.Tensor,
) -> te.Tensor:
    """The stages "columns", the product, and "out". With `clblas`, that library comes first."""
    rows, depth = conv.out_channels // conv.groups, _columns_shape(conv)[1]
    factors = [layouts.reshaped(weight, (conv.groups, rows, depth)), _columns(conv, data)]
    sums = _product(clblas, *factors)
    flat = flat_operands(conv.epilogue, operands, sums.shape)

    def finish(image: Expr, row: Expr, pixel: Expr) -> Expr:
        at, channel = (image, row, pixel), image % conv.groups * rows + row
        return epilogue.apply(conv.epilogue, sums[at], flat, at, channel)

    return te.compute(sums.shape, finish, "out") if conv.epilogue else sums


def pack_dense(cfg: Config, dense: Dense, weight: np.ndarray) -> np.ndarray:
    """The weights as the right-hand factor."""
    return weight.transpose(1, 0).reshape(1, dense.shape[-1], dense.out_channels)


def dense(
    clblas: bool,
    cfg: Config,
    workload: Dense,
    data: te.Tensor,
    weight: te.Tensor,
    *operands: te.Tensor,
) -> te.Tensor:
    """The product, and "out"."""
    rows = math.prod(workload.shape[:-1])
    matrix = layouts.reshaped(data, (1, rows, workload.shape[-1]))
    sums = _product(clblas, matrix, weight)
    flat = flat_operands(workload.epilogue, operands, sums.shape)
    return calls.finished(sums, workload.epilogue, flat, axis=2)
