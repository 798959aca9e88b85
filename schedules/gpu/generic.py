"""A GPU schedule for any PrimFunc that has no template: a kernel for each stage that is kept."""

import math
from collections.abc import Sequence

import tvm
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm_ffi import structural_walk

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.kernels.config import Config
from tvm_ext.schedules import inlining
from tvm_ext.schedules.gpu import work_items
from tvm_ext.support import sizes

#: What a size that is only known at run time counts as.
_UNKNOWN_SIZE = 256
#: A reduction of this length repays the barriers of sharing it within a work-group.
_LONG_REDUCTION = 256


def is_schedulable(func: tirx.PrimFunc) -> bool:
    """Whether `func` is a series of stages that each store one element, as `te.compute` makes."""
    if not isinstance(func.body, s_tir.SBlockRealize) or func.attrs.get("tirx.is_scheduled"):
        return False
    body = func.body.block.body
    return all(map(_is_stage, body.seq if isinstance(body, tirx.SeqStmt) else [body]))


def _is_stage(nest: tirx.Stmt) -> bool:
    depth = 0
    while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL and not nest.annotations:
        nest, depth = nest.body, depth + 1
    if not isinstance(nest, s_tir.SBlockRealize):
        return False
    block = nest.block
    others: list[tirx.Stmt] = []
    structural_walk(block.body, [(kind, others.append) for kind in (tirx.For, tirx.Evaluate)])
    kinds = {axis.iter_type for axis in block.iter_vars}
    stored = {
        var
        for write in block.writes
        for span in write.region
        for var in tirx.analysis.undefined_vars(span.min)
    }
    # Two items must never store to one place.
    apart = all(
        axis.var in stored or axis.iter_type != tirx.IterVar.DataPar or _is_one(axis.dom)
        for axis in block.iter_vars
    )
    simple = all(isinstance(value, tirx.Var | tirx.IntImm) for value in nest.iter_values)
    ordinary = kinds <= {tirx.IterVar.DataPar, tirx.IterVar.CommReduce}
    return not others and apart and simple and ordinary and depth in (0, len(block.iter_vars))


def _is_one(span: tvm.ir.Range) -> bool:
    return isinstance(span.extent, tirx.IntImm) and int(span.extent) == 1


def _size_of(span: tirx.For | tvm.ir.Range) -> int:
    """A named size counts as its typical value."""
    try:
        return int(sizes.typical(sizes.whole(span.extent)))
    except sizes.NotStatic:
        return _UNKNOWN_SIZE


def _size(sch: s_tir.Schedule, loops: Sequence[LoopRV]) -> int:
    return math.prod(_size_of(sch.get(loop)) for loop in loops)


def schedule(cfg: Config, workload: None, sch: s_tir.Schedule) -> None:
    """Inline what is cheap to repeat, then give each element that is left to a work-item."""
    inlining.inline(sch, _worth_inlining)
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        _schedule_stage(sch, work_items.gpu_of(cfg), block)


def _worth_inlining(sch: s_tir.Schedule, block: SBlockRV) -> bool:
    stage, consumers = sch.get(block), sch.get_consumers(block)
    if not consumers or any(axis.iter_type != tirx.IterVar.DataPar for axis in stage.iter_vars):
        return False
    reads = sum(_size(sch, sch.get_loops(consumer)) for consumer in consumers)
    # Arithmetic is cheaper than a launch and a trip through memory.
    copy = isinstance(getattr(stage.body, "value", None), tvm.ir.TensorLoad)
    return copy or reads <= 16 * _size(sch, sch.get_loops(block))


def _schedule_stage(sch: s_tir.Schedule, gpu: Gpu, block: SBlockRV) -> None:
    loops = list(sch.get_loops(block))
    kinds = [axis.iter_type for axis in sch.get(block).iter_vars][: len(loops)]
    spatial = [
        loop for loop, kind in zip(loops, kinds, strict=True) if kind == tirx.IterVar.DataPar
    ]
    summed = [loop for loop, kind in zip(loops, kinds, strict=True) if kind != tirx.IterVar.DataPar]
    if not spatial:
        spatial = [sch.add_unit_loop(loops[0] if loops else block)]
    if summed:
        sch.reorder(*spatial, *summed)
    outputs, single = _size(sch, spatial), len(sch.get(block).writes) == 1
    few = outputs * gpu.warp <= 4 * gpu.saturation
    if single and few and gpu.local_memory and _size(sch, summed) >= _LONG_REDUCTION:
        threads = work_items.powers_of_two(min(gpu.max_threads, _size(sch, summed) // 4))[-1]
        step, item = sch.split(sch.fuse(*summed), [None, threads])
        sch.reorder(item, step)
        sch.bind(sch.fuse(*spatial), "blockIdx.x")
        sch.bind(item, "threadIdx.x")
        return
    threads = work_items.powers_of_two(min(gpu.max_threads, max(gpu.warp, outputs // gpu.cores)))[
        -1
    ]
    if single and not summed and outputs >= 4 * gpu.saturation and _fills_vectors(sch, gpu, block):
        work_items.in_vectors(sch, block, gpu.lanes, threads)
    else:
        work_items.launch(sch, spatial, threads)


def _fills_vectors(sch: s_tir.Schedule, gpu: Gpu, block: SBlockRV) -> bool:
    """Whether it stores floats in order, in rows of whole vectors."""
    stage = sch.get(block)
    store, axes = stage.body, stage.iter_vars
    if not isinstance(store, tirx.BufferStore) or len(store.indices) != len(axes):
        return False
    in_order = all(at.same_as(axis.var) for at, axis in zip(store.indices, axes, strict=True))
    fixed = axes[-1:] if sizes.current.get() else axes
    is_static = all(isinstance(axis.dom.extent, tirx.IntImm) for axis in fixed)
    is_float = str(store.buffer.ty.dtype) in ("float16", "float32")
    return in_order and is_static and is_float and _size_of(axes[-1].dom) % gpu.lanes == 0
