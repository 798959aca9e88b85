"""Inlines a function's elementwise stages, as far as their expressions stay small.

An expression is a tree. A stage that reads its input twice, as `x + x` or a clip does, doubles it,
so inlining a whole run of such stages would take exponential time. The run is cut instead.
"""

import contextlib
from collections.abc import Callable

import tvm
from tvm import s_tir, tirx

from tvm_ext.kernels.lowering.tir import find
from tvm_ext.kernels.lowering.vector_math import REPLACEMENTS
from tvm_ext.support.relax_utils import op_name

#: A stage whose expression has grown to more loads than this is stored.
_MAX_LOADS = 16
#: TVM later spells out tanh, integer division and the like, and repeats their operands.
_REPEATS = 3


def inline(
    sch: s_tir.Schedule, is_worth_it: Callable[[s_tir.Schedule, s_tir.schedule.SBlockRV], bool]
) -> None:
    """Inline each block for which `is_worth_it`, unless it has grown too large."""
    blocks = sch.get_child_blocks(sch.get_sblock("root"))
    stages = [sch.get(block) for block in blocks]
    inlined: dict[tirx.Buffer, int] = {}
    for block, stage in zip(blocks, stages, strict=True):
        loads = sum(inlined.get(load.source, 1) for load in find(stage.body, tvm.ir.TensorLoad))
        loads *= _REPEATS if _repeats_operands(stage) else 1
        nests = _has_exp(sch, block) and any(
            _has_exp(sch, each) for each in sch.get_consumers(block)
        )
        if loads <= _MAX_LOADS and not nests and is_worth_it(sch, block):
            # TVM refuses what would be wrong, and the block then runs by itself.
            with contextlib.suppress(s_tir.ScheduleError):
                sch.compute_inline(block)
                inlined[stage.writes[0].source] = max(loads, 1)


def _has_exp(sch: s_tir.Schedule, block: s_tir.schedule.SBlockRV) -> bool:
    """TVM simplifies the arithmetic of one of these within another in exponential time."""
    return any(op_name(call) in REPLACEMENTS for call in find(sch.get(block).body, tvm.ir.Call))


def _repeats_operands(stage: s_tir.SBlock) -> bool:
    calls = [call for call in find(stage.body, tvm.ir.Call) if "if_then_else" not in op_name(call)]
    divisions = find(stage.body, tirx.FloorDiv) + find(stage.body, tirx.FloorMod)
    narrows = any("bfloat" in str(write.source.ty.dtype) for write in stage.writes)
    return narrows or any(find(each, tvm.ir.TensorLoad) for each in calls + divisions)
