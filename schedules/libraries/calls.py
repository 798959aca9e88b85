"""What the library routes share: the call itself, and the stages of ours around it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm import s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext._tvm.linking import direct_call
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels import epilogue, layouts
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import loops
from tvm_ext.schedules.gpu import work_items
from tvm_ext.workloads import Conv2D, Relu, Softmax, Workload
from tvm_ext.workloads.epilogue import Epilogue

VERSION = 1

#: The libraries count in C's `int`.
MOST_ELEMENTS = 2**31 - 1


def call(
    function: str,
    inputs: Sequence[te.Tensor],
    shape: Sequence[int | Expr],
    *numbers: int,
    dtype: str = "",
) -> te.Tensor:
    """The tensor of `shape` that a function in native/src/routes makes of `inputs`."""

    def whole(name: str, sizes: Sequence[int | Expr], dtype: str) -> tirx.Buffer:
        # By default `te.extern` gives a buffer an offset, which nothing binds for a stage.
        return tirx.decl_buffer(sizes, dtype, name, layout=None)

    return te.extern(
        tuple(shape),
        list(inputs),
        lambda ins, outs: direct_call(f"tvm_ext_{function}", *ins, *outs, *map(int, numbers)),
        name=function,
        dtype=dtype or inputs[0].dtype,
        in_buffers=[whole(each.op.name, each.shape, each.dtype) for each in inputs],
        out_buffers=[whole(function, shape, dtype or inputs[0].dtype)],
    )


def geometry(conv: Conv2D) -> list[int]:
    """The numbers that `Geometry` in route.h reads."""
    window = (*conv.kernel, *conv.strides, *conv.dilation, *conv.padding)
    return [*conv.shape, *conv.out_shape[1:], *window, conv.groups]


def evenly_padded(conv: Conv2D, data: te.Tensor, layout: str) -> tuple[Conv2D, te.Tensor]:
    """An equal convolution that pads opposite sides alike, and its input."""
    even = replace(conv, padding=conv.padding[:2] * 2)
    if even.out_shape == conv.out_shape:
        return even, data
    top, left, bottom, right = conv.padding
    batch, channels, height, width = conv.shape
    shape = (batch, channels, top + height + bottom, left + width + right)
    rows = 1 if layout == layouts.CHANNELS_LAST else 2

    def element(*at: Expr) -> Expr:
        y, x = at[rows] - top, at[rows + 1] - left
        inside = tirx.all(work_items.within(y, height), work_items.within(x, width))
        value = data(*at[:rows], y, x, *at[rows + 2 :])
        return tirx.if_then_else(inside, value, tirx.const(0, data.dtype))

    padded = te.compute(layouts.physical_shape(shape, layout, 1), element, "padded")
    return replace(conv, shape=shape, padding=(0, 0, 0, 0)), padded


def leading(steps: Epilogue, fused: Sequence[list[str]]) -> int:
    """The length of the first of these runs with which the epilogue starts."""
    kinds = [step.kind for step in steps]
    return next((len(each) for each in fused if kinds[: len(each)] == each), 0)


def as_data(operands: Sequence[te.Tensor], dtype: str) -> list[te.Tensor]:
    """A library takes its bias in the type of the data."""

    def cast(tensor: te.Tensor) -> te.Tensor:
        return te.compute(tensor.shape, lambda *at: tensor[at].astype(dtype), "bias")

    return [each if each.dtype == dtype else cast(each) for each in operands]


def finished(
    result: te.Tensor, steps: Epilogue, operands: Sequence[te.Tensor], axis: int
) -> te.Tensor:
    """`result` after the steps that the library left. `axis` has its channels, or their blocks."""
    if not steps:
        return result

    def element(*at: Expr) -> Expr:
        channel = at[1] * result.shape[4] + at[4] if len(at) == 5 else at[axis]
        value = epilogue.apply(steps, result(*at).astype("float32"), operands, at, channel)
        return value.astype(result.dtype)

    return te.compute(result.shape, element, "out")


def relu(library: str, cfg: Config, workload: Relu, data: te.Tensor) -> te.Tensor:
    """Any library's relu, of the input as one row."""
    flat = layouts.reshaped(data, (math.prod(map(int, data.shape)),))
    return call(f"{library}_relu", [flat], flat.shape)


def softmax(library: str, cfg: Config, workload: Softmax, data: te.Tensor) -> te.Tensor:
    """Any library's softmax, of the input as (outer, axis, inner)."""
    shape, axis = workload.shape, workload.axis
    view = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    return call(f"{library}_softmax", [layouts.reshaped(data, view)], view, workload.log)


def schedule(cfg: Config, workload: Workload, sch: s_tir.Schedule) -> None:
    """Our own stages are elementwise."""
    # A lone call is itself the root.
    for block in sch.get_child_blocks(sch.get_sblock(sch.mod["main"].body.block.name_hint)):
        if not (nest := sch.get_loops(block)):
            continue
        if not isinstance(cfg.hardware, Cpu):
            work_items.elementwise(cfg, sch, block)
            continue
        work = math.prod(loops.extent(sch, loop) for loop in nest) / cfg.hardware.lanes
        loops.vectorize(sch, cfg.hardware, nest[-1])
        loops.spread(sch, nest[:3][: len(nest) - 1], work)
