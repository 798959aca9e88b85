"""A workload as stock TVM computes it: TOPI's compute, under the schedule that TVM gives it."""

import functools
from collections.abc import Mapping

import tvm
from tvm import te, tirx, topi
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm.program import Check, Program, unwritten
from tvm_ext.autotvm.task_kinds import Task, example
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.records.record import Key
from tvm_ext.workloads import (
    Conv2D,
    Dense,
    GatedConv2D,
    Pool2D,
    Relu,
    Resize,
    Softmax,
    Workload,
    operands,
)
from tvm_ext.workloads.base import WEIGHT

NAME = "tvm (stock)"


class StockTask(Task):
    """It has no knobs, and no record of it is ever kept."""

    code_hash = ""

    def __init__(self, workload: Workload, target: Target) -> None:
        super().__init__(NAME, [workload], target)
        self.workload = workload

    def key(self, machine: str) -> Key:
        return Key(machine, self.name, "[]", "{}")

    def check(self) -> Check:
        return Check(example(self.workload)[1], max(self.workload.tolerance, 1e-5))

    def instantiate(self, knobs: Mapping[str, object]) -> Program:
        arrays, (expected,) = example(self.workload)
        func = te.create_prim_func(_tensors(self.workload))
        roles = (each.role for each in operands.arguments(self.workload))
        return Program(
            Config(targets.hardware(self.target)),
            _scheduled(func, self.target) if targets.is_gpu(self.target) else func,
            [*arrays, unwritten(expected.shape, str(expected.dtype))],
            outputs=[len(arrays)],
            weights=[at for at, role in enumerate(roles) if role == WEIGHT],
        )


def _scheduled(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    from tvm.s_tir import dlight

    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    with target:
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))["main"]


def has_form(workload: Workload) -> bool:
    """Whether TOPI computes the workload."""
    return bool(_tensors(workload))


def _tensors(workload: Workload) -> list[te.Tensor]:
    """The inputs and the output, or nothing."""
    arguments, own = operands.arguments(workload), len(workload.inputs)
    inputs = [te.placeholder(it.shape, it.dtype, f"in{at}") for at, it in enumerate(arguments)]
    if (sums := _compute(workload, *inputs[:own])) is None:
        return []
    steps, axis = operands.steps(workload), operands.results(workload)[0].channel_axis

    def element(*at: tirx.Var) -> tirx.Expr:
        return epilogue.apply(steps, sums(*at), inputs[own:], at, at[axis or 0])

    return [*inputs, te.compute(sums.shape, element, "out") if steps else sums]


@functools.singledispatch
def _compute(workload: Workload, *inputs: te.Tensor) -> te.Tensor | None:
    return None


@_compute.register
def _relu(relu: Relu, data: te.Tensor) -> te.Tensor:
    return topi.nn.relu(data)


@_compute.register
def _softmax(softmax: Softmax, data: te.Tensor) -> te.Tensor:
    return (topi.nn.log_softmax if softmax.log else topi.nn.softmax)(data, softmax.axis)


@_compute.register
def _conv2d(conv: Conv2D, data: te.Tensor, weight: te.Tensor) -> te.Tensor | None:
    window = (conv.strides, conv.padding, conv.dilation)
    return (
        None if conv.transposed else topi.nn.group_conv2d_nchw(data, weight, *window, conv.groups)
    )


@_compute.register
def _gated(
    conv: GatedConv2D, data: te.Tensor, weight: te.Tensor, gate: te.Tensor
) -> te.Tensor | None:
    return _conv2d(conv, topi.multiply(data, gate), weight)


@_compute.register
def _dense(dense: Dense, data: te.Tensor, weight: te.Tensor) -> te.Tensor:
    depth = te.reduce_axis((0, dense.shape[-1]))
    return te.compute(
        dense.out_shape, lambda *at: te.sum(data(*at[:-1], depth) * weight[at[-1], depth], depth)
    )


@_compute.register
def _pool2d(pool: Pool2D, data: te.Tensor) -> te.Tensor | None:
    window = (pool.kernel, pool.strides, pool.dilation, pool.padding)
    for rounds_up in (False, True):
        out = topi.nn.pool2d(data, *window, pool.kind, rounds_up, "NCHW", pool.count_padding)
        if tuple(map(int, out.shape)) == pool.out_shape:
            return out
    return None


@_compute.register
def _resize(resize: Resize, data: te.Tensor) -> te.Tensor | None:
    if resize.antialias or resize.roi or len(resize.shape) != 4 or min(resize.axes, default=2) < 2:
        return None
    return topi.image.resize2d(
        *(data, [0.0] * 4, resize.out_shape[2:], "NCHW"),
        "nearest_neighbor" if resize.mode == "nearest" else resize.mode,
        *(resize.coordinate_mode, resize.nearest_mode),
        *(resize.cubic_a, int(resize.exclude_outside)),
    )
