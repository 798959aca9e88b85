"""Converters for TFLite's operators. One that is in no table here is refused by name."""

from tvm_ext.frontends.tflite.ops import elementwise, indexing, layers, recurrent, windows
from tvm_ext.frontends.tflite.ops.folding import FOLDED, fold
from tvm_ext.frontends.tflite.ops.operator import Converter, Operator

__all__ = ["ACCEPTED", "BIASES", "CONVERTERS", "FOLDED", "QUANTIZED", "Operator", "fold"]

CONVERTERS: dict[str, Converter] = {
    **elementwise.CONVERTERS,
    **indexing.CONVERTERS,
    **layers.CONVERTERS,
    **recurrent.CONVERTERS,
    **windows.CONVERTERS,
}

# fmt: off
#: TVM's converters take these.
_LEFT_TO_TVM = frozenset({
    "ASSIGN_VARIABLE", "BITCAST", "BROADCAST_ARGS", "BROADCAST_TO",
    "CALL_ONCE", "COMPLEX_ABS", "CONCATENATION", "CONV_3D", "DENSIFY",
    "DEPTH_TO_SPACE", "DILATE", "FAKE_QUANT", "FILL", "IF", "IMAG", "L2_POOL_2D",
    "PACK", "RANK", "READ_VARIABLE", "REAL",
    "SHAPE", "SPACE_TO_DEPTH", "SPLIT", "STABLEHLO_COMPOSITE",
    "STABLEHLO_PAD", "TRANSPOSE", "UNPACK", "VAR_HANDLE", "WHILE",
})
ACCEPTED = frozenset({*CONVERTERS, *_LEFT_TO_TVM})

#: Quantized, each of these is its float self between a dequantize and a quantize.
QUANTIZED = frozenset({
    *{*layers.CONVERTERS, *windows.CONVERTERS} - {"CONV_3D_TRANSPOSE", "RFFT2D"},
    "ABS", "ADD", "ARG_MAX", "ARG_MIN", "BATCH_MATMUL",
    "BROADCAST_TO", "CONCATENATION", "DEPTH_TO_SPACE",
    "DETECTION_POSTPROCESS", "DIV", "ELU", "EMBEDDING_LOOKUP", "EQUAL", "EXP",
    "GATHER", "GATHER_ND", "GELU", "GREATER", "GREATER_EQUAL", "HARD_SWISH",
    "L2_NORMALIZATION", "LEAKY_RELU", "LESS", "LESS_EQUAL", "LOG", "LOG_SOFTMAX", "LOGISTIC",
    "MAXIMUM", "MEAN", "MINIMUM", "MIRROR_PAD", "MUL", "NOT_EQUAL", "PACK", "REDUCE_MAX",
    "REDUCE_MIN", "REDUCE_PROD", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "REVERSE_V2",
    "RSQRT", "SELECT", "SELECT_V2", "SHAPE", "SLICE",
    "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQRT", "SQUARED_DIFFERENCE", "STRIDED_SLICE",
    "SUB", "SUM", "TANH", "TILE", "TOPK_V2", "TRANSPOSE", "UNIDIRECTIONAL_SEQUENCE_LSTM", "UNPACK",
})
# fmt: on

#: For each bias of an operator, the two inputs whose products it is added to.
BIASES = {
    **{name: {2: (0, 1)} for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")},
    "TRANSPOSE_CONV": {3: (1, 2)},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {12 + gate: (0, 1 + gate) for gate in range(4)},
}
