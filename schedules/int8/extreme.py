"""The range of a float tensor. Each core reduces a stretch of it, a few vectors at a time."""

from tvm import te

from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import written
from tvm_ext.schedules.cpu.loops import planned_work
from tvm_ext.schedules.cpu.tiles import ceil_div
from tvm_ext.schedules.int8 import staging
from tvm_ext.schedules.int8.staging import Tensors, covering, start
from tvm_ext.support import scalar
from tvm_ext.support.code import Code, Ref
from tvm_ext.support.sizes import capped, is_open
from tvm_ext.workloads.extreme import Extreme

VERSION = 1


def compute(cfg: Config, layer: Extreme, data: te.Tensor) -> te.Tensor:
    stretch = ceil_div(layer.size, cfg.hardware.cores)
    tasks = cfg.hardware.cores if is_open(stretch) else ceil_div(layer.size, stretch)
    width = staging.floor_power(capped(4 * cfg.hardware.lanes, stretch))
    better = scalar.maximum if layer.kind == "max" else scalar.minimum

    def write(code: Code, out: Ref, given: Tensors) -> None:
        x, found = given["data"], code.scratch([tasks])
        with written.spread(code, tasks, planned_work(layer.size) / cfg.hardware.lanes) as task:
            best, first = code.local(width), start(task, stretch, layer.size)
            with code.lanes(width) as lane:
                best[lane] = x[first if is_open(stretch) else first + lane]
            for at, lanes in covering(code, stretch, width):
                with code.lanes(lanes) as lane:
                    best[lane] = better(best[lane], x[first + at + lane])
            with code.loop(width) as lane:
                best[0] = better(best[0], best[lane])
            found[task] = best[0]
        out[0] = found[0]
        with code.loop(tasks) as task:
            out[0] = better(out[0], found[task])

    return staging.kernel(layer, [data], write)
