"""Convolutions and pools."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax

from tvm_ext.frontends import limits
from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import arithmetic, convolution, indexing, padding, pooling, reductions, sampling
from tvm_ext.ops.array import Array, constant, full
from tvm_ext.ops.tensors import const, dims, named, static
from tvm_ext.ops.window import Window
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import is_open


def conv(node: Node) -> relax.Expr:
    weight = node.inputs[1]
    window = _sliding(node, static(dims(weight)[2:]))
    static(dims(node.data)[1:2] if is_open(dims(node.data)) else ())
    data, window = padding.fixed(node.data, window, 0)
    result = convolution.conv(node.builder, data, weight, window, node.attr("group", 1))
    return convolution.add_bias(node.emit(result), node.input(2), window)


def conv_transpose(node: Node) -> relax.Expr:
    weight = node.inputs[1]
    window = _declared(node, static(dims(weight)[2:]))
    rank = len(window.kernel)
    extra = np.array(node.attr("output_padding", [0] * rank))
    auto_pad, wanted = _auto_pad(node), node.attr("output_shape")
    if wanted or auto_pad.startswith("SAME"):
        sizes = static(dims(node.data)[2:])
        wanted = np.array(wanted[-rank:]) if wanted else np.multiply(sizes, window.strides)
        totals = window.covered(sizes) + extra - wanted
        window = window.padded_by(
            np.maximum(totals, 0).tolist(), odd_first=auto_pad != "SAME_UPPER"
        )
        # An output larger than the full result grows at its end.
        extra = extra - np.minimum(totals, 0)
    window = replace(window, after=tuple((window.after - extra).tolist()))
    groups = node.attr("group", 1)
    result = convolution.conv_transpose(node.builder, node.data, weight, window, groups)
    return convolution.add_bias(node.emit(result), node.input(2), window)


def average_pool(node: Node) -> relax.Expr:
    window = _sliding(node, node.attr("kernel_shape"))
    ceil, count_padding = bool(node.attr("ceil_mode")), bool(node.attr("count_include_pad"))
    if ceil and count_padding and max(window.dilation) > 1:
        sizes = static(dims(node.data)[2:])
        if window.positions(sizes, ceil=True) != window.positions(sizes):
            raise Error(
                "ONNX's tests and ONNX Runtime disagree on the divisor of a dilated window that "
                "ceil_mode lets overhang, with count_include_pad.",
                "Replace ceil_mode by explicit pads.",
            )
    return pooling.average_pool(node.data, window, ceil=ceil, count_padding=count_padding)


def max_pool(node: Node) -> list[relax.Expr]:
    window = _sliding(node, node.attr("kernel_shape"))
    if node.attr("ceil_mode"):
        window = window.rounded_up(named(dims(node.data)[2:]))
    pooled = node.emit(pooling.max_pool(*padding.fixed(node.data, window, -math.inf)))
    if not node.wants(1):
        return [pooled]
    batch, channels, *sizes = static(dims(node.data))
    indices = pooling.max_indices(node.builder, node.data, pooled, window)
    if node.attr("storage_order"):
        indices = _column_major(indices, sizes)
    planes = np.arange(batch * channels).reshape(batch, channels, *[1] * len(sizes))
    return [pooled, relax.op.add(indices, const(planes * math.prod(sizes), "int64"))]


def max_unpool(node: Node) -> relax.Expr:
    window = _declared(node, node.attr("kernel_shape"))
    batch, channels, *sizes = static(dims(node.data))
    spans = np.subtract(window.covered(sizes), np.add(window.before, window.after))
    usual = [batch, channels, *spans.tolist()]
    shape = node.integers("output_shape", 2) or usual
    limits.check_tensor("its result", shape)
    return pooling.unpool(node.builder, node.data, node.inputs[1], shape, first_axis=0)


def lp_pool(node: Node) -> Array:
    x, order = node.array(), node.attr("p", 2)
    window = _sliding(node, node.attr("kernel_shape"))
    window = window.rounded_up(static(x.shape[2:])) if node.attr("ceil_mode") else window
    powers = arithmetic.power(abs(x), x.like(order))
    means = Array(pooling.average_pool(powers.expr, window, ceil=False, count_padding=True))
    return arithmetic.power(means * math.prod(window.kernel), x.like(1 / order))


def global_lp_pool(node: Node) -> Array:
    x, order = node.array(), node.attr("p", 2)
    sums = reductions.total(arithmetic.power(abs(x), x.like(order)), range(2, x.rank), True)
    return arithmetic.power(sums, x.like(1 / order))


def _global(reduction: Callable[..., Array]) -> Converter:
    return lambda node: reduction(node.array(), range(2, node.array().rank), True)


def _reached(window: Window, sizes: Sequence[int]) -> np.ndarray:
    """[axis, tap, position]: the coordinate that each tap reads at each position of the window."""
    rank = len(sizes)
    taps = np.indices(window.kernel).reshape(rank, -1, 1)
    places = np.indices(window.positions(sizes)).reshape(rank, 1, -1)
    dilation, strides, before = np.reshape(
        [window.dilation, window.strides, window.before], (3, -1, 1, 1)
    )
    return taps * dilation + places * strides - before


def col2im(node: Node) -> Array:
    x, sizes = node.array(), node.integers("image_shape", 1) or []
    window = _from_attributes(node, node.integers("block_shape", 2) or [])
    reached, area = _reached(window, sizes), math.prod(sizes)
    inside = ((reached >= 0) & (reached < np.reshape(sizes, (-1, 1, 1)))).all(0)
    # What falls in the padding goes to a spare pixel.
    pixels = np.where(inside, np.ravel_multi_index(tuple(reached), sizes, "clip"), area).ravel()
    columns = x.reshape(-1, pixels.size).transpose(1, 0)
    blank = full([area + 1, columns.shape[1]], 0, x.dtype)
    summed = indexing.scatter(blank, [constant(pixels)], columns, "add").slice(0, 0, area)
    return summed.transpose(1, 0).reshape(
        x.shape[0], x.shape[1] // math.prod(window.kernel), *sizes
    )


def deform_conv(node: Node) -> Array:
    x, weight, offsets = map(node.array, range(3))
    bias, mask = node.optional(3), node.optional(4)
    (batch, channels, *sizes), filters = static(x.shape), weight.shape[0]
    window, shifted = _sliding(node, static(weight.shape[2:])), node.attr("offset_group", 1)
    reached, groups = _reached(window, sizes), node.attr("group", 1)
    rank, taps, positions = reached.shape
    moves = offsets.reshape(batch * shifted, taps, rank, positions)
    points = [moves.select(2, axis) + constant(reached[axis], x.dtype) for axis in range(rank)]
    axes = [sampling.taps(each.reshape(batch * shifted, -1), "linear") for each in points]
    columns = sampling.sample(x.reshape(batch * shifted, channels // shifted, *sizes), axes)
    columns = columns if mask is None else columns * mask.reshape(batch * shifted, 1, -1)
    result = weight.reshape(groups, filters // groups, -1) @ columns.reshape(
        batch, groups, -1, positions
    )
    result = result.reshape(batch, filters, *window.positions(sizes))
    return result if bias is None else result + bias.along(1, x.rank)


def _column_major(indices: relax.Expr, sizes: Sequence[int]) -> relax.Expr:
    result = const(0, "int64")
    for size in reversed(sizes):
        extent = const(size, "int64")
        result = relax.op.add(
            relax.op.multiply(result, extent), relax.op.floor_mod(indices, extent)
        )
        indices = relax.op.floor_divide(indices, extent)
    return result


def _auto_pad(node: Node) -> str:
    if node.attr("auto_pad") == "":
        return "NOTSET"
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _declared(node: Node, kernel: Sequence[int]) -> Window:
    if len(dims(node.data)) != len(kernel) + 2:
        raise Error(f"its kernel {list(kernel)} does not suit shape {list(dims(node.data))}.")
    return _from_attributes(node, kernel)


def _from_attributes(node: Node, kernel: Sequence[int]) -> Window:
    rank = len(kernel)
    pads = tuple((_auto_pad(node) == "NOTSET" and node.attr("pads")) or [0] * 2 * rank)
    strides, dilation = (tuple(node.attr(name) or [1] * rank) for name in ("strides", "dilations"))
    return Window(tuple(kernel), strides, dilation, pads[:rank], pads[rank:])


def _sliding(node: Node, kernel: Sequence[int]) -> Window:
    """The window of a convolution or pool, with `auto_pad` turned into padding."""
    window, auto_pad, sizes = _declared(node, kernel), _auto_pad(node), dims(node.data)[2:]
    if auto_pad.startswith("SAME"):
        return window.same(named(sizes), odd_first=auto_pad == "SAME_LOWER")
    if all(isinstance(size, int) for size in sizes):
        window.positions(sizes, ceil=bool(node.attr("ceil_mode")))  # Refuses a small input.
    return window


#: These work half floats out in float32.
FUNCTIONS: dict[str, Converter] = {
    "AveragePool": average_pool,
    "Col2Im": col2im,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DeformConv": deform_conv,
    "GlobalAveragePool": _global(reductions.mean),
    "GlobalLpPool": global_lp_pool,
    "GlobalMaxPool": _global(reductions.largest),
    "LpPool": lp_pool,
}
CONVERTERS: dict[str, Converter] = {"MaxPool": max_pool, "MaxUnpool": max_unpool}
