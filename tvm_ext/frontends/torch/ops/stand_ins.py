"""Twins of PyTorch's recurrent operators, whose tracing takes no longer for a long sequence.

To learn the shape of such an operator's result, PyTorch traces every step. A twin traces one.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch._ops import OpOverload

from tvm_ext.frontends.torch.ops import recurrent

NAMESPACE = "tvm_ext"


def _shapes(original: OpOverload, x: torch.Tensor, *rest: object) -> tuple[torch.Tensor, ...]:
    time = int(bool(rest[-1]))  # The last argument is `batch_first`.
    step, *states = original(x.narrow(time, 0, 1), *rest)
    shape = (*x.shape[:2], step.shape[2])
    # As the original does, it lays out the result with time first.
    sequence = step.new_empty(shape[time], shape[1 - time], shape[2]).transpose(0, time)
    return sequence, *(each.new_empty(each.shape) for each in states)


def _twin(name: str) -> tuple[OpOverload, OpOverload]:
    original, full_name = getattr(torch.ops.aten, name).input, f"{NAMESPACE}::{name}"
    torch.library.define(full_name, "(" + str(original._schema).partition("(")[2])
    torch.library.impl(full_name, "default", original)
    torch.library.register_fake(full_name, functools.partial(_shapes, original))
    return original, getattr(getattr(torch.ops, NAMESPACE), name).default


TWINS = dict(map(_twin, recurrent.RULES))
_BY_FUNCTION = TWINS | {
    getattr(torch, name): twin for name, twin in zip(recurrent.RULES, TWINS.values(), strict=True)
}


class Substituting(torch.overrides.TorchFunctionMode):
    """Within this block, a module calls the twins."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        # A packed sequence has its weights where the others have `has_biases`.
        if function in _BY_FUNCTION and not kwargs and isinstance(args[3], bool):
            return _BY_FUNCTION[function](*args)
        return function(*args, **kwargs or {})
