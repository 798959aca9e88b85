"""A TFLite operator as a converter sees it, and the reading of tensors from the flatbuffer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite
from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.ops.quantization import Quantization
from tvm_ext.ops.tensors import NotStatic, value_of

_NUMBERS = ("FLOAT16", "FLOAT32", "FLOAT64", "INT8", "INT16", "INT32", "INT64", "UINT8", "BOOL")
_DTYPES = {getattr(tflite.TensorType, name): name.lower() for name in _NUMBERS}


@dataclass(frozen=True)
class Operator:
    """An operator with its inputs converted; quantized ones arrive as real numbers."""

    builder: relax.BlockBuilder
    graph: tflite.SubGraph
    proto: tflite.Operator
    inputs: Sequence[Any]

    @property
    def data(self) -> relax.Expr:
        """The first input."""
        return self.inputs[0]

    def input(self, number: int) -> relax.Expr | None:
        """An optional input."""
        return self.inputs[number] if number < len(self.inputs) else None

    def constant(self, number: int) -> np.ndarray:
        value = value_of(self.inputs[number])
        if value is None:
            raise NotStatic
        return value

    def options(self, kind: Any) -> Any:
        """The operator's options as a `kind`, or None where the file omits them."""
        table = self.proto.BuiltinOptions()
        if table is None:
            return None
        options = kind()
        options.Init(table.Bytes, table.Pos)
        return options

    def declared_output(self) -> tflite.Tensor:
        return self.graph.Tensors(self.proto.Outputs(0))


# Returns the output, or a list of them. To leave the operator to TVM's own converter, it returns
# None.
Converter = Callable[[Operator], Any]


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
    if dtype is None or tensor.Sparsity() is not None or tensor.IsVariable():
        return None
    if buffer.Offset() > 1:
        # A large model keeps its weights after the flatbuffer, which cannot pass 2 GiB.
        content = np.frombuffer(model._tab.Bytes, np.uint8, buffer.Size(), buffer.Offset())
    elif buffer.DataLength():
        content = buffer.DataAsNumpy()
    else:
        return None
    return content.view(dtype).reshape(tensor_shape(tensor))


def quantization(tensor: tflite.Tensor) -> Quantization | None:
    parameters = tensor.Quantization()
    if "int" not in (tensor_dtype(tensor) or "") or not (parameters and parameters.ScaleLength()):
        return None
    if not parameters.ScaleAsNumpy().any():
        return None
    zero = parameters.ZeroPointAsNumpy() if parameters.ZeroPointLength() else np.zeros(())
    return Quantization(parameters.ScaleAsNumpy(), zero, parameters.QuantizedDimension())


def activated(value: relax.Expr, code: int) -> relax.Expr:
    """`value` after a fused activation."""
    kinds = tflite.ActivationFunctionType
    match code:
        case kinds.NONE:
            return value
        case kinds.RELU:
            return relax.op.nn.relu(value)
        case kinds.RELU6:
            return relax.op.clip(value, 0.0, 6.0)
        case kinds.RELU_N1_TO_1:
            return relax.op.clip(value, -1.0, 1.0)
        case kinds.TANH:
            return relax.op.tanh(value)
    raise Error(f"its fused activation {code} is not supported.")
