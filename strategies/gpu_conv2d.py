"""Which convolution templates apply on a GPU, and which is expected to be fastest."""

import functools

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.layouts import BLOCKED, PLAIN
from tvm_ext.kernels.registry import OpStrategy
from tvm_ext.schedules.gpu import conv2d_depthwise as depthwise
from tvm_ext.schedules.gpu import conv2d_direct as direct
from tvm_ext.schedules.gpu import conv2d_transposed as transposed
from tvm_ext.schedules.gpu import gemm_tiling
from tvm_ext.schedules.gpu.conv2d_winograd import Winograd
from tvm_ext.schedules.winograd import Transform
from tvm_ext.strategies import tolerances
from tvm_ext.strategies.half_storage import gpu_strategy
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Conv2D
from tvm_ext.workloads.epilogue import ALL_STEPS

#: Up to this many channels an input is an image, which is read as it arrives.
IMAGE_CHANNELS = 4

_WINOGRADS = {f"conv2d.winograd_f{side}x3": Winograd(Transform(side, 3)) for side in (2, 4)}


@gpu_strategy("conv2d", always=True, multiplies=True)
def conv2d(conv: Conv2D, target: Target) -> OpStrategy:
    """Every template that can compute `conv`."""
    gpu, strategy = targets.hardware(target), OpStrategy()
    add = functools.partial(strategy.add_implementation, layout=BLOCKED, fuses=ALL_STEPS)
    gather = functools.partial(add, depthwise.compute, depthwise.schedule, pack=depthwise.pack)
    if depthwise.is_depthwise(conv):
        gather("conv2d.depthwise", plevel=16)
    elif conv.groups > 1 or conv.transposed:
        gather("conv2d.grouped", plevel=9)
    if conv.transposed:
        if transposed.applies(gpu, conv):
            add(transposed.compute, transposed.schedule, "conv2d.transposed", pack=transposed.pack)
        return strategy

    if direct.applies(gpu, conv):
        name = "conv2d.pointwise" if direct.is_pointwise(conv) else "conv2d.direct"
        add(direct.compute, direct.schedule, name, pack=direct.pack)
    if conv.in_channels <= IMAGE_CHANNELS and conv.groups == 1:
        first = functools.partial(
            add, layout=PLAIN, out_layout=BLOCKED, pack=direct.pack_first_layer
        )
        first(direct.compute, direct.schedule_first_layer, "conv2d.first_layer", plevel=14)
    for name, winograd in _WINOGRADS.items():
        if targets.allows_winograd(target) and winograd.applies(conv):
            plevel = 13 if name == _fastest_winograd(gpu, typical(conv)) else 5
            add(
                winograd.compute,
                winograd.schedule,
                name,
                plevel,
                pack=winograd.pack,
                tolerance=tolerances.WINOGRAD,
            )
    return strategy


@functools.lru_cache(maxsize=1024)
def _fastest_winograd(gpu: Gpu, conv: Conv2D) -> str | None:
    """The transform that the cost model prefers, if it prefers one to the direct algorithm."""
    sizes = direct.gemm_of(gpu, conv)
    costs: dict[str | None, float] = {None: gemm_tiling.least_cost(gpu, sizes)}
    costs |= {name: winograd.cost(gpu, conv) for name, winograd in _WINOGRADS.items()}
    return min(costs, key=costs.__getitem__)
