"""The register tile on x86: each pixel's value is broadcast from memory into one register."""

from typing import Any

from tvm import s_tir

from tvm_ext.hardware.cpus import Cpu

#: Whether to prefetch inputs. The load ports have slots to spare.
LOOKS_AHEAD = True


def unroll(cpu: Cpu, pixels: int, blocks: int) -> int:
    """Steps of the reduction in one iteration: enough to hide the loop's own instructions."""
    # LLVM overlaps unrolled steps, and would spill a tile that leaves it no register to do so.
    return 1 if pixels * blocks >= 24 else 4


def fits(cpu: Cpu, pixels: int, blocks: int) -> bool:
    """Whether the accumulators leave room for a row of weights and one broadcast."""
    # SSE has no FMA, so each product needs a register too.
    spare = 2 if cpu.lanes == 4 else 1
    return pixels * blocks + blocks + spare <= cpu.registers


def step_cost(cpu: Cpu, pixels: int, blocks: int) -> float:
    """One step of the reduction, in FMA issue slots."""
    # Two FMA pipes of latency 4 need 8 independent accumulators. Loads issue almost as fast as
    # FMAs, but the weights stream from L2, which brings a vector in three slots.
    busiest = max(pixels * blocks, 8, 1.2 * (pixels + blocks), 3 * blocks)
    # Even a hidden load costs a little.
    return busiest + 0.1 * pixels + 0.4 * blocks


def memory_cost(cpu: Cpu) -> float:
    """Streaming one vector from memory while every core does, in FMA issue slots."""
    # One core cannot fill the channels; many must share them.
    return min(max(13.0, 3.0 * cpu.cores), 30.0)


def load_pixels(sch: s_tir.Schedule, block: Any, loop: Any, steps: int) -> None:
    """Nothing to arrange: a broadcast from memory is one instruction."""
