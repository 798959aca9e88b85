"""Quantized operators, ONNX's and ONNX Runtime's: dequantize, compute in float32, quantize."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx
from tvm import relax

from tvm_ext.frontends.onnx_ops import layers, windows
from tvm_ext.frontends.onnx_ops.node import Converter, Node
from tvm_ext.ops.quantization import Quantization
from tvm_ext.ops.tensors import cast, dims, dtype_of

_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32")


def quantize(node: Node) -> relax.Expr | None:
    declared = node.attr("output_dtype") or onnx.TensorProto.UINT8
    default = str(onnx.helper.tensor_dtype_to_np_dtype(declared))
    dtype = default if node.input(2) is None else dtype_of(node.inputs[2])
    if node.attr("block_size") or dtype not in _INTEGERS or dtype_of(node.data) != "float32":
        return None
    return _parameters(node, 1, node.attr("axis", 1)).quantize(node.data, dtype)


def dequantize(node: Node) -> relax.Expr | None:
    plain = dtype_of(node.data) in _INTEGERS and dtype_of(node.inputs[1]) == "float32"
    if node.attr("block_size") or node.attr("output_dtype", 0) > 1 or not plain:
        return None
    return _real(node, 0, node.attr("axis", 1))


def conv(node: Node) -> relax.Expr:
    operands = [_real(node, 0), _real(node, 3, axis=0), _bias(node, 8)]
    return _quantized(node, windows.conv(replace(node, inputs=operands)), 6)


def conv_integer(node: Node) -> relax.Expr:
    """In int32, since float32 cannot hold every sum exactly."""
    operands = []
    for number in (0, 1):
        operand, zero = cast(node.inputs[number], "int32"), node.input(number + 2)
        if zero is not None:
            per_filter = [-1] + [1] * (len(dims(node.data)) - 1)
            operand = relax.op.subtract(operand, relax.op.reshape(cast(zero, "int32"), per_filter))
        operands.append(node.builder.normalize(operand))
    return windows.conv(replace(node, inputs=operands))


def matmul(node: Node) -> relax.Expr:
    return _quantized(node, relax.op.matmul(_real(node, 0, -2), _real(node, 3, -1)), 6)


def gemm(node: Node) -> relax.Expr:
    weight = _real(node, 3, axis=0 if node.attr("transB") else 1)
    bias = _bias(node, 6, node.attr("alpha", 1.0))
    result = layers.gemm(replace(node, inputs=[_real(node, 0), weight, bias]))
    return result if node.input(7) is None else _quantized(node, result, 7)


def concat(node: Node) -> relax.Expr:
    parts = [_real(node, number) for number in range(2, len(node.inputs), 3)]
    return _quantized(node, relax.op.concat(parts, node.attr("axis")), 0)


def _binary(operator: Callable[..., relax.Expr]) -> Converter:
    return lambda node: _quantized(node, operator(_real(node, 0), _real(node, 3)), 6)


def _unary(convert: Converter) -> Converter:
    def on_reals(node: Node) -> relax.Expr:
        data, rank = _real(node, 0), len(dims(node.data))
        if not node.attr("channels_last"):
            return _quantized(node, convert(replace(node, inputs=[data])), 3)
        data = node.emit(relax.op.permute_dims(data, [0, rank - 1, *range(1, rank - 1)]))
        result = convert(replace(node, inputs=[data]))
        return _quantized(node, relax.op.permute_dims(result, [0, *range(2, rank), 1]), 3)

    return on_reals


def _softmax(node: Node) -> relax.Expr:
    axis = node.attr("axis", -1)
    plain = onnx.helper.make_node("Softmax", [], [], axis=axis)
    return layers.softmax(replace(node, proto=plain, opset=node.attr("opset", 13)))


def _parameters(node: Node, first: int, axis: int = 0) -> Quantization:
    """The scale in input `first` and the zero point after it."""
    return Quantization(node.constant(first), node.constant(first + 1, np.zeros(())), axis)


def _real(node: Node, number: int, axis: int = 0) -> relax.Expr:
    real = _parameters(node, number + 1, axis).dequantize(node.inputs[number])
    return node.builder.normalize(real)


def _bias(node: Node, number: int, factor: float = 1.0) -> relax.Expr | None:
    """An int32 bias, whose scale is the product of the two operands' scales."""
    if node.input(number) is None:
        return None
    scale = node.constant(1) * node.constant(4) * factor
    real = Quantization(scale, np.zeros(()), -1).dequantize(node.inputs[number])
    return node.builder.normalize(real)


def _quantized(node: Node, real: relax.Expr, first: int) -> relax.Expr:
    zero = node.input(first + 1)
    dtype = dtype_of(node.data if zero is None else zero)
    return _parameters(node, first).quantize(node.builder.normalize(real), dtype)


CONVERTERS: dict[str, Converter] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantize,
    "QGemm": gemm,
    "QLinearAdd": _binary(relax.op.add),
    "QLinearAveragePool": _unary(windows.average_pool),
    "QLinearConcat": concat,
    "QLinearConv": conv,
    "QLinearGlobalAveragePool": _unary(
        lambda node: relax.op.mean(node.data, list(range(2, len(dims(node.data)))), keepdims=True)
    ),
    "QLinearLeakyRelu": _unary(
        lambda node: relax.op.nn.leakyrelu(node.data, node.attr("alpha", 0.01))
    ),
    "QLinearMatMul": matmul,
    "QLinearMul": _binary(relax.op.multiply),
    "QLinearSigmoid": _unary(lambda node: relax.op.sigmoid(node.data)),
    "QLinearSoftmax": _unary(_softmax),
    "QuantizeLinear": quantize,
}
