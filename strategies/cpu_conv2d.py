"""Which convolution templates apply on a CPU, and which is expected to be fastest."""

import functools

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.layouts import BLOCKED, PLAIN
from tvm_ext.kernels.registry import OpStrategy, never_declines, register_strategy, takes_open_sizes
from tvm_ext.schedules.cpu import conv2d_chain as fused
from tvm_ext.schedules.cpu import conv2d_depthwise as depthwise
from tvm_ext.schedules.cpu import conv2d_direct as direct
from tvm_ext.schedules.cpu import conv2d_pointwise as pointwise
from tvm_ext.schedules.cpu import conv2d_transposed as transposed
from tvm_ext.schedules.cpu import conv2d_widened as widened
from tvm_ext.schedules.cpu import direct_tiling, padding
from tvm_ext.schedules.cpu.conv2d_dilated import Dilated
from tvm_ext.schedules.cpu.conv2d_phases import ByPhases
from tvm_ext.schedules.cpu.conv2d_winograd import Winograd
from tvm_ext.schedules.winograd import Strided, Transform
from tvm_ext.strategies import tolerances
from tvm_ext.strategies.cpu import offer_paired
from tvm_ext.strategies.half_storage import also_in_halves
from tvm_ext.workloads import Chain, Conv2D, GatedConv2D
from tvm_ext.workloads.epilogue import ALL_STEPS

#: Up to this many channels an input is an image, which blocking would mostly fill with padding.
_IMAGE_CHANNELS = 4

_WINOGRADS: dict[str, Winograd | ByPhases | Dilated] = {
    **{
        f"conv2d.winograd_f{outputs}x{taps}": Winograd(Transform(outputs, taps))
        for outputs, taps in ((2, 3), (4, 3), (6, 3), (2, 5), (4, 5), (2, 7))
    },
    **{f"conv2d.winograd_f{outputs}x3s2": Winograd(Strided(outputs)) for outputs in (3, 4)},
    **{
        f"conv2d.winograd_dilated_f{outputs}x3": Dilated(Winograd(Transform(outputs, 3)))
        for outputs in (2, 4, 6)
    },
    **{
        f"conv2d.winograd_phases_f{outputs}x{taps}": ByPhases(Winograd(Transform(outputs, taps)))
        for outputs, taps in ((6, 3), (5, 4))
    },
}


@register_strategy("conv2d", "cpu")
@also_in_halves("conv2d", multiplies=True)
@never_declines
@takes_open_sizes
def conv2d(conv: Conv2D, target: Target) -> OpStrategy:
    """Every template that can compute `conv`."""
    cpu, strategy = targets.hardware(target), OpStrategy()
    add = functools.partial(strategy.add_implementation, layout=BLOCKED, fuses=ALL_STEPS)
    if conv.transposed:
        compute, schedule = transposed.compute_spread, transposed.schedule_spread
        add(compute, schedule, "conv2d.transposed_spread", 10, pack=transposed.pack_spread)
        # A zero weight, like Winograd, lets a NaN reach an output that does not depend on it.
        exact_enough = transposed.has_even_phases(conv) or targets.allows_winograd(target)
        if direct.applies(cpu, conv) and conv.dilation == (1, 1) and exact_enough:
            compute, schedule = transposed.compute_phases, transposed.schedule_phases
            add(compute, schedule, "conv2d.transposed", 15, pack=transposed.pack_phases)
        return strategy

    if depthwise.is_depthwise(conv):
        add(depthwise.compute, depthwise.schedule, "conv2d.depthwise", 16, pack=depthwise.pack)
    elif conv.groups > 1:
        add(depthwise.compute, depthwise.schedule, "conv2d.grouped", 9, pack=depthwise.pack)
    in_place = pointwise.applies(cpu, conv) and pointwise.is_better_in_place(cpu, conv)
    if direct.applies(cpu, conv):
        add(
            direct.compute,
            direct.schedule,
            "conv2d.direct",
            15 if in_place else 10,
            pack=direct.pack,
        )
    if widened.applies(cpu, conv):
        plevel = 10 if widened.beats_gathering(cpu, conv) else 5
        add(widened.compute, widened.schedule, "conv2d.widened", plevel, pack=widened.pack)
    if pointwise.applies(cpu, conv):
        # Blocking a whole image would take longer than reading the pixels that a stride leaves.
        plevel = 12 if conv.in_channels <= _IMAGE_CHANNELS and conv.strides != (1, 1) else 15
        plevel = 10 if in_place else plevel
        add(pointwise.compute, pointwise.schedule, "conv2d.pointwise", plevel, pack=pointwise.pack)
        offer_paired(strategy, conv, target)
    if conv.in_channels <= _IMAGE_CHANNELS and conv.groups == 1:
        first = functools.partial(add, layout=PLAIN, out_layout=BLOCKED)
        first(
            direct.compute, direct.schedule, "conv2d.first_layer", 14, pack=direct.pack_first_layer
        )
    if targets.allows_winograd(target):
        fastest = _fastest_winograd(cpu, conv)
        for name, winograd in _WINOGRADS.items():
            if winograd.applies(cpu, conv):
                is_first = isinstance(winograd, ByPhases)
                plevel = (15 if is_first else 13) if name == fastest else 5
                add(
                    winograd.compute,
                    winograd.schedule,
                    name,
                    plevel,
                    layout=PLAIN if is_first else BLOCKED,
                    out_layout=BLOCKED,
                    pack=winograd.pack,
                    tolerance=tolerances.WINOGRAD,
                )
    return strategy


@functools.lru_cache(maxsize=1024)
def _fastest_winograd(cpu: Cpu, conv: Conv2D) -> str | None:
    """The transform that the cost model prefers, if it prefers one to the direct algorithm."""
    costs: dict[str | None, float] = {
        name: winograd.least_cost(cpu, conv)
        for name, winograd in _WINOGRADS.items()
        if winograd.applies(cpu, conv)
    }
    if not costs:
        return None
    live = padding.trimmed(conv)
    costs[None] = direct_tiling.expected_cost(cpu, live, direct_tiling.best_tiling(cpu, live))
    return min(costs, key=costs.__getitem__)


@register_strategy("gated_conv2d", "cpu")
@also_in_halves("gated_conv2d", multiplies=True)
@takes_open_sizes
def gated_conv2d(conv: GatedConv2D, target: Target) -> OpStrategy | None:
    """Where it declines, the gate stays a pass of its own."""
    if not pointwise.applies(targets.hardware(target), conv):
        return None
    strategy = OpStrategy()
    add = functools.partial(strategy.add_implementation, layout=BLOCKED, fuses=ALL_STEPS)
    add(pointwise.compute, pointwise.schedule, "gated_conv2d.pointwise", 10, pack=pointwise.pack)
    offer_paired(strategy, conv, target)
    return strategy


@register_strategy("conv2d_chain", "cpu")
@also_in_halves("conv2d_chain", multiplies=True)
@takes_open_sizes
def conv2d_chain(chain: Chain[Conv2D], target: Target) -> OpStrategy | None:
    """Offered only if the cost model expects more of it than of any shorter chain, or of none."""
    cpu = targets.hardware(target)
    shorter = [fused.saving(cpu, Chain(links)) for links in (chain.links[:-1], chain.links[1:])]
    if fused.saving(cpu, chain) <= max(0, *shorter):
        return None
    strategy = OpStrategy()
    strategy.add_implementation(
        fused.compute, fused.schedule, "conv2d_chain.bands", 10, layout=BLOCKED, pack=fused.pack
    )
    return strategy
