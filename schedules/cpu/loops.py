"""Small scheduling steps that most CPU templates share."""

import math
from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.lowering import hints
from tvm_ext.support import sizes

#: Below this many vector operations, waking the other cores takes longer than the work.
MIN_PARALLEL_WORK = 4000
#: A loop of open length is planned as one of this many iterations.
_MANY = 127


def extent(sch: s_tir.Schedule, loop: LoopRV) -> int:
    """The number of iterations of `loop`."""
    return sizes.whole(sch.get(loop).extent)


def is_open(sch: s_tir.Schedule, loop: LoopRV) -> bool:
    return not isinstance(sch.get(loop).extent, tirx.IntImm)


def planned(sch: s_tir.Schedule, loop: LoopRV) -> int:
    """Its number of iterations, or for a loop of open length a guess."""
    return _MANY if is_open(sch, loop) else extent(sch, loop)


def planned_work(work: int) -> int:
    """What decides on threads. For open sizes it is generous: a small call loses little by them."""
    return sizes.typical(work, 4)


def whole_tiles(size: int, step: int) -> int:
    """The length of a stage that covers `size` in steps. Its reads must be safe anywhere."""
    return hints.ENDLESS if sizes.is_open(size) else -(-size // step) * step


def spread(sch: s_tir.Schedule, loops: Sequence[LoopRV], work: float) -> LoopRV:
    """Fuse `loops`, and share them among the cores if `work` vector operations repay that.

    Returns the loop within which a task's work lies.
    """
    if any(is_open(sch, each) for each in loops):
        hints.share(sch, loops if work >= MIN_PARALLEL_WORK else ())
        return loops[-1]
    fused = sch.fuse(*loops) if len(loops) > 1 else loops[0]
    if work >= MIN_PARALLEL_WORK and extent(sch, fused) > 1:
        sch.parallel(fused)
    return fused


def last_pass(sch: s_tir.Schedule, stage: str, work: float) -> None:
    """Schedule a stage that makes a blocked image of the kernel's own, once that is complete."""
    image, block, *_, lane = sch.get_loops(stage)
    sch.vectorize(lane)
    spread(sch, [image, block], work)


def in_stretches(
    sch: s_tir.Schedule, cpu: Cpu, block: LoopRV, row: LoopRV, band_rows: int
) -> tuple[list[LoopRV], LoopRV]:
    """Tasks of a block by a band, so ordered that each core has one stretch of rows.

    Returns their loops, and that over the rows of a band.
    """
    if is_open(sch, row):
        band, row = sch.split(row, [None, band_rows])
        tasks = [band, block]
    else:
        stretches = math.gcd(extent(sch, row) // band_rows, cpu.cores)
        stretch, band, row = sch.split(row, [stretches, None, band_rows])
        tasks = [stretch, block, band]
    sch.reorder(*tasks)
    return tasks, row


def vectorize(sch: s_tir.Schedule, cpu: Cpu, loop: LoopRV) -> LoopRV:
    """Run `loop` a vector at a time. Returns the loop over the vectors."""
    outer, lane = sch.split(loop, [None, min(cpu.lanes, planned(sch, loop))])
    sch.vectorize(lane)
    return outer


def place(sch: s_tir.Schedule, block: SBlockRV | str, loop: LoopRV) -> list[LoopRV]:
    """Compute `block` inside `loop`. Returns its own loops, one for each of its axes."""
    sch.compute_at(block, loop, preserve_unit_loops=True)
    axes = len(sch.get(sch.get_sblock(block) if isinstance(block, str) else block).iter_vars)
    return list(sch.get_loops(block))[-axes:]


def waves(tasks: int, cpu: Cpu) -> int:
    """How many tasks the busiest core gets: TVM deals them out in equal shares."""
    return -(-tasks // cpu.cores)
