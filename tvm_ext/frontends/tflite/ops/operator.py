"""A TFLite operator as a converter sees it, and the reading of tensors from the flatbuffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from tvm import relax

from tvm_ext.ops import arithmetic
from tvm_ext.ops.array import Array, constant
from tvm_ext.ops.quantization import Quantization, bad_scale
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import NotStatic, value_of
from tvm_ext.support.errors import Error
from tvm_ext.workloads.quantized import BYTES

_NUMBERS: tuple[str, ...] = (
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "BOOL",
)
_NUMBERS += ("UINT8", "UINT16", "UINT32", "UINT64")
_DTYPES = {getattr(tflite.TensorType, name): name.lower() for name in _NUMBERS}


@dataclass(frozen=True)
class Operator:
    """An operator with its inputs converted; quantized ones arrive as real numbers."""

    builder: relax.BlockBuilder
    graph: tflite.SubGraph
    proto: tflite.Operator
    inputs: Sequence[relax.Expr | None]

    @property
    def data(self) -> relax.Expr:
        """The first input."""
        return self.inputs[0]

    def input(self, number: int) -> relax.Expr | None:
        """An optional input."""
        return self.inputs[number] if number < len(self.inputs) else None

    def array(self, number: int = 0) -> Array:
        if (given := self.input(number)) is None:
            raise Error(f"its input {number} is missing.")
        return Array(given)

    def optional(self, number: int) -> Array | None:
        """An input, unless it is omitted or empty."""
        given = None if self.input(number) is None else self.array(number)
        return None if given is None or given.is_empty else given

    @property
    def arrays(self) -> list[Array]:
        """All the inputs."""
        return [self.array(number) for number in range(len(self.inputs))]

    def grid(self, number: int) -> tuple[float, int, str] | None:
        """The scale, zero point and type of an input that is quantized."""
        tensor = self.graph.Tensors(self.proto.Inputs(number))
        if (found := quantization(tensor)) is None:
            return None
        return found.scale.known().item(), found.zero.known().item(), str(tensor_dtype(tensor))

    def dtype(self, number: int = 0) -> str:
        """The declared type of an output."""
        if (name := tensor_dtype(self.graph.Tensors(self.proto.Outputs(number)))) is None:
            raise Error("its output has a type that is not supported.")
        return name

    def constant(self, number: int) -> np.ndarray:
        given = self.inputs[number]
        value = given.array if isinstance(given, Sizes) else value_of(given)
        if value is None:
            raise NotStatic
        return value

    def options(self, kind: type) -> Any:
        """The operator's options as a `kind`, or None where the file omits them."""
        return options_of(self.proto, kind)

    def declared_output(self) -> tflite.Tensor:
        return self.graph.Tensors(self.proto.Outputs(0))


# Returns an `Array` or an expression, or a list of them. To leave the operator to TVM's own
# converter, it returns None.
Converter = Callable[[Operator], Array | relax.Expr | Sequence[Array | relax.Expr] | None]


def options_of(proto: tflite.Operator, kind: type) -> Any:
    table = proto.BuiltinOptions()
    if table is None:
        return None
    options = kind()
    options.Init(table.Bytes, table.Pos)
    return options


def inputs_of(proto: tflite.Operator | tflite.SubGraph) -> list[int]:
    return [proto.Inputs(at) for at in range(proto.InputsLength())]


def outputs_of(proto: tflite.Operator | tflite.SubGraph) -> list[int]:
    return [proto.Outputs(at) for at in range(proto.OutputsLength())]


def needed(graph: tflite.SubGraph, tensors: Sequence[int]) -> list[int]:
    """The operators that lead to these tensors, and those without a result, which set variables."""
    wanted, found = set(tensors), []
    for at in reversed(range(graph.OperatorsLength())):
        proto = graph.Operators(at)
        if wanted.intersection(outputs_of(proto)) or not proto.OutputsLength():
            found.append(at)
            wanted.update(inputs_of(proto))
    return found[::-1]


def tensor_name(graph: tflite.SubGraph, index: int) -> str:
    """A tensor's name; for one that has none, the name that TVM gives it."""
    name = graph.Tensors(index).Name()
    return f"tvmgen_tensor_{index}" if name is None else name.decode()


def tensor_shape(tensor: tflite.Tensor) -> list[int]:
    return [tensor.Shape(axis) for axis in range(tensor.ShapeLength())]


def tensor_dtype(tensor: tflite.Tensor) -> str | None:
    """The NumPy name of a tensor's type, if it holds plain numbers."""
    return _DTYPES.get(tensor.Type())


def stored_value(model: tflite.Model, tensor: tflite.Tensor) -> np.ndarray | None:
    """The array of a dense constant."""
    buffer, dtype = model.Buffers(tensor.Buffer()), tensor_dtype(tensor)
    if dtype is None or tensor.Sparsity() is not None:
        return None
    if tensor.IsVariable():  # A recurrent layer's state, as it is at the start.
        return np.zeros(tensor_shape(tensor), dtype)
    if buffer.Offset() > 1:
        # A large model keeps its weights after the flatbuffer, which cannot pass 2 GiB.
        content = np.frombuffer(model._tab.Bytes, np.uint8, buffer.Size(), buffer.Offset())
    elif buffer.DataLength():
        content = buffer.DataAsNumpy()
    elif 0 in tensor_shape(tensor):
        return np.zeros(tensor_shape(tensor), dtype)
    else:
        return None
    return content.view(dtype).reshape(tensor_shape(tensor))


def is_quantized(tensor: tflite.Tensor) -> bool:
    parameters = tensor.Quantization()
    has_scale = parameters and parameters.ScaleLength() and parameters.ScaleAsNumpy().any()
    return "int" in (tensor_dtype(tensor) or "") and bool(has_scale)


def quantization(tensor: tflite.Tensor) -> Quantization | None:
    if not is_quantized(tensor):
        return None
    parameters = tensor.Quantization()
    zero = parameters.ZeroPointAsNumpy() if parameters.ZeroPointLength() else np.zeros(())
    scale = constant(parameters.ScaleAsNumpy())
    name = (tensor.Name() or b"").decode(errors="replace")
    return Quantization(scale, constant(zero), parameters.QuantizedDimension(), name=name)


def check_scales(tensors: Sequence[tflite.Tensor]) -> None:
    """A scale of 0 marks plain integers, unless they are bytes beside quantized ones."""
    for tensor in tensors if any(map(is_quantized, tensors)) else ():
        parameters = tensor.Quantization()
        is_stated = parameters and parameters.ScaleLength() and tensor_dtype(tensor) in BYTES
        if is_stated and not is_quantized(tensor):
            raise bad_scale((tensor.Name() or b"").decode(errors="replace"), 0)


def activated(value: "Array | relax.Expr", code: int) -> Array:
    """`value` after a fused activation."""
    x, kinds = value if isinstance(value, Array) else Array(value), tflite.ActivationFunctionType
    match code:
        case kinds.NONE:
            return x
        case kinds.RELU:
            return arithmetic.relu(x)
        case kinds.RELU6:
            return arithmetic.clip(x, 0, 6)
        case kinds.RELU_N1_TO_1:
            return arithmetic.clip(x, -1, 1)
        case kinds.TANH:
            return arithmetic.tanh(x)
    raise Error(f"its fused activation {code} is not supported.")
