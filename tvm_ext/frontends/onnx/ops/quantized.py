"""Quantized operators, ONNX's and ONNX Runtime's: dequantize, the float layer, quantize."""

import operator
from dataclasses import replace
from typing import cast

import onnx
from tvm import relax

from tvm_ext.frontends.onnx.ops import dtypes, elementwise, layers, windows
from tvm_ext.frontends.onnx.ops.node import Converter, Node
from tvm_ext.ops import arithmetic, reductions
from tvm_ext.ops.array import Array, concat, constant, where
from tvm_ext.ops.quantization import Quantization
from tvm_ext.support.errors import Error


def quantized_kind(node: Node) -> int:
    """The ONNX type of a QuantizeLinear's result."""
    if (zero := node.optional(2)) is None:
        return int(node.attr("output_dtype") or onnx.TensorProto.UINT8)
    return node.narrow.get(node.proto.input[2]) or dtypes.kind_of(zero.dtype)


def quantize(node: Node) -> Array:
    dtype, low, high = dtypes.integer_range(quantized_kind(node))
    x, parameters = node.array(), _parameters(node, node.proto.output[0], 1, node.attr("axis", 1))
    return parameters.quantize(x.astype("float32"), dtype, (low, high))


def dequantize(node: Node) -> Array:
    kind = node.attr("output_dtype")
    return _real(node, 0, node.attr("axis", 1)).astype(
        dtypes.dtype(kind) if kind else node.array(1).dtype
    )


def dynamic_quantize(node: Node) -> list[Array]:
    x = node.array()
    low = reductions.smallest(x, range(x.rank)).minimum(0)
    span = reductions.largest(x, range(x.rank)).maximum(0) - low
    scale = where(span > 0, span / 255, 1)
    zero = Quantization(scale, constant(0)).quantize(-low, "uint8")
    return [Quantization(scale, zero).quantize(x, "uint8"), scale, zero]


def conv(node: Node) -> Array:
    if node.attr("channels_last"):
        raise Error("its channels_last is not supported.")
    operands = _with(node, _real(node, 0), _real(node, 3, axis=0), _bias(node, 8))
    return _quantized(node, Array(windows.conv(operands)), 6)


def _centred(node: Node, number: int, axis: int) -> Array:
    """An operand less its zero point, in int32, since float32 cannot hold every sum exactly."""
    x, zero = node.array(number).astype("int32"), node.optional(number + 2)
    if zero is None:
        return x
    zero = (
        zero.reshape() if zero.size == 1 else zero.along(axis, x.rank) if zero.rank == 1 else zero
    )
    return x - zero.astype("int32")


def conv_integer(node: Node) -> relax.Expr:
    return windows.conv(_with(node, _centred(node, 0, 0), _centred(node, 1, 0)))


def matmul_integer(node: Node) -> Array:
    product = _centred(node, 0, -2) @ _centred(node, 1, -1)
    unsigned = all(each.dtype == "uint16" for each in node.arrays)
    return product.astype("uint32") if unsigned else product


def matmul(node: Node) -> Array:
    return _quantized(node, _real(node, 0, -2) @ _real(node, 3, -1), 6)


def gemm(node: Node) -> Array:
    weight = _real(node, 3, axis=0 if node.attr("transB") else 1)
    bias = _bias(node, 6, node.attr("alpha", 1.0))
    result = layers.gemm(_with(node, _real(node, 0), weight, bias))
    return result if node.input(7) is None else _quantized(node, result, 7)


def join(node: Node) -> Array:
    parts = [_real(node, number) for number in range(2, len(node.inputs), 3)]
    return _quantized(node, concat(parts, node.attr("axis")), 0)


def _binary(function: elementwise.Binary) -> Converter:
    return lambda node: _quantized(node, function(_real(node, 0), _real(node, 3)), 6)


def _unary(convert: Converter) -> Converter:
    """`convert` must give one `Array`."""

    def on_reals(node: Node) -> Array:
        axis = -1 if node.attr("channels_last") else None
        x = _real(node, 0)
        result = cast(Array, convert(_with(node, x if axis is None else x.moveaxis(axis, 1))))
        return _quantized(node, result if axis is None else result.moveaxis(1, axis), 3)

    return on_reals


def _softmax(node: Node) -> Array:
    plain = onnx.helper.make_node("Softmax", [], [], axis=node.attr("axis", -1))
    return Array(layers.softmax(replace(node, proto=plain, opset=node.attr("opset", 13))))


def _with(node: Node, *operands: Array | None) -> Node:
    return replace(node, inputs=[each and each.expr for each in operands])


def _parameters(node: Node, name: str, first: int, axis: int = 0) -> Quantization:
    """Those of the tensor `name`: the scale in input `first`, and the zero point after it."""
    zero = node.optional(first + 1) or constant(0)
    return Quantization(node.array(first), zero, axis, node.attr("block_size", 0), name=name)


def _real(node: Node, number: int, axis: int = 0) -> Array:
    return _parameters(node, node.proto.input[number], number + 1, axis).dequantize(
        node.array(number)
    )


def _bias(node: Node, number: int, factor: float = 1.0) -> Array | None:
    """An int32 bias, whose scale is the product of the two operands' scales."""
    if (bias := node.optional(number)) is None:
        return None
    return Quantization(node.array(1) * node.array(4) * factor, constant(0), -1).dequantize(bias)


def _quantized(node: Node, real: Array, first: int) -> Array:
    dtype = (node.optional(first + 1) or node.array()).dtype
    return _parameters(node, node.proto.output[0], first).quantize(real, dtype)


_OF_ONNX_RUNTIME: dict[str, Converter] = {
    "MatMulInteger16": matmul_integer,
    "QGemm": gemm,
    "QLinearAdd": _binary(operator.add),
    "QLinearAveragePool": _unary(lambda node: Array(windows.average_pool(node))),
    "QLinearConcat": join,
    "QLinearGlobalAveragePool": _unary(windows.FUNCTIONS["GlobalAveragePool"]),
    "QLinearLeakyRelu": _unary(elementwise.FUNCTIONS["LeakyRelu"]),
    "QLinearMul": _binary(operator.mul),
    "QLinearSigmoid": _unary(lambda node: arithmetic.sigmoid(node.array())),
    "QLinearSoftmax": _unary(_softmax),
}
CONVERTERS: dict[str, Converter] = {
    **{f"com.microsoft.{name}": convert for name, convert in _OF_ONNX_RUNTIME.items()},
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": dynamic_quantize,
    "MatMulInteger": matmul_integer,
    "QLinearConv": conv,
    "QLinearMatMul": matmul,
    "QuantizeLinear": quantize,
}
