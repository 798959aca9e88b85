"""The register tile on NEON: one load brings four channels of a pixel, which `fmla` indexes."""

from typing import Any

from tvm import s_tir

from tvm_ext.hardware.cpus import Cpu

#: Whether to prefetch inputs. On an in-order core each request would take an `fmla`'s slot.
LOOKS_AHEAD = False


def unroll(cpu: Cpu, pixels: int, blocks: int) -> int:
    """One iteration uses each lane of the pixels' registers once."""
    return cpu.lanes


def fits(cpu: Cpu, pixels: int, blocks: int) -> bool:
    """Whether the accumulators leave a register for each pixel and for a row of weights."""
    # ARMv7 can index the lanes of its first eight registers only, which 4 x 2 just satisfies.
    return pixels * blocks + pixels + blocks + 1 <= cpu.registers


def step_cost(cpu: Cpu, pixels: int, blocks: int) -> float:
    """One step of the reduction, in `fmla` issue slots."""
    # In-order cores cannot overlap a 128-bit load with an fmla, so every load is counted.
    return max(pixels * blocks, 8) + pixels / cpu.lanes + blocks


def memory_cost(cpu: Cpu) -> float:
    """Streaming one vector from memory while every core does, in `fmla` issue slots."""
    # A board has one narrow channel, which a single core can fill.
    return min(5.0 * cpu.cores, 20.0)


def load_pixels(sch: s_tir.Schedule, block: Any, loop: Any, steps: int) -> None:
    """Load `steps` channels of each pixel as one vector, in each iteration of `loop`."""
    if steps < 2:
        return
    sums = sch.get(block)
    others = (sums.writes[0].source.name, "weight", "operand")
    pixels = [read.source.name.startswith(others) for read in sums.reads].index(False)
    staged = sch.cache_read(block, pixels, "global")
    sch.compute_at(staged, loop, preserve_unit_loops=True)
    *outer, lane = sch.get_loops(staged)[len(sch.get_loops(block)) - 4 :]
    for pixel in outer:
        sch.unroll(pixel)
    sch.vectorize(lane)
