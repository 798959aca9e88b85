"""Moves reshapes out of the way of fusion.

Exporters put a reshape after a 1-D convolution, and after a dense layer over several axes. What
treats elements alone, and what joins, pads or averages whole axes, can come before that reshape.
Then it fuses with the layer, and the reshape cancels against the one before the next layer.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

from tvm.target import Target

from tvm_ext.passes import algebra, graph, select
from tvm_ext.passes.anchors import Anchors, NotApplicableError
from tvm_ext.passes.graph import (
    TO_NHWC,
    Anchor,
    Concat,
    Elementwise,
    Pad,
    Reshape,
    Transpose,
    Value,
    called,
)
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Pool2D, Relu, Step
from tvm_ext.workloads.base import Shape


def sink(roots: list[Value], anchors: Anchors, target: Target) -> None:
    """Rewrite the graph in place."""
    moved: dict[Value, Value] = {}
    #: Layers, and what follows them without a reshape.
    fusable: set[Value] = set()
    for value in graph.in_order(roots):
        changed = any(each in moved for each in value.inputs)
        inputs = value.inputs = [moved.get(each, each) for each in value.inputs]
        bases = [
            x.inputs[0] if x.op == Reshape() and x.inputs[0] in fusable else None for x in inputs
        ]
        new = None
        if value.op == Reshape() and changed:
            new = algebra.reshape(inputs[0], value.shape)
        elif isinstance(value.op, Transpose) and changed:
            new = algebra.transpose(inputs[0], value.op.axes)
        elif any(bases) and value.is_tensor and (earlier := _before(value, bases, anchors, target)):
            fusable.add(earlier)
            new = algebra.reshape(earlier, value.shape)
        elif isinstance(value.op, Anchor) or _follows(value, fusable):
            fusable.add(value)
        if new:
            moved[value] = new
            value.become(new if new.op == Reshape() else Value(Reshape(), [new]))
            if algebra.is_nhwc(new) and new.inputs[0] in fusable:
                fusable.add(new)


def _follows(value: Value, fusable: set[Value]) -> bool:
    stays = isinstance(value.op, Elementwise | Step | Concat | Pad) or algebra.is_nhwc(value)
    return stays and any(each in fusable for each in value.inputs)


def _before(
    value: Value, bases: Sequence[Value | None], anchors: Anchors, target: Target
) -> Value | None:
    """`value` as computed from the `bases` of those of its inputs that are reshapes."""
    first, base = value.inputs[0], bases[0]
    match value.op:
        case Elementwise() | Step():
            return _pointwise(value, bases)
        case Anchor(workload=Relu()) as anchor if base and select.is_ours(anchor, target):
            return _relu(anchor, base)
        case Concat(axis) if base and all(bases):
            if (own := _axis(first.shape, axis, base.shape)) is not None:
                shapes = (
                    [*base.shape[:own], x.shape[axis], *base.shape[own + 1 :]] for x in value.inputs
                )
                return algebra.concat(list(map(algebra.reshape, value.inputs, shapes)), own)
        case Pad(widths) if base and not is_open(widths):
            padded = {
                _axis(first.shape, at, base.shape): x for at, x in enumerate(widths) if any(x)
            }
            if None not in padded and len(padded) == sum(map(any, widths)):
                return algebra.pad(base, [padded.get(at, (0, 0)) for at in range(len(base.shape))])
    if base and called(value, "mean"):
        with contextlib.suppress(NotApplicableError):
            return _global_average(value, base, anchors)
    return None


def _run(shape: Shape, axes: Sequence[int], other: Shape) -> range | None:
    """The axes of `other` that walk the same elements as these adjacent `axes` of `shape`."""
    ends = [math.prod(other[:at]) for at in range(len(other) + 1)]
    before, through = math.prod(shape[: axes[0]]), math.prod(shape[: axes[-1] + 1])
    if before not in ends or through not in ends or list(axes) != [*range(axes[0], axes[-1] + 1)]:
        return None
    return range(ends.index(before) + ends.count(before) - 1, ends.index(through))


def _axis(shape: Shape, axis: int, other: Shape) -> int | None:
    run = _run(shape, [axis], other)
    return run[0] if run and len(run) == 1 else None


def _pointwise(value: Value, bases: Sequence[Value | None]) -> Value | None:
    whole = [each.shape == value.shape for each in value.inputs]
    base = next(
        (each for each, is_whole in zip(bases, whole, strict=True) if each and is_whole), None
    )
    if base is None:
        return None
    inputs = []
    for each, is_whole in zip(value.inputs, whole, strict=True):
        # An image may be blocked, and a reshape would convert it.
        if is_whole and len(each.shape) == 4 and each.op != Reshape() and each.array is None:
            return None
        sizes = algebra.with_rank(each, len(value.shape)).shape
        long = [at for at, size in enumerate(sizes) if size != 1]
        run = _run(value.shape, range(long[0], long[-1] + 1), base.shape) if long else range(0)
        shape = [size if run and at in run else 1 for at, size in enumerate(base.shape)]
        if math.prod(shape) != math.prod(sizes):
            return None
        inputs.append(algebra.reshape(each, shape))
    if isinstance(value.op, Step):
        slope = inputs[1] if inputs[1:] else None
        return algebra.step(value.op.kind, inputs[0], *value.op.params, operand=slope)
    assert isinstance(value.op, Elementwise)
    return algebra.elementwise(value.op.name, *inputs)


def _relu(anchor: Anchor, data: Value) -> Value:
    if algebra.is_nhwc(data):
        return algebra.in_nchw([data], lambda x: _relu(anchor, x))
    workload = Relu(data.shape, dtype=data.dtype)
    return Value(replace(anchor, workload=workload), [data], data.shape, data.dtype)


def _global_average(mean: Value, base: Value, anchors: Anchors) -> Value | None:
    """A pool, if the mean is over all the pixels of `base`."""
    turned = algebra.is_nhwc(base)
    image, shape = base.inputs[0] if turned else base, mean.inputs[0].shape
    if len(image.shape) != 4 or not (run := _run(shape, graph.reduced_axes(mean), base.shape)):
        return None
    if [base.shape[at] for at in run] != [size for size in image.shape[2:] if size != 1]:
        return None
    if not set(run) <= ({1, 2} if turned else {2, 3}):
        return None
    pooled = anchors.layer(Pool2D(image.shape, "avg", image.shape[2:], (1, 1)), image)
    return algebra.transpose(pooled, TO_NHWC) if turned else pooled
