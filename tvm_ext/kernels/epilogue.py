"""The arithmetic of a workload's epilogue, for a template to apply to its result."""

from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from tvm_ext.support.scalar import clip, relu
from tvm_ext.workloads.epilogue import TENSOR_STEPS, Epilogue, Step


def _real(value: float) -> Any:
    return tirx.const(value, "float32")


def apply_step(step: Step, x: Any, operand: Any = None) -> Any:
    """One step of `x`, given the matching element of the step's operand."""
    match step.kind:
        case "bias" | "residual":
            return x + operand
        case "scale":
            return x * operand
        case "relu":
            return relu(x)
        case "clip":
            return clip(x, *step.params)
        case "leaky_relu":
            return tirx.Select(x < _real(0), x * _real(step.params[0]), x)
        case "prelu":
            return tirx.Select(x < _real(0), x * operand, x)
        case "sigmoid":
            return tirx.sigmoid(x)
        case "silu":
            return x * tirx.sigmoid(x)
        case "hard_swish":
            return x * clip(x * _real(1 / 6) + _real(0.5), 0, 1)
    raise ValueError(f"unknown step {step.kind}")


def apply(
    epilogue: Epilogue, x: Any, operands: Sequence[te.Tensor], at: Sequence[Any], channel: Any
) -> Any:
    """The epilogue of `x`, which is the output's element `at`, in the given `channel`."""
    remaining = iter(operands)
    for step in epilogue:
        operand = None
        if step.takes_operand:
            operand = next(remaining)(*(at if step.kind in TENSOR_STEPS else [channel]))
        x = apply_step(step, x, operand)
    return x
