"""The CPU strategies of softmax, relu, resize, pooling and dense, and the generic schedule."""

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels.layouts import ANY, BLOCKED, PLAIN
from tvm_ext.kernels.registry import (
    Fallback,
    OpStrategy,
    register_fallback,
    register_strategy,
    takes_open_sizes,
)
from tvm_ext.schedules.cpu import (
    dense,
    generic,
    paired,
    paired_tiling,
    pool2d,
    relu,
    resize,
    softmax_columns,
    softmax_rows,
    written,
)
from tvm_ext.strategies.half_storage import also_in_halves
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads import Conv2D, Dense, Pool2D, Relu, Resize, Softmax
from tvm_ext.workloads.epilogue import ALL_STEPS

register_fallback("llvm", Fallback(generic.is_schedulable, generic.schedule))


@register_strategy("softmax", "cpu")
@also_in_halves("softmax")
@takes_open_sizes
def softmax_strategy(workload: Softmax, target: Target) -> OpStrategy:
    """Vectors along the axis where it is contiguous, and otherwise across it."""
    strategy = OpStrategy()
    strategy.add_implementation(
        softmax_columns.compute, softmax_columns.schedule, "softmax.columns", 10
    )
    if softmax_rows.applies(targets.hardware(target), workload):
        strategy.add_implementation(softmax_rows.compute, softmax_rows.schedule, "softmax.rows", 15)
    return strategy


@register_strategy("relu", "cpu")
@also_in_halves("relu")
@takes_open_sizes
def relu_strategy(workload: Relu, target: Target) -> OpStrategy:
    """A relu that is not fused keeps whichever layout it is given."""
    strategy = OpStrategy()
    strategy.add_implementation(relu.compute, relu.schedule, "relu.vector", 10, layout=ANY)
    return strategy


@register_strategy("resize", "cpu")
@also_in_halves("resize")
@takes_open_sizes
def resize_strategy(workload: Resize, target: Target) -> OpStrategy:
    """Channels may stay blocked unless they are resized themselves."""
    strategy = OpStrategy()
    layout = ANY if len(workload.shape) == 4 and 1 not in workload.axes else PLAIN
    strategy.add_implementation(
        resize.compute, resize.schedule, "resize.separable", 10, layout=layout, tables=resize.tables
    )
    return strategy


@register_strategy("pool2d", "cpu")
@also_in_halves("pool2d")
@takes_open_sizes
def pool2d_strategy(workload: Pool2D, target: Target) -> OpStrategy | None:
    """Pooling runs on blocked channels."""
    if is_open(workload.shape[1]):
        return None
    strategy = OpStrategy()
    strategy.add_implementation(
        pool2d.compute, pool2d.schedule, "pool2d.separable", 10, layout=BLOCKED
    )
    return strategy


@register_strategy("dense", "cpu")
@also_in_halves("dense", multiplies=True)
@takes_open_sizes
def dense_strategy(workload: Dense, target: Target) -> OpStrategy | None:
    """Dense layers use packed weights and the convolutions' register tile."""
    if is_open(workload.weight_shape):
        return None
    strategy = OpStrategy()
    strategy.add_implementation(
        dense.compute, dense.schedule, "dense.packed", 10, pack=dense.pack, fuses=ALL_STEPS
    )
    offer_paired(strategy, workload, target)
    return strategy


def offer_paired(strategy: OpStrategy, layer: Conv2D | Dense, target: Target) -> None:
    """Add Winograd's inner product for the tuner to try.

    It is never a default: it loses an infinity, and its extra instructions cost more than they
    save on a core that another thread shares.
    """
    if targets.allows_winograd(target) and paired_tiling.applies(targets.hardware(target), layer):
        strategy.add_implementation(
            paired.compute,
            written.schedule,
            f"{layer.op}.paired",
            5,
            layout=PLAIN if isinstance(layer, Dense) else BLOCKED,
            pack=paired.pack,
            fuses=ALL_STEPS,
        )
