"""Converters for the TFLite operators that TVM lacks, gets wrong, or hides from our passes."""

from tvm_ext.frontends.tflite_ops import layers, windows
from tvm_ext.frontends.tflite_ops.folding import FOLDED, fold
from tvm_ext.frontends.tflite_ops.operator import Converter, Operator

__all__ = ["CONVERTERS", "FOLDED", "ON_REALS", "WITH_BIAS", "Operator", "fold"]

CONVERTERS: dict[str, Converter] = {**layers.CONVERTERS, **windows.CONVERTERS}

# Quantized, each of these is its float self between a dequantize and a quantize.
# fmt: off
ON_REALS = frozenset({
    *CONVERTERS, "ABS", "ADD", "ARG_MAX", "ARG_MIN", "BATCH_MATMUL", "BATCH_TO_SPACE_ND",
    "CONCATENATION", "DEPTH_TO_SPACE", "DIV", "ELU", "EQUAL", "EXP", "EXPAND_DIMS", "GATHER",
    "GELU", "GREATER", "GREATER_EQUAL", "HARD_SWISH", "LEAKY_RELU", "LESS", "LESS_EQUAL",
    "LOG_SOFTMAX", "LOGISTIC", "MAXIMUM", "MEAN", "MINIMUM", "MIRROR_PAD", "MUL", "NOT_EQUAL",
    "PACK", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "RSQRT",
    "SLICE", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SPLIT", "SPLIT_V", "SQUARED_DIFFERENCE",
    "SQUEEZE", "STRIDED_SLICE", "SUB", "SUM", "TANH", "TILE", "TRANSPOSE", "UNPACK",
})
# fmt: on

# In each of these, the bias follows the data and the weights.
WITH_BIAS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"})
