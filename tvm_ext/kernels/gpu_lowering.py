"""Turns a scheduled GPU PrimFunc into plain loops, as `lowering` does for a CPU."""

from collections.abc import Sequence

import tvm
from tvm import s_tir, tirx

from tvm_ext.kernels.lowering import called_with, halves, has_open_sizes, open_launches


def lower(func: tirx.PrimFunc, shapes: Sequence[tuple[int, ...]] | None = None) -> tirx.PrimFunc:
    """`func` without blocks. With `shapes`, callers pass its arguments under those instead."""
    host = open_launches.Host(func) if has_open_sizes(func) else None
    steps = [
        s_tir.transform.CanonicalizeLoop(),
        s_tir.transform.LowerCrossThreadReduction(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        # A tile shrinks to its registers only once the divisions in its indices have cancelled.
        s_tir.transform.StmtSimplify(),
        open_launches.compacted if host else s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.InjectSoftwarePipeline(),
        # On the indices as the pipeline leaves them, `tirx.build` divides by zero.
        s_tir.transform.StmtSimplify(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.prim_func_pass(lambda low, *_: halves.rewrite(low), opt_level=0),
        # Unrolling before TVM vectorises settles every choice that depends on a place in a tile.
        tirx.transform.UnrollLoop(),
        tirx.transform.ConvertSSA(),
    ]
    func = host.hiding(func) if host else func
    mod = tvm.IRModule({"main": func.without_attr("global_symbol")})
    for step in steps:
        mod = step(mod)
    func = called_with(mod["main"], shapes) if shapes else mod["main"]
    return host.finished(func) if host else func
