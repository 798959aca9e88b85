"""The layout that a value gets, and those in which it reads its inputs.

Operators that do not care stay in the layout of their inputs, so channels remain blocked from one
convolution to the next. The emitter follows this rule, and selection predicts by it.
"""

from collections.abc import Callable
from typing import NamedTuple

from tvm_ext import workloads
from tvm_ext.kernels.layouts import BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.kernels.registry import Implementation
from tvm_ext.passes.graph import (
    TO_NCHW,
    TO_NHWC,
    Anchor,
    Concat,
    Dequantize,
    Elementwise,
    Pad,
    Planes,
    Quantize,
    Result,
    Transpose,
    Value,
)
from tvm_ext.workloads import Step
from tvm_ext.workloads.base import DATA


class Forms(NamedTuple):
    """The layout in which a value is made, and that in which it reads each of its inputs."""

    made: str
    reads: list[str]


def forms(
    value: Value,
    made: Callable[[Value], str],
    lanes: int,
    implementation: Implementation | None = None,
) -> Forms:
    """`made` gives the layout in which each input was made. A layer needs its `implementation`."""
    inputs = value.inputs
    match value.op:
        case Anchor(workload=workload):
            assert implementation
            arrives = made(inputs[0])
            reads, _ = implementation.operand_layouts(workload, arrives)
            return Forms(implementation.layouts_for(arrives)[1], reads)
        case Result(index):
            is_data = workloads.results(inputs[0].anchor.workload)[index].role == DATA
            return Forms(made(inputs[0]) if is_data else PLAIN, [made(inputs[0])])
        case Transpose(axes) if axes == TO_NCHW:
            return Forms(CHANNELS_LAST, [PLAIN])
        case Transpose(axes) if axes == TO_NHWC:
            return Forms(PLAIN, [CHANNELS_LAST])
        case _ if len(value.shape) != 4:
            pass
        case Quantize() | Dequantize():
            return Forms(made(inputs[0]), [made(inputs[0])])
        case Elementwise() | Step():
            # An input with one channel stays plain, and broadcasts over blocks and lanes alike.
            whole = [(1, 1, 1, 1, *each.shape)[-3] == value.shape[1] for each in inputs]
            if any(has and made(each) == BLOCKED for each, has in zip(inputs, whole, strict=True)):
                return Forms(BLOCKED, [BLOCKED if has else PLAIN for has in whole])
            large = (each for each in inputs if each.shape == value.shape)
            if CHANNELS_LAST in map(made, large):
                return Forms(CHANNELS_LAST, [CHANNELS_LAST] * len(inputs))
        case Concat(axis) if BLOCKED in map(made, inputs):
            if axis != 1 or all(each.shape[1] % lanes == 0 for each in inputs[:-1]):
                return Forms(BLOCKED, [BLOCKED] * len(inputs))
        case Pad(widths) if made(inputs[0]) == BLOCKED and not widths[1][0]:
            return Forms(BLOCKED, [BLOCKED])
        case Planes() as planes if planes.moves_blocks(inputs[0].shape[1], lanes):
            if made(inputs[0]) == BLOCKED:
                return Forms(BLOCKED, [BLOCKED])
        case Concat() | Pad() if CHANNELS_LAST in map(made, inputs):
            return Forms(CHANNELS_LAST, [CHANNELS_LAST] * len(inputs))
    return Forms(PLAIN, [PLAIN] * len(inputs))
