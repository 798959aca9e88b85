"""How a converter is called.

A converter is a function of the operator's first argument, and of those others that it names as
the ATen schema does. Tensors arrive as `Array`s. It may also name `result`. Any argument that it
leaves out must have its default, so none is ever ignored.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from tvm import relax, tirx

from tvm_ext.frontends.torch import symbols
from tvm_ext.ops import arithmetic
from tvm_ext.ops.array import Array, compute, constant
from tvm_ext.support.errors import Error

Converted: TypeAlias = "Array | relax.Expr | Sequence[Array | relax.Expr]"
Converter = Callable[..., Converted]
#: A value in PyTorch's own terms.
Traced: TypeAlias = "torch.Tensor | torch.SymInt | float | Sequence[torch.Tensor]"

# fmt: off
#: These say how a result is stored or differentiated, or give its type, which `Result` knows.
_HARMLESS = frozenset({
    "cudnn_enabled", "device", "dtype", "half_to_float", "implicit", "layout", "memory_format",
    "momentum", "non_blocking", "out_int32", "padding_idx", "pin_memory", "scale_grad_by_freq",
    "sparse", "sparse_grad",
})
#: The arguments of an elementwise operator that PyTorch brings to one type.
_OPERANDS = ("self", "other", "exponent", "min", "max")
# fmt: on


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if not re.fullmatch(r"bool|b?float(16|32|64)|u?int(8|16|32|64)", name):
        raise Error(f"tensors of {name} are not supported.")
    return name


def working_type(dtype: str) -> str:
    """The type in which PyTorch computes a result of `dtype`."""
    return {"float16": "float32", "bfloat16": "float32", "bool": "uint8"}.get(dtype, dtype)


@dataclass(frozen=True)
class Result:
    """What PyTorch's tracing found out about a call."""

    node: torch.fx.Node

    @property
    def _first(self) -> torch.Tensor:
        value = self.node.meta["val"]
        return value[0] if isinstance(value, list | tuple) else value

    @property
    def dtype(self) -> str:
        return dtype_name(self._first.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(symbols.size_of, self._first.shape))

    def is_used(self, number: int) -> bool:
        """Whether the model reads this one of several outputs."""
        return any(user.args[1:] == (number,) for user in self.node.users)

    def traced(self, number: int) -> Traced:
        """An argument as it was traced: a fake tensor, or a number."""
        given = self.node.args[number]
        return given.meta["val"] if isinstance(given, torch.fx.Node) else given


@dataclass(frozen=True)
class Rule:
    """A converter, and what is done to its arguments first.

    - "operands": elementwise operands, numbers too, take the type in which the result is computed.
    - "compared": both take the type in which they are compared.
    - "computed": the first argument takes the result's working type, and half floats are widened.
    - "widened": half floats are widened.
    """

    convert: Converter
    prepares: str = ""

    def __call__(self, arguments: Mapping[str, object], result: Result) -> Converted:
        wanted = inspect.signature(self.convert).parameters
        for parameter in result.node.target._schema.arguments[1:]:
            given = arguments[parameter.name]
            unusual = isinstance(given, Array) or given != parameter.default_value
            if unusual and parameter.name not in wanted and parameter.name not in _HARMLESS:
                raise Error(f"its argument {parameter.name} is not supported.", "Leave it out.")
        first, *others = self._prepared(arguments, result).items()
        named = {name: value for name, value in [*others, ("result", result)] if name in wanted}
        return self.convert(first[1], **named)

    def _prepared(self, arguments: Mapping[str, object], result: Result) -> dict[str, object]:
        if not self.prepares:
            return dict(arguments)
        dtype = result.dtype
        if self.prepares == "compared":
            dtype = dtype_name(torch.result_type(result.traced(0), result.traced(1)))

        def prepared(position: int, name: str, value: object) -> object:
            is_operand = self.prepares in ("operands", "compared") and name in _OPERANDS
            if value is not None and (is_operand or (self.prepares != "widened" and not position)):
                # A number keeps its digits in half-float arithmetic, but not in a comparison.
                rounds = isinstance(value, Array) or self.prepares == "compared"
                typed = as_array(value, dtype if rounds else working_type(dtype))
                return typed.astype(working_type(dtype))
            return value.widened() if isinstance(value, Array) else value

        return {
            name: prepared(at, name, value) for at, (name, value) in enumerate(arguments.items())
        }


def as_array(value: Array | float | tirx.Expr, dtype: str) -> Array:
    """A tensor, a number or a symbolic size, in `dtype`."""
    if isinstance(value, int | float):
        return constant(0, dtype).like(value)
    if not isinstance(value, Array):
        value = compute("size", (), lambda _, size: size, value)
    return arithmetic.cast(value, dtype)


def rules(prepares: str, converters: Mapping[str, Converter]) -> dict[str, Rule]:
    return {name: Rule(convert, prepares) for name, convert in converters.items()}
