"""The register tile on x86: each pixel's value is broadcast from memory into one register."""

import functools

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules.microkernel import FLOAT32, Microkernel, Tile, pack_panels

#: Golden Cove and its heirs have a third load port.
_WIDE_LOADS = ("sapphirerapids", "emeraldrapids", "graniterapids")


def offered(cpu: Cpu) -> list[Microkernel]:
    """Those that `cpu` can run, the best first."""
    return [_float32(cpu)]


def _float32(cpu: Cpu) -> Microkernel:
    # SSE has no FMA, so each product needs a register, beside the broadcast's.
    instruction, spare = ("mulps", 2) if cpu.lanes == 4 else ("vfmadd", 1)
    is_wide = cpu.lanes == 16
    step_cost = functools.partial(_step_cost, load=_load_cost(cpu), weight=4.5 if is_wide else 3)
    return Microkernel(
        instruction=instruction,
        types=FLOAT32,
        fits=lambda tile: tile.pixels * tile.blocks + tile.blocks + spare <= cpu.registers,
        pack=functools.partial(pack_panels, lanes=cpu.lanes),
        step_cost=step_cost,
        l1_step_cost=functools.partial(step_cost, in_l1=True) if is_wide else None,
        # One core cannot fill the channels; many must share them.
        memory_cost=min(max(13.0, 3.0 * cpu.cores), 30.0),
        unroll=_unroll,
        chunks=1,
        # A broadcast from memory is one instruction, and the load ports have slots to spare.
        load_pixels=None,
        free_prefetch=True,
    )


def _unroll(tile: Tile) -> int:
    """Enough steps to hide the loop's own instructions."""
    # LLVM overlaps unrolled steps, and would spill a tile that leaves it no register to do so.
    return 1 if tile.pixels * tile.blocks >= 24 else 4


def _load_cost(cpu: Cpu) -> float:
    """An Ice Lake loads little more than one 512-bit register in a cycle, broadcasts included."""
    return 2 if cpu.lanes == 16 and cpu.mcpu not in _WIDE_LOADS else 1.2


def _step_cost(tile: Tile, load: float, weight: float, in_l1: bool = False) -> float:
    pixels, blocks = tile
    # Two FMA pipes of latency 4 need 8 independent accumulators. The weights stream from L2,
    # which brings a vector in `weight` slots.
    busiest = max(pixels * blocks, 8, load * (pixels + blocks), 0 if in_l1 else weight * blocks)
    # Even a hidden load costs a little.
    return busiest + 0.1 * pixels + 0.4 * weight / 3 * blocks
