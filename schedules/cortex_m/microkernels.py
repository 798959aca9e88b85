"""The register tile on a Cortex-M4 or M7. A vector is four of the FPU's scalar registers."""

import functools

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules.microkernel import FLOAT32, Microkernel, pack_panels


def offered(cpu: Cpu) -> list[Microkernel]:
    """Those that `cpu` can run, the best first."""
    return [_float32(cpu)]


def _float32(cpu: Cpu) -> Microkernel:
    return Microkernel(
        instruction="vmul",
        types=FLOAT32,
        # One vector's worth of registers is left for the pixels and the products.
        fits=lambda tile: tile.pixels * tile.blocks + tile.blocks + 2 <= cpu.registers,
        pack=functools.partial(pack_panels, lanes=cpu.lanes),
        # One instruction issues at a time, so every load is counted.
        step_cost=lambda tile: tile.pixels * (tile.blocks + 1 / cpu.lanes) + tile.blocks,
        # Weights come from flash, with its wait states.
        memory_cost=2.0,
        # Flash is scarce, and a step is dozens of instructions already.
        unroll=lambda tile: 1,
        chunks=1,
        load_pixels=None,
        free_prefetch=False,
    )
