"""Converters for ONNX's operators. One that is in no table here is refused by name."""

from collections.abc import Callable
from dataclasses import replace

import onnx
import tvm
from tvm import relax

from tvm_ext.frontends.onnx.ops import (
    elementwise,
    folding,
    indexing,
    layers,
    movement,
    norms,
    open_sizes,
    quantized,
    recurrent,
    reductions,
    resize,
    signals,
    windows,
)
from tvm_ext.frontends.onnx.ops.node import Converted, Converter, Node, Value
from tvm_ext.ops.array import Array
from tvm_ext.ops.size_tensors import Sizes
from tvm_ext.ops.tensors import NotStatic, cast, dtype_of
from tvm_ext.support import size_rules

__all__ = ["ACCEPTED", "EXPANDED", "LATEST_OPSET", "Node", "convert", "name_of"]

#: The newest opset whose node tests have been passed. Later versions of operators are refused.
LATEST_OPSET = 29

_IN_FLOAT32: dict[str, Converter] = {
    **elementwise.FUNCTIONS,
    **layers.FUNCTIONS,
    **norms.FUNCTIONS,
    **recurrent.FUNCTIONS,
    **reductions.FUNCTIONS,
    **signals.FUNCTIONS,
    **windows.FUNCTIONS,
}
CONVERTERS: dict[str, Converter] = {
    "Constant": folding.constant,
    **_IN_FLOAT32,
    **elementwise.CONVERTERS,
    **indexing.CONVERTERS,
    **layers.CONVERTERS,
    **movement.CONVERTERS,
    **norms.CONVERTERS,
    **quantized.CONVERTERS,
    **resize.CONVERTERS,
    **windows.CONVERTERS,
}

# fmt: off
#: ONNX defines these as functions of simpler operators, and that is how they are imported.
EXPANDED = frozenset({
    "Attention", "CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul",
    "LinearAttention", "LogCumSumExp", "NegativeLogLikelihoodLoss", "Pack", "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss", "SwiGLU", "Unpack", "ai.onnx.preview.FlexAttention",
})
#: TVM's converters take these. They also take whatever ours leave because of a symbolic size.
_LEFT_TO_TVM = frozenset({
    "ConcatFromSequence", "ConstantOfShape", "Optional", "OptionalGetElement",
    "Range", "SequenceAt", "SequenceConstruct", "SequenceEmpty",
    "SequenceErase", "SequenceInsert", "SequenceLength", "SplitToSequence",
})
#: ONNX Runtime's domain has these with ONNX's meaning.
TWINS = frozenset({
    "DequantizeLinear", "GatherND", "Gelu", "GridSample", "QLinearConv", "QuantizeLinear", "Range",
    "Trilu",
})
# fmt: on
ACCEPTED = frozenset(
    {*CONVERTERS, *EXPANDED, *_LEFT_TO_TVM, *folding.ONLY_FOLDED, "If", "Loop", "Scan"}
)


def name_of(proto: onnx.NodeProto) -> str:
    """The operator's name in these tables. Another domain's Conv is not ONNX's."""
    is_twin = proto.domain == "com.microsoft" and proto.op_type in TWINS
    standard = proto.domain in ("", "ai.onnx") or is_twin
    return str(proto.op_type if standard else f"{proto.domain}.{proto.op_type}")


def convert(node: Node, stock: Callable[[Node], list[Value]]) -> list[Value]:
    """The node's outputs: folded, else from our converter, else from TVM's."""
    name = name_of(node.proto)
    if name in open_sizes.CONVERTERS and any(isinstance(x, Sizes) for x in node.inputs):
        return [open_sizes.CONVERTERS[name](node).expr]
    halves = [dtype_of(value) for value in node.inputs if _is_half(value)]
    if name in _IN_FLOAT32 and halves:
        wide = [_widened(node, x) if x is not None and _is_half(x) else x for x in node.inputs]
        results = map(node.builder.normalize, convert(replace(node, inputs=wide), stock))
        narrows = _is_half(node.data) or dtype_of(node.data) != "float32"
        return [
            _narrowed(node, x, halves[0]) if narrows and dtype_of(x) == "float32" else x
            for x in results
        ]
    found: Converted = folding.fold(node)
    if found is None and name in CONVERTERS:
        try:
            found = CONVERTERS[name](node)
        except NotStatic:
            # TVM's converter would ignore the request for indices.
            # Nor does it state the rules that named sizes must meet.
            if (name == "MaxPool" and node.wants(1)) or size_rules.active():
                raise
    if found is None:
        return stock(node)
    return [
        x.expr if isinstance(x, Array) else x
        for x in (found if isinstance(found, list) else [found])
    ]


def _widened(node: Node, half: relax.Expr) -> relax.Expr:
    """As in ONNX Runtime, a result that was worked out in float32 is handed on unrounded."""
    if half in node.unrounded:
        return node.unrounded[half]
    return node.builder.normalize(cast(half, "float32"))


def _narrowed(node: Node, wide: relax.Expr, dtype: str) -> relax.Expr:
    if isinstance(wide, tvm.ir.GenericConst):
        return cast(wide, dtype)
    wide = wide if isinstance(wide, relax.Var) else node.builder.emit(wide)
    node.unrounded[half := node.emit(cast(wide, dtype))] = wide
    return half


def _is_half(value: Value) -> bool:
    is_tensor = isinstance(getattr(value, "ty", None), relax.TensorType)
    return is_tensor and dtype_of(value) in ("float16", "bfloat16")
