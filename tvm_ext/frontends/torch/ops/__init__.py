"""Converters for PyTorch's operators. Others are decomposed into these, or refused by name."""

import weakref
from collections.abc import Collection

import torch
from torch.export import ExportedProgram

from tvm_ext.frontends.torch.ops import (
    elementwise,
    movement,
    quantized,
    recurrent,
    reductions,
    stand_ins,
    windows,
)
from tvm_ext.frontends.torch.ops.call import Rule
from tvm_ext.support.errors import Error

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **movement.RULES,
    **quantized.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **windows.RULES,
}

# Their decompositions are index arithmetic and `where`, which would be slow or unchecked.
_KEPT_WHOLE = (
    "upsample",
    "max_unpool",
    "_pad",
    "grid_sampler_",
    "one_hot",
    "prelu",
    "silu",
    "leaky_relu",
    "linalg_vector_norm",
    # For an input that is not contiguous, these would repeat the weights for each of the batch.
    "linear",
    "matmul",
    *(f"{name}.input" for name in recurrent.RULES),
)
#: Their decompositions differ from PyTorch's own kernels. So they are folded, or else refused.
_MISDECOMPOSED = ("linspace.",)

# fmt: off
#: TVM's converters take these: control flow, assertions, and arithmetic on symbolic sizes.
LEFT_TO_TVM = frozenset({
    "_assert_async.default", "_assert_async.msg", "add", "arange.start_step", "cond", "eq",
    "floordiv", "ge", "getitem", "gt", "le", "lt", "mod", "mul", "ne", "neg", "sub", "sym_size.int",
})
# fmt: on

_decomposed: weakref.WeakSet[ExportedProgram] = weakref.WeakSet()


def rule_for(target: torch.fx.node.Target) -> Rule | None:
    """That of a graph node's target."""
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return RULES.get(
        target._schema.name.removeprefix("aten::").removeprefix(f"{stand_ins.NAMESPACE}::")
    )


def decomposed(program: ExportedProgram, kept: Collection[str] = ()) -> ExportedProgram:
    """`program` in operators that have rules, as far as PyTorch can. Those named `kept` stay."""
    tensors = [*program.state_dict.values(), *program.constants.values()]
    # PyTorch cannot decompose a program with sparse weights.
    is_sparse = any(getattr(each, "layout", torch.strided) != torch.strided for each in tensors)
    if is_sparse or program in _decomposed:
        return program
    table = torch.export.default_decompositions()
    for operator in list(table.keys()):
        whole = rule_for(operator) and any(part in operator.__name__ for part in _KEPT_WHOLE)
        if whole or operator.__name__ in kept or operator.__name__.startswith(_MISDECOMPOSED):
            table.pop(operator)
    # With open sizes, TVM's converters take the originals.
    for operator, twin in stand_ins.TWINS.items():
        if not program.range_constraints and operator.__name__ not in kept:
            table[operator] = twin
    try:
        _decomposed.add(result := program.run_decompositions(table))
    except Exception as error:  # PyTorch traces the program again.
        reason = str(error).strip().partition("\n")[0][:300]
        raise Error(
            f"PyTorch cannot decompose the model: {reason}", "Export it to ONNX."
        ) from error
    return result
