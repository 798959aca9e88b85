"""The register tile in WebAssembly's SIMD128, which the engine compiles again for the real CPU."""

import functools

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules.microkernel import FLOAT32, Microkernel, Tile, pack_panels


def offered(cpu: Cpu) -> list[Microkernel]:
    """Those that `cpu` can run, the best first."""
    return [_float32(cpu)]


def _float32(cpu: Cpu) -> Microkernel:
    return Microkernel(
        instruction="f32x4.mul",
        types=FLOAT32,
        # There is no FMA, so a product needs a register, beside the pixel's and the weights'.
        fits=lambda tile: tile.pixels * tile.blocks + tile.blocks + 2 <= cpu.registers,
        pack=functools.partial(pack_panels, lanes=cpu.lanes),
        step_cost=_step_cost,
        memory_cost=6.0,
        # Under V8 more steps are no faster, and they make the download larger.
        unroll=lambda tile: 1,
        chunks=1,
        load_pixels=None,
        # The instruction set has none.
        free_prefetch=False,
    )


def _step_cost(tile: Tile) -> float:
    """Each load has its address computed apart, and each iteration tests for an interrupt."""
    return max(tile.pixels * tile.blocks, 6) + 0.5 * (tile.pixels + tile.blocks) + 1
