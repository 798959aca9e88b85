"""A workload as stock TVM computes it: TOPI's compute, under the schedule that TVM gives it."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import te, topi
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.autotvm.program import Check, Program, unwritten
from tvm_ext.autotvm.task_kinds import Task, example
from tvm_ext.kernels import epilogue
from tvm_ext.kernels.config import Config
from tvm_ext.records.record import Key
from tvm_ext.support.errors import Error
from tvm_ext.workloads import Conv2D, Dense, Pool2D, Relu, Resize, Softmax, Workload

NAME = "tvm (stock)"


class StockTask(Task):
    """It has no knobs, and no record of it is ever kept."""

    code_hash = ""

    def __init__(self, workload: Workload, target: Target) -> None:
        super().__init__(NAME, [workload], target)

    def key(self, machine: str) -> Key:
        return Key(machine, self.name, "[]", "{}")

    def check(self) -> Check:
        return Check([example(self.args[0])[1]], 1e-5)

    def instantiate(self, knobs: Mapping[str, Any]) -> Program:
        workload, (arrays, expected) = self.args[0], example(self.args[0])
        inputs = [te.placeholder(each.shape, name=f"in{at}") for at, each in enumerate(arrays)]
        func = te.create_prim_func([*inputs, _compute(workload, *inputs)])
        return Program(
            Config(targets.hardware(self.target)),
            _scheduled(func, self.target) if targets.is_gpu(self.target) else func,
            [*arrays, unwritten(expected.shape, "float32")],
            outputs=[len(arrays)],
            weights=[1] if isinstance(workload, Conv2D | Dense) else [],
        )


def _scheduled(func: Any, target: Target) -> Any:
    from tvm.s_tir import dlight

    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    with target:
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))["main"]


def _compute(workload: Any, data: te.Tensor, *rest: te.Tensor) -> te.Tensor:
    match workload:
        case Relu():
            return topi.nn.relu(data)
        case Softmax():
            return (topi.nn.log_softmax if workload.log else topi.nn.softmax)(data, workload.axis)
        case Conv2D(transposed=False):
            window: Any = (workload.strides, workload.padding, workload.dilation)
            sums = topi.nn.group_conv2d_nchw(data, rest[0], *window, workload.groups)
            return _finished(workload, sums, rest[1:], 1)
        case Dense():
            depth = te.reduce_axis((0, workload.shape[-1]))
            sums = te.compute(
                workload.out_shape,
                lambda *at: te.sum(data(*at[:-1], depth) * rest[0][at[-1], depth], depth),
            )
            return _finished(workload, sums, rest[1:], -1)
        case Pool2D():
            window = (workload.kernel, workload.strides, workload.dilation, workload.padding)
            for rounds_up in (False, True):
                out = topi.nn.pool2d(
                    data, *window, workload.kind, rounds_up, "NCHW", workload.count_padding
                )
                if tuple(map(int, out.shape)) == workload.out_shape:
                    return out
        case Resize(antialias=False, roi=()) if (
            len(data.shape) == 4 and min(workload.axes, default=2) > 1
        ):
            return topi.image.resize2d(
                *(data, [0.0] * 4, workload.out_shape[2:], "NCHW"),
                "nearest_neighbor" if workload.mode == "nearest" else workload.mode,
                *(workload.coordinate_mode, workload.nearest_mode),
                *(workload.cubic_a, int(workload.exclude_outside)),
            )
    raise Error("This benchmark has no stock form of the layer.")


def _finished(workload: Any, sums: te.Tensor, operands: Any, axis: int) -> te.Tensor:
    def element(*at: Any) -> Any:
        return epilogue.apply(workload.epilogue, sums(*at), operands, at, at[axis])

    return te.compute(sums.shape, element, "out") if workload.epilogue else sums
