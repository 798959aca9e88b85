"""ONNX's element types. Those that kernels cannot hold are widened in constants, or refused."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from tvm_ext.frontends import limits
from tvm_ext.support.errors import Error

_INTEGERS = [f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)]
PLAIN = frozenset(
    getattr(TensorProto, name)
    for name in ("BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", *_INTEGERS)
)


def name_of(kind: int) -> str:
    return str(TensorProto.DataType.Name(kind)).lower()


def dtype(kind: int) -> str:
    """The NumPy name of a type that kernels can hold."""
    if kind not in PLAIN:
        raise Error(
            f"tensors of {name_of(kind)} are not supported.", "Export it with a wider type."
        )
    return str(onnx.helper.tensor_dtype_to_np_dtype(kind))


def kind_of(name: str) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)))


def integer_range(kind: int) -> tuple[str, int, int]:
    """For an integer type of any width: the type that holds it, and its two limits."""
    sign, found, bits = name_of(kind).partition("int")
    if not found:
        raise Error(f"quantizing to {name_of(kind)} is not supported.", "Quantize to integers.")
    low = 0 if sign else -(2 ** (int(bits) - 1))
    return f"{sign}int{max(int(bits), 8)}", low, low + 2 ** int(bits) - 1


def array(tensor: TensorProto | onnx.SparseTensorProto) -> np.ndarray:
    """A stored tensor, dense, and with 4-bit and 8-bit floats and small integers widened."""
    if isinstance(tensor, onnx.SparseTensorProto):
        limits.check_tensor(f"Tensor {tensor.values.name!r}", tensor.dims)
        values, indices = array(tensor.values), array(tensor.indices)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, tensor.dims)
        dense = np.zeros(math.prod(tensor.dims), values.dtype)
        dense[flat] = values
        return dense.reshape(tuple(tensor.dims))
    name = name_of(tensor.data_type)
    if tensor.data_type in PLAIN:
        return onnx.numpy_helper.to_array(tensor)
    if "int" not in name and "float" not in name:
        raise Error(f"Tensor {tensor.name!r} holds {name} values, which are not supported.")
    wide = integer_range(tensor.data_type)[0] if "int" in name else "float32"
    return onnx.numpy_helper.to_array(tensor).astype(wide)
