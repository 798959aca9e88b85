"""The arithmetic of a workload's epilogue, for a template to apply to its result."""

from collections.abc import Sequence

from tvm import te, tirx

from tvm_ext.support.scalar import clip, relu
from tvm_ext.workloads.epilogue import KINDS, TENSOR_STEPS, Epilogue, Step

__all__ = ["apply", "apply_step", "clip", "relu"]


def apply_step(step: Step, x: tirx.Expr, operand: tirx.Expr | None = None) -> tirx.Expr:
    """One step of `x`, given the matching element of the step's operand."""
    others = [operand] if step.takes_operand else step.params
    return KINDS[step.kind].arithmetic(tirx.convert(x), *others)


def apply(
    epilogue: Epilogue,
    x: tirx.Expr,
    operands: Sequence[te.Tensor],
    at: Sequence[tirx.Expr],
    channel: tirx.Expr,
) -> tirx.Expr:
    """The epilogue of `x`, which is the output's element `at`, in the given `channel`."""
    remaining = iter(operands)
    for step in epilogue:
        operand = None
        if step.takes_operand:
            operand = next(remaining)(*(at if step.kind in TENSOR_STEPS else [channel]))
        x = apply_step(step, x, operand)
    return x
