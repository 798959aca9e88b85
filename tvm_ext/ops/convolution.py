"""Channel-first convolutions of any rank, as the plain Relax operators that our passes know."""

from collections.abc import Callable

from tvm import relax

from tvm_ext.ops.tensors import dims, pad_or_crop, reshape
from tvm_ext.ops.window import Window
from tvm_ext.support.errors import Error


def conv(
    builder: relax.BlockBuilder, data: relax.Expr, weight: relax.Expr, window: Window, groups: int
) -> relax.Expr:
    """A convolution with weights [out, in / groups, ...]."""
    if len(window.kernel) == 1:
        return _through_2d(conv, builder, data, weight, window, groups)
    operator = _of_rank(window, relax.op.nn.conv2d, relax.op.nn.conv3d)
    return operator(data, weight, window.strides, window.padding, window.dilation, groups)


def conv_transpose(
    builder: relax.BlockBuilder, data: relax.Expr, weight: relax.Expr, window: Window, groups: int
) -> relax.Expr:
    """A transposed convolution with weights [in, out / groups, ...].

    The window's padding is cut from the full result; where negative, it adds zeros.
    """
    if len(window.kernel) == 1:
        return _through_2d(conv_transpose, builder, data, weight, window, groups)
    operator = _of_rank(window, relax.op.nn.conv2d_transpose, relax.op.nn.conv3d_transpose)
    # Relax cuts less than a kernel and adds less than a stride; a pad or slice does the rest.
    before, after, extra, margins = [], [], [], [(0, 0), (0, 0)]
    for axis, reach in enumerate(window.reach):
        first, last = window.before[axis], window.after[axis]
        before.append(min(max(first, 0), reach - 1))
        after.append(min(max(last, 0), reach - 1))
        extra.append(min(max(-last, 0), window.strides[axis] - 1))
        margins.append((before[-1] - first, after[-1] - extra[-1] - last))
    weight = _dilated(builder, weight, window)
    result = operator(data, weight, window.strides, before + after, extra, groups=groups)
    return pad_or_crop(builder, result, margins)


def add_bias(data: relax.Expr, bias: relax.Expr | None, window: Window) -> relax.Expr:
    """Add one value to each channel."""
    if bias is None:
        return data
    return relax.op.add(data, reshape(bias, [1, -1] + [1] * len(window.kernel)))


def _dilated(builder: relax.BlockBuilder, weight: relax.Expr, window: Window) -> relax.Expr:
    """`weight` with zeros between its taps: TVM does not dilate every transposed convolution."""
    for axis, step in enumerate(window.dilation, 2):
        if step == 1:
            continue
        shape = list(dims(weight))
        spread = reshape(weight, [*shape[: axis + 1], 1, *shape[axis + 1 :]])
        gaps = [(0, step - 1 if at == axis + 1 else 0) for at in range(len(shape) + 1)]
        shape[axis] *= step
        merged = reshape(pad_or_crop(builder, spread, gaps), shape)
        tail = [(0, 1 - step if at == axis else 0) for at in range(len(shape))]
        weight = pad_or_crop(builder, merged, tail)
    return weight


def _through_2d(
    operator: Callable[..., relax.Expr],
    builder: relax.BlockBuilder,
    data: relax.Expr,
    weight: relax.Expr,
    window: Window,
    groups: int,
) -> relax.Expr:
    data, weight = (
        builder.normalize(reshape(tensor, [*dims(tensor)[:2], 1, dims(tensor)[2]]))
        for tensor in (data, weight)
    )
    return relax.op.squeeze(operator(builder, data, weight, window.as_2d(), groups), [2])


def _of_rank(window: Window, *operators: Callable[..., relax.Expr]) -> Callable[..., relax.Expr]:
    if len(window.kernel) > 3:
        raise Error("a convolution may have at most three spatial axes.")
    return operators[len(window.kernel) - 2]
