"""An ONNX node as a converter sees it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import tvm
from tvm import relax

from tvm_ext.ops.array import Array
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import NotStatic, value_of
from tvm_ext.support import sizes
from tvm_ext.support.errors import Error

#: What a name of the graph holds. None is an omitted input or an empty optional.
Value: TypeAlias = "relax.Expr | Sizes | None"


@dataclass(frozen=True)
class Node:
    """A node with its inputs converted. `weights` has the values of those kept as parameters."""

    builder: relax.BlockBuilder
    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Value]
    weights: Mapping[relax.Var, tvm.runtime.Tensor]
    #: The ONNX types of the tensors, by name, that are held in a wider one, such as int4 in int8.
    narrow: Mapping[str, int] = field(default_factory=dict)
    #: For half floats that were worked out in float32, that result.
    unrounded: dict[relax.Var, relax.Var] = field(default_factory=dict)

    @property
    def data(self) -> relax.Expr:
        """The first input."""
        return self.inputs[0]

    def input(self, number: int) -> relax.Expr | None:
        """An optional input."""
        return self.inputs[number] if number < len(self.inputs) else None

    def array(self, number: int = 0) -> Array:
        given = self.input(number)
        if given is None:
            raise Error(f"its input {number} is missing.")
        return Array(given)

    def optional(self, number: int) -> Array | None:
        return None if self.input(number) is None else self.array(number)

    @property
    def arrays(self) -> list[Array]:
        """All the inputs."""
        return [self.array(number) for number in range(len(self.inputs))]

    def constant(self, number: int) -> np.ndarray | None:
        """An input as an array, or None where it is omitted or empty."""
        given = self.input(number)
        if given is None:
            return None
        if isinstance(given, Sizes):
            return given.array
        value = self.weights[given].numpy() if given in self.weights else value_of(given)
        if value is None:
            raise NotStatic
        return value if value.size else None

    def attr(self, name: str, default: object = None) -> Any:
        """Its type is whichever the operator's schema gives it."""
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def choice(self, name: str, *options: str) -> str:
        """An attribute that must be one of `options`, of which the first is the default."""
        value = self.attr(name, options[0])
        if value not in options:
            raise Error(f"its {name} is {value!r}, not one of {', '.join(options)}.")
        return str(value)

    def integers(self, name: str, number: int) -> list[int] | None:
        """A list that old opsets keep in attribute `name`, and new ones in input `number`."""
        values = self.attr(name, self.constant(number))
        return None if values is None else list(map(sizes.whole, np.ravel(values)))

    def integer(self, name: str, number: int, default: int | None = None) -> int:
        """A number that is in attribute `name` or in input `number`."""
        values: Sequence[int | None] = self.integers(name, number) or []
        values = values or [default]
        if len(values) != 1 or values[0] is None:
            raise Error(f"its {name} is not one number.")
        return values[0]

    def wants(self, number: int) -> bool:
        """Whether the model asks for an optional output."""
        return number < len(self.proto.output) and bool(self.proto.output[number])

    def emit(self, value: relax.Expr) -> relax.Var:
        """Bind `value` to a variable named after this node."""
        name = re.sub(r"\W+", "_", self.proto.name, flags=re.ASCII).strip("_")
        return self.builder.emit(value, name)


Converted: TypeAlias = "Array | Value | Sequence[Array | Value]"
# To leave the node to TVM's own converter, it returns None or raises NotStatic.
Converter = Callable[[Node], Converted]
