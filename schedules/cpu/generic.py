"""A threaded, vectorised schedule for any PrimFunc that has no template of its own."""

import contextlib
import math
from collections.abc import Callable, Sequence

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm_ffi import structural_walk

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering.tir import find, substitute, uses
from tvm_ext.schedules import inlining
from tvm_ext.schedules.cpu import loops
from tvm_ext.support import sizes
from tvm_ext.support.relax_utils import op_name

_MAX_UNROLL = 96
_VECTOR_DTYPES = {"float32", "float64", "int8", "uint8", "int16", "int32", "int64"}
#: TVM makes vectors of these, and then has no code for them.
_SCALAR_CALLS = {"tirx.sinh", "tirx.cosh"}


def is_schedulable(func: tirx.PrimFunc) -> bool:
    """Whether `func` is made of blocks under serial loops of known length, as TE leaves them."""
    if not isinstance(func.body, s_tir.SBlockRealize) or func.attrs.get("tirx.is_scheduled"):
        return False
    plain = [func.body.block.name_hint == "root"]  # One extern stage is the root itself.

    def note(loop: tirx.For) -> None:
        untouched = loop.kind == tirx.ForKind.SERIAL and not loop.annotations
        is_fixed = isinstance(loop.extent, tirx.IntImm)
        plain.append(untouched and (loop.extent.value > 0 if is_fixed else is_named(loop.extent)))

    def is_named(extent: tirx.Expr) -> bool:
        return sizes.current.get() is not None and not any(uses(extent, x.loop_var) for x in nest)

    nest = find(func.body, tirx.For)

    def note_bindings(realize: s_tir.SBlockRealize) -> None:
        plain.extend(isinstance(value, tirx.Var | tirx.IntImm) for value in realize.iter_values)

    structural_walk(func.body, [(tirx.For, note), (s_tir.SBlockRealize, note_bindings)])
    return len(plain) > 1 and all(plain)


def schedule(cfg: Config, workload: None, sch: s_tir.Schedule) -> None:
    """Inline what is cheap to inline, then thread and vectorise each block that is left."""
    inlining.inline(sch, _worth_inlining)
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        with contextlib.suppress(s_tir.ScheduleError):
            _schedule_block(sch, cfg.hardware, block)


def _kinds(sch: s_tir.Schedule, block: SBlockRV) -> list[int]:
    return [axis.iter_type for axis in sch.get(block).iter_vars]


def _size(sch: s_tir.Schedule, block: SBlockRV) -> int:
    return math.prod(loops.planned(sch, loop) for loop in sch.get_loops(block))


def _worth_inlining(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    """A consumer with many more iterations would repeat the block's work."""
    consumers = sch.get_consumers(block)
    repeats = sum(_size(sch, consumer) for consumer in consumers) / _size(sch, block)
    elementwise = set(_kinds(sch, block)) <= {tirx.IterVar.DataPar}
    copy = isinstance(getattr(sch.get(block).body, "value", None), tvm.ir.TensorLoad)
    return elementwise and bool(consumers) and (repeats <= 4 or (copy and repeats <= 64))


def _schedule_block(sch: s_tir.Schedule, cpu: Cpu, block: SBlockRV) -> None:
    own, kinds = sch.get_loops(block), _kinds(sch, block)
    if len(own) != len(kinds) or len(sch.get_child_blocks(own[0]) if own else ()) != 1:
        return
    if not set(kinds) <= {tirx.IterVar.DataPar, tirx.IterVar.CommReduce}:
        return
    work = 2 * _size(sch, block) / cpu.lanes
    spatial = [loop for loop, kind in zip(own, kinds, strict=True) if kind == tirx.IterVar.DataPar]
    reduction = [
        loop for loop, kind in zip(own, kinds, strict=True) if kind != tirx.IterVar.DataPar
    ]
    long = [loop for loop in spatial if loops.planned(sch, loop) > 1]
    if not long:
        return
    units = [loop for loop in spatial if loops.planned(sch, loop) == 1]
    *outer, last = long
    width, run_lanes = _innermost(sch, cpu, block, last)
    channel = _unblocked(sch, cpu, block, own)
    if len(spatial) == 5 and loops.planned(sch, spatial[4]) == cpu.lanes and len(outer) > 1:
        outer = _rows_first(sch, cpu, outer, row=spatial[2])
    vectors, lane = sch.split(last, [None, width])
    within = []
    if channel and any(map(channel.same_as, outer)):
        # Otherwise each channel would fetch its whole block of planes again.
        blocks, *within = sch.split(channel, [None, min(cpu.lanes, loops.extent(sch, channel))])
        outer = [blocks if each.same_as(channel) else each for each in outer]
    sch.reorder(*units, *outer, vectors, *within, *reduction, lane)
    run_lanes(lane)
    # Fused loops cost divisions, so take only as many as it takes to share the work evenly.
    candidates, count = [*outer, vectors], 1
    while count < len(candidates) and not _shares_evenly(sch, cpu, candidates[:count], own[0]):
        count += 1
    loops.spread(sch, candidates[:count], work)
    if reduction:
        sch.decompose_reduction(block, reduction[0])


def _unblocked(
    sch: s_tir.Schedule, cpu: Cpu, block: SBlockRV, own: Sequence[LoopRV]
) -> LoopRV | None:
    """The loop whose steps read a blocked tensor's lanes, if there is one."""
    stmt, simplify = sch.get(block), tvm.sym.Analyzer().simplify
    origin = {axis.var: axis.dom.min for axis in stmt.iter_vars}
    for load in find(stmt.body, tvm.ir.TensorLoad):
        if len(load.indices) != 5 or getattr(load.source.ty.shape[4], "value", 0) != cpu.lanes:
            continue
        for axis, loop in zip(stmt.iter_vars, own, strict=True):
            step = substitute(load, origin | {axis.var: axis.dom.min + 1}).indices
            is_next = [getattr(simplify(each), "value", None) for each in step] == [0, 0, 0, 0, 1]
            if is_next and not loops.is_open(sch, loop) and loops.extent(sch, loop) > 1:
                return loop
    return None


def _shares_evenly(sch: s_tir.Schedule, cpu: Cpu, fused: list[LoopRV], batch: LoopRV) -> bool:
    tasks = math.prod(loops.extent(sch, loop) for loop in fused if not loops.is_open(sch, loop))
    # An open batch is often 1. An open axis after it is long whenever threads matter.
    if any(loops.is_open(sch, loop) and not loop.same_as(batch) for loop in fused):
        return True
    return tasks % cpu.cores == 0 or tasks >= 8 * cpu.cores


def _rows_first(sch: s_tir.Schedule, cpu: Cpu, outer: list[LoopRV], row: LoopRV) -> list[LoopRV]:
    """Convolutions give each core a stretch of rows; keeping to it finds them in its L2."""
    found = [row.same_as(loop) for loop in outer]
    if loops.is_open(sch, row) or loops.extent(sch, row) % cpu.cores or not any(found):
        return outer
    stretch, rest = sch.split(row, [cpu.cores, None])
    at = found.index(True)
    return [stretch, *outer[:at], rest, *outer[at + 1 :]]


def _innermost(
    sch: s_tir.Schedule, cpu: Cpu, block: SBlockRV, loop: LoopRV
) -> tuple[int, Callable[[LoopRV], None]]:
    """How many iterations of the last long loop run as one, and the primitive that does it."""
    stmt, length = sch.get(block), loops.planned(sch, loop)
    dtypes = _VECTOR_DTYPES | ({"float16"} if "fullfp16" in cpu.features else set())
    if len(stmt.writes) != 1 or str(stmt.writes[0].source.ty.dtype) not in dtypes:
        return 1, sch.unroll
    calls = find(stmt.body, tvm.ir.Call)
    if _SCALAR_CALLS.intersection(map(op_name, calls)):
        return 1, sch.unroll
    if set(_kinds(sch, block)) == {tirx.IterVar.DataPar} and all(map(_is_branch, calls)):
        # In a shuffle of data, unrolling turns branches and remainders into constants, and LLVM
        # then makes vectors of the loads and stores that are adjacent.
        var = [axis.var for axis in stmt.iter_vars if getattr(axis.dom.extent, "value", 0) != 1][-1]
        remainders = [each for each in find(stmt.body, tirx.FloorMod) if each.a.same_as(var)]
        period = math.lcm(*(getattr(each.b, "value", 1) for each in remainders))
        if (
            length <= _MAX_UNROLL
            and not loops.is_open(sch, loop)
            and any(uses(call.args[0], var) for call in calls)
        ):
            return length, sch.unroll
        if 1 < period < cpu.lanes and length % period == 0:
            return period, sch.unroll
    return min(cpu.lanes, length), sch.vectorize


def _is_branch(call: tvm.ir.Call) -> bool:
    return op_name(call).endswith("if_then_else")
