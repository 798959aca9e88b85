"""The GPU strategies of softmax, relu, resize, pooling and dense, and the generic schedule."""

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.layouts import ANY, BLOCKED, PLAIN
from tvm_ext.kernels.registry import Fallback, OpStrategy, register_fallback
from tvm_ext.schedules.gpu import (
    dense,
    generic,
    pool2d,
    relu,
    resize,
    softmax_columns,
    softmax_group,
    softmax_passes,
    unpool,
)
from tvm_ext.strategies.half_storage import gpu_strategy
from tvm_ext.support.sizes import at_most, is_open, typical
from tvm_ext.workloads import Dense, Pool2D, Relu, Resize, Softmax
from tvm_ext.workloads.epilogue import ALL_STEPS

for kind in targets.GPU_KINDS:
    operators = {"relax.scatter_elements": unpool.scatter}
    register_fallback(kind, Fallback(generic.is_schedulable, generic.schedule, operators))


@gpu_strategy("softmax")
def softmax_strategy(workload: Softmax, target: Target) -> OpStrategy:
    """An item, a work-group or the whole device for each softmax, as their number falls."""
    gpu, strategy = targets.hardware(target), OpStrategy()
    templates = {"softmax.passes": (softmax_passes, True)}
    if at_most(softmax_group.sizes(workload)[1], softmax_columns.MAX_LENGTH):
        templates["softmax.columns"] = softmax_columns, _suits_columns(gpu, typical(workload))
    if softmax_group.applies(gpu, workload):
        templates["softmax.group"] = softmax_group, _suits_groups(gpu, typical(workload))
    for name, plevel in (("softmax.passes", 10), ("softmax.group", 14), ("softmax.columns", 15)):
        if name in templates:
            template, suits = templates[name]
            strategy.add_implementation(
                template.compute, template.schedule, name, plevel if suits else 5
            )
    return strategy


def _suits_columns(gpu: Gpu, softmax: Softmax) -> bool:
    outer, length, inner = softmax_group.sizes(softmax)
    if not gpu.local_memory and inner == 1 and length >= 32 and length % 4 == 0:
        return False  # The passes read such rows in vectors.
    coalesces = inner >= gpu.warp // 4 or not gpu.local_memory
    return length <= 32 or (coalesces and (length <= 128 or outer * inner >= gpu.saturation // 8))


def _suits_groups(gpu: Gpu, softmax: Softmax) -> bool:
    outer, length, inner = softmax_group.sizes(softmax)
    return length <= 256 * gpu.max_threads or outer * inner >= gpu.cores


@gpu_strategy("relu")
def relu_strategy(workload: Relu, target: Target) -> OpStrategy:
    """A relu that is not fused keeps whichever layout it is given."""
    strategy = OpStrategy()
    strategy.add_implementation(relu.compute, relu.schedule, "relu.vector", layout=ANY)
    return strategy


@gpu_strategy("resize")
def resize_strategy(workload: Resize, target: Target) -> OpStrategy:
    """Channels may stay blocked unless they are resized themselves."""
    strategy = OpStrategy()
    layout = ANY if len(workload.shape) == 4 and 1 not in workload.axes else PLAIN
    strategy.add_implementation(
        resize.compute, resize.schedule, "resize.gather", layout=layout, tables=resize.tables
    )
    return strategy


@gpu_strategy("pool2d")
def pool2d_strategy(workload: Pool2D, target: Target) -> OpStrategy:
    """Pooling runs on blocked channels."""
    strategy = OpStrategy()
    strategy.add_implementation(pool2d.compute, pool2d.schedule, "pool2d.window", layout=BLOCKED)
    return strategy


@gpu_strategy("dense", multiplies=True)
def dense_strategy(workload: Dense, target: Target) -> OpStrategy | None:
    """Dense layers use the convolutions' product."""
    if is_open(workload.weight_shape):
        return None
    strategy = OpStrategy()
    strategy.add_implementation(
        dense.compute, dense.schedule, "dense.packed", pack=dense.pack, fuses=ALL_STEPS
    )
    return strategy
