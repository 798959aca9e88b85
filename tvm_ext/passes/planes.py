"""A 3-D convolution as a 2-D one, whose images are its output's planes.

The planes that one window spans become channels. That copies the input once for each tap in
depth, and lets the layer use every 2-D kernel, Winograd's included. The result is a stack of
planes (`algebra.is_stack`), and so stays in a kernel's layout until the next such layer.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from tvm import relax, te, tirx

from tvm_ext.passes import algebra
from tvm_ext.passes.graph import Planes, Value, constant
from tvm_ext.support.relax_utils import static_shape
from tvm_ext.support.sizes import is_open

#: These layers count apart, so that they rename no 2-D one.
STEM = "conv3d_planes"

#: Takes a Relax operator, its tensors and its attributes, and returns the call's value.
Call = Callable[..., Value]


def as_conv2d(call: relax.Call, data: Value, weight: Value, apply: Call) -> Value | None:
    """None for other layouts than NCDHW, and for sizes that are not fixed."""
    attrs, given, taps, made = call.attrs, data.shape, weight.shape, static_shape(call.ty)
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    if layouts != ("NCDHW", "OIDHW", "NCDHW") or not (given and taps and made):
        return None
    if is_open((given, taps)) or 0 in (*given, *made) or str(call.ty.dtype) != data.dtype:
        return None
    front, top, left, back, bottom, right = map(int, attrs.padding)
    (stride, *strides), (step, *dilation) = (map(int, x) for x in (attrs.strides, attrs.dilation))
    margins, groups = (top, left, bottom, right), int(attrs.groups)

    if [*taps[3:], *strides] == [1] * 4 and not any(margins) and not algebra.is_stack(data):
        # The window has only depth: each plane is one row of an image, and nothing is copied.
        rows = algebra.reshape(data, [*given[:3], math.prod(given[3:])])
        window = (stride, 1), (front, 0, back, 0), (step, 1), groups
        out = apply(relax.op.nn.conv2d, [rows, algebra.reshape(weight, taps[:4])], *window)
        return algebra.reshape(out, made)

    def convolved(spanned: Planes, flat: Value) -> Value:
        images = _gathered(algebra.planes_of(data), spanned)
        return apply(relax.op.nn.conv2d, [images, flat], strides, margins, dilation, groups)

    whole = Planes(given[2], made[2], -front, stride, taps[2], step, groups)
    if groups == given[1] == taps[0] > 1 and weight.array is not None and weight.dtype == "float32":
        # A sum of depthwise layers, since groups of a few channels would have to gather lanes.
        terms = (
            convolved(
                replace(whole, first=tap * step - front, taps=1, groups=1),
                constant(weight.array[:, :, tap]),
            )
            for tap in range(taps[2])
        )
        out = functools.reduce(functools.partial(algebra.elementwise, "add"), terms)
    else:
        by_tap = algebra.transpose(weight, (0, 2, 1, 3, 4))
        out = convolved(whole, algebra.reshape(by_tap, [taps[0], taps[1] * taps[2], *taps[3:]]))
    return algebra.stack(out, given[0])


def _gathered(images: Value, planes: Planes) -> Value:
    if (planes.first, planes.stride, planes.taps, planes.count) == (0, 1, 1, planes.depth):
        return images
    count, channels, *size = images.shape
    shape = (count // planes.depth * planes.count, channels * planes.taps, *size)
    return Value(planes, [images], shape, images.dtype)


def compute(planes: Planes, data: te.Tensor) -> te.Tensor:
    """For plain `data`, or for blocked `data` where `Planes.moves_blocks`."""
    count, channels, *rest = map(int, data.shape)
    run = channels // planes.groups if planes.taps > 1 else channels

    def element(*at: tirx.Expr) -> tirx.Expr:
        image, channel, *within = at
        tap, own = channel // run % planes.taps, channel // (run * planes.taps) * run
        plane = planes.first + image % planes.count * planes.stride + tap * planes.step
        source = data(image // planes.count * planes.depth + plane, own + channel % run, *within)
        inside = tirx.all(plane >= 0, plane < planes.depth)
        return tirx.if_then_else(inside, source, tirx.const(0, data.dtype))

    shape = (count // planes.depth * planes.count, channels * planes.taps, *rest)
    return te.compute(shape, element, "planes")
