"""The quantization of a graph's ends. ONNX states it only where an operator uses it."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import numpy_helper

from tvm_ext.frontends.port_scales import Scale

#: Operators whose result has the scale of their first input.
_KEEPING = (
    *("DepthToSpace", "Flatten", "Identity", "MaxPool", "Reshape", "Resize", "Slice"),
    *("SpaceToDepth", "Squeeze", "Transpose", "Unsqueeze"),
)
#: Where an operator's inputs have the scale of its result. Other QLinear ones end with it.
_RESULT_SCALES = {"QuantizeLinear": 1, "QLinearConv": 6, "QLinearConcat": 0}


def of_ends(graph: onnx.GraphProto) -> dict[str, Scale]:
    """For each input and output that has one constant scale."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t

    def scale(names: Sequence[str]) -> Scale | None:
        given = [constants.get(name) for name in names if name]
        values = [numpy_helper.to_array(each) for each in given if each is not None]
        if not values or len(values) < len(given) or any(each.size != 1 for each in values):
            return None
        return Scale(float(values[0].item()), int(values[1].item()) if values[1:] else 0)

    stated = {name: scale(names) for name, names in _stated(graph)}
    keeping = [node for node in graph.node if node.op_type in _KEEPING]
    for node in keeping:
        stated[node.output[0]] = stated.get(node.output[0]) or stated.get(node.input[0])
    for node in reversed(keeping):
        stated[node.input[0]] = stated.get(node.input[0]) or stated[node.output[0]]
    ends = (each.name for each in (*graph.input, *graph.output))
    return {name: found for name in ends if (found := stated.get(name))}


def _stated(graph: onnx.GraphProto) -> Iterator[tuple[str, Sequence[str]]]:
    """Quantized tensors, each with the names of its scale and its zero point."""
    for node in graph.node:
        kind, names = node.op_type, list(node.input)
        is_fused = kind.startswith("QLinear")
        if kind == "DequantizeLinear" or is_fused:
            first = 2 if kind == "QLinearConcat" else 0
            for at in range(first, len(names) - (0 if first or not is_fused else 4), 3):
                yield names[at], names[at + 1 : at + 3]
        if kind == "QuantizeLinear" or is_fused:
            at = _RESULT_SCALES.get(kind, len(names) - 2)
            yield node.output[0], names[at : at + 2]
