"""The register tile on NEON: one load brings four channels of a pixel, which `fmla` indexes."""

import functools
import itertools
from dataclasses import replace

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.lowering import hints
from tvm_ext.kernels.lowering.neon.products import REGISTERS
from tvm_ext.kernels.lowering.tir import find, uses
from tvm_ext.schedules.microkernel import FLOAT16, FLOAT32, Microkernel, Tile, pack_panels

_IN_ORDER = dict.fromkeys(("cortex-a35", "cortex-a53"), hints.LIKE_A53)
_IN_ORDER |= dict.fromkeys(("cortex-a55", "cortex-a510", "cortex-a520"), hints.LIKE_A55)


def offered(cpu: Cpu) -> list[Microkernel]:
    """Those that `cpu` can run, the best first."""
    return [_float32(cpu), *[_float16(cpu)] * ("fullfp16" in cpu.features)]


def _float16(cpu: Cpu) -> Microkernel:
    """The same tile on eight lanes. ARMv8.2 cannot add products of halves to floats.

    A run of n steps is off by about 2e-4 * sqrt(n / 2) of a typical sum, and ending one takes
    seven instructions for each accumulator.
    """
    own = _float32(replace(cpu, registers=REGISTERS))
    return replace(own, types=FLOAT16, run=32, registers=REGISTERS)


def _float32(cpu: Cpu) -> Microkernel:
    # ARMv7 multiplies and adds apart. Steps end with a chunk, so a longer iteration takes two.
    instruction, chunks = ("fmla", 2) if cpu.arch == "aarch64" else ("vmul", 1)
    return Microkernel(
        instruction=instruction,
        types=FLOAT32,
        fits=functools.partial(_fits, cpu),
        pack=functools.partial(pack_panels, lanes=cpu.lanes),
        step_cost=functools.partial(_step_cost, cpu),
        # A board has one narrow channel, which a single core can fill.
        memory_cost=min(5.0 * cpu.cores, 20.0),
        # One iteration uses each lane of the pixels' registers once.
        unroll=lambda tile: cpu.lanes,
        chunks=chunks,
        load_pixels=_load_pixels,
        # On an in-order core each request would take an `fmla`'s slot.
        free_prefetch=False,
        pipeline=_IN_ORDER.get(cpu.mcpu, hints.OUT_OF_ORDER) if cpu.arch == "aarch64" else "",
        may_widen=cpu.registers < REGISTERS,
    )


def _fits(cpu: Cpu, tile: Tile) -> bool:
    """Whether the accumulators leave a register for each pixel and for a row of weights."""
    # ARMv7 can index the lanes of its first eight registers only, which 4 x 2 just satisfies.
    return tile.pixels * tile.blocks + tile.pixels + tile.blocks + 1 <= cpu.registers


def _step_cost(cpu: Cpu, tile: Tile) -> float:
    # In-order cores cannot overlap a 128-bit load with an fmla, so every load is counted.
    return max(tile.pixels * tile.blocks, 8) + tile.pixels / cpu.lanes + tile.blocks


def _load_pixels(sch: s_tir.Schedule, block: SBlockRV, loop: LoopRV, steps: int) -> None:
    """Load `steps` channels of each pixel as one vector, in each iteration of `loop`."""
    if steps < 2:
        return
    sums = sch.get(block)
    # The sums, the weights and a bias differ from lane to lane. A pixel is the same in all.
    out_lane = sums.body.indices[-1]
    by_lane = [any(uses(axis.min, out_lane) for axis in read.region) for read in sums.reads]
    pixels = by_lane.index(False)
    clamps = (each for axis in sums.reads[pixels].region for each in find(axis.min, tirx.Min))
    if all(isinstance(each.b, tirx.IntImm) for each in clamps):
        staged = sch.cache_read(block, pixels, "global")
    else:  # A copy up to an open size would have no fixed length, so each pixel has its own.
        region = sums.reads[pixels].region
        used = [any(uses(axis.min, each.var) for axis in region) for each in sums.iter_vars]
        own = tirx.IndexMap.from_func(
            lambda *at: list(itertools.compress(at, used)), len(used), index_dtype="int32"
        )
        staged = sch.reindex_cache_read(block, pixels, "global", own)
    sch.compute_at(staged, loop, preserve_unit_loops=True)
    *outer, lane = sch.get_loops(staged)[len(sch.get_loops(block)) - 4 :]
    for pixel in outer:
        sch.unroll(pixel)
    if isinstance(sch.get(lane).extent, tirx.IntImm):  # TVM cannot always count a group's lanes.
        sch.vectorize(lane)
