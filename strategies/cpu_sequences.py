"""The CPU strategies of matmul, attention, norms and recurrent layers."""

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels.layouts import BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.kernels.registry import OpStrategy, register_strategy, takes_open_sizes
from tvm_ext.schedules.cpu import attention, matmul, norm, recurrent
from tvm_ext.schedules.cpu.written import schedule
from tvm_ext.support.sizes import is_open, typical
from tvm_ext.workloads import Attention, Matmul, Norm, Recurrent
from tvm_ext.workloads.epilogue import ALL_STEPS

#: With no more rows or columns than this, packing costs more than folding each sum's lanes.
_FEW = 3


@register_strategy("matmul", "cpu")
@takes_open_sizes
def matmul_strategy(workload: Matmul, target: Target) -> OpStrategy:
    """Register tiles, or dot products where one side is a few vectors."""
    strategy = OpStrategy()
    strategy.add_implementation(matmul.compute_tiles, schedule, "matmul.tiles", 10, fuses=ALL_STEPS)
    if matmul.suits_dots(targets.cpu(target), workload):
        plevel = 15 if min(typical(workload.sizes[1:])) <= _FEW else 5
        strategy.add_implementation(
            matmul.compute_dots, schedule, "matmul.dots", plevel, fuses=ALL_STEPS
        )
    return strategy


@register_strategy("attention", "cpu")
@takes_open_sizes
def attention_strategy(workload: Attention, target: Target) -> OpStrategy | None:
    """Where it declines, the two products and the softmax stay layers of their own."""
    if not attention.applies(targets.cpu(target), workload):
        return None
    strategy = OpStrategy()
    strategy.add_implementation(attention.compute, schedule, "attention.streaming", 10)
    return strategy


@register_strategy("norm", "cpu")
@takes_open_sizes
def norm_strategy(workload: Norm, target: Target) -> OpStrategy | None:
    """Across channels, it turns blocks into rows on the way."""
    if workload.channels and is_open(workload.shape[1]):
        return None
    strategy = OpStrategy()
    reads, writes = (BLOCKED, CHANNELS_LAST) if workload.channels else (PLAIN, PLAIN)
    strategy.add_implementation(
        norm.compute, schedule, "norm.rows", 10, layout=reads, out_layout=writes, fuses=ALL_STEPS
    )
    return strategy


@register_strategy("recurrent", "cpu")
@takes_open_sizes
def recurrent_strategy(workload: Recurrent, target: Target) -> OpStrategy:
    """One kernel with a loop over time."""
    strategy = OpStrategy()
    strategy.add_implementation(
        recurrent.compute, schedule, "recurrent.steps", 10, pack=recurrent.pack
    )
    return strategy
