"""The GPU strategies of matmul, attention, norms and recurrent layers."""

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels.layouts import BLOCKED, CHANNELS_LAST, PLAIN
from tvm_ext.kernels.registry import OpStrategy, register_strategy, takes_open_sizes
from tvm_ext.schedules.cpu.written import schedule
from tvm_ext.schedules.gpu import attention, matmul, norm, recurrent
from tvm_ext.strategies.half_storage import gpu_strategy
from tvm_ext.workloads import Attention, Matmul, Norm, Recurrent
from tvm_ext.workloads.epilogue import ALL_STEPS


@gpu_strategy("matmul")
def matmul_strategy(workload: Matmul, target: Target) -> OpStrategy:
    """Matmul uses the convolutions' product."""
    strategy = OpStrategy()
    strategy.add_implementation(matmul.compute, matmul.schedule, "matmul.tiles", fuses=ALL_STEPS)
    return strategy


@gpu_strategy("attention")
def attention_strategy(workload: Attention, target: Target) -> OpStrategy:
    """Where it declines, the two products and the softmax stay layers of their own."""
    strategy = OpStrategy()
    if attention.applies(targets.gpu(target), workload):
        strategy.add_implementation(attention.compute, schedule, "attention.streaming")
    return strategy


@gpu_strategy("norm")
def norm_strategy(workload: Norm, target: Target) -> OpStrategy:
    """Across channels, it turns blocks into rows on the way."""
    strategy = OpStrategy()
    reads, writes = (BLOCKED, CHANNELS_LAST) if workload.channels else (PLAIN, PLAIN)
    strategy.add_implementation(
        norm.compute, schedule, "norm.rows", layout=reads, out_layout=writes, fuses=ALL_STEPS
    )
    return strategy


@register_strategy("recurrent", targets.GPU_KINDS)
@takes_open_sizes
def recurrent_strategy(workload: Recurrent, target: Target) -> OpStrategy:
    """Its states would be rounded at every step, so it stays in float32."""
    strategy = OpStrategy()
    strategy.add_implementation(recurrent.compute, schedule, "recurrent.steps", pack=recurrent.pack)
    return strategy
