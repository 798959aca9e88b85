"""A 3-D convolution as a 2-D one, whose images are its output's planes.

The planes that one window spans become channels. That copies the input once for each tap in
depth, and lets the layer use every 2-D kernel, Winograd's included. Where a window has
only depth, each plane is one row of a single image instead, and nothing is copied.
"""

import math
from collections.abc import Callable

import numpy as np
from tvm import relax

from tvm_ext.support.relax_utils import static_shape
from tvm_ext.support.sizes import is_open

#: These layers count apart, so that they rename no 2-D one.
STEM = "conv3d_planes"


def as_conv2d(call: relax.Call, emit: Callable[[relax.Expr], relax.Var]) -> relax.Var | None:
    """None for other layouts than NCDHW, and for sizes that are not fixed."""
    attrs, op, (data, weight) = call.attrs, relax.op, call.args
    given, taps, made = (static_shape(each.ty) for each in (data, weight, call))
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    if layouts != ("NCDHW", "OIDHW", "NCDHW") or not (given and taps and made):
        return None
    if is_open((given, taps)) or 0 in (*given, *made) or call.ty.dtype != data.ty.dtype:
        return None
    (batch, channels, _, *image), (_, outputs, planes, *out_image) = given, made
    front, top, left, back, bottom, right = map(int, attrs.padding)
    (stride, *strides), (step, *dilation) = (map(int, x) for x in (attrs.strides, attrs.dilation))

    if [*taps[3:], *strides] == [1] * 4 and not any((top, left, bottom, right)):
        rows = emit(op.reshape(data, [*given[:3], math.prod(image)]))
        window = (stride, 1), (front, 0, back, 0), (step, 1), attrs.groups
        out = emit(op.nn.conv2d(rows, emit(op.reshape(weight, taps[:4])), *window))
        return emit(op.reshape(out, made))

    read = np.arange(planes)[:, None] * stride + np.arange(taps[2]) * step
    if front or back:
        data = emit(op.nn.pad(data, [0, 0, 0, 0, front, back, 0, 0, 0, 0]))
    windows = emit(op.take(data, relax.const(read, "int32"), axis=2))
    by_plane = emit(op.permute_dims(windows, [0, 2, 1, 3, 4, 5]))
    images = emit(op.reshape(by_plane, [batch * planes, channels * taps[2], *image]))
    flat = emit(op.reshape(weight, [outputs, taps[1] * taps[2], *taps[3:]]))
    out = emit(
        op.nn.conv2d(images, flat, strides, (top, left, bottom, right), dilation, attrs.groups)
    )
    stacked = emit(op.reshape(out, [batch, planes, outputs, *out_image]))
    return emit(op.permute_dims(stacked, [0, 2, 1, 3, 4]))
