"""Small scheduling steps that most CPU templates share."""

from collections.abc import Sequence

from tvm import s_tir
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tvm_ext.hardware.cpus import Cpu

#: Below this many vector operations, waking the other cores takes longer than the work.
MIN_PARALLEL_WORK = 4000


def extent(sch: s_tir.Schedule, loop: LoopRV) -> int:
    """The number of iterations of `loop`."""
    return int(sch.get(loop).extent)


def spread(sch: s_tir.Schedule, loops: Sequence[LoopRV], work: float) -> LoopRV:
    """Fuse `loops`, and share them among the cores if `work` vector operations repay that."""
    fused = sch.fuse(*loops) if len(loops) > 1 else loops[0]
    if work >= MIN_PARALLEL_WORK and extent(sch, fused) > 1:
        sch.parallel(fused)
    return fused


def vectorize(sch: s_tir.Schedule, cpu: Cpu, loop: LoopRV) -> LoopRV:
    """Run `loop` a vector at a time. Returns the loop over the vectors."""
    outer, lane = sch.split(loop, [None, min(cpu.lanes, extent(sch, loop))])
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
