"""Loads and checks a TFLite model, and hands it to TVM's frontend."""

import struct
from pathlib import Path

import tflite
from tvm.relax.frontend.tflite import from_tflite

from tvm_ext.frontends import formats
from tvm_ext.frontends.importing import Imported
from tvm_ext.frontends.port_scales import Scale
from tvm_ext.frontends.shapes import Declared, Shapes, resolve_open
from tvm_ext.frontends.tflite.ops.operator import inputs_of, is_quantized, outputs_of, tensor_name
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import expressions


def load(path: Path) -> tflite.Model:
    """The model in a file."""
    content = path.read_bytes()
    try:
        model = tflite.Model.GetRootAs(content)
        whole = content[4:8] == b"TFL3" and _is_whole(model, len(content))
    except (struct.error, IndexError, TypeError, ValueError):
        whole = False
    if not whole:
        raise formats.damaged(path, "TFLite")
    return model


def convert(model: tflite.Model, shapes: Shapes) -> Imported:
    graph = model.Subgraphs(0)
    inputs, outputs = inputs_of(graph), outputs_of(graph)
    declared = {tensor_name(graph, index): _declared(graph.Tensors(index)) for index in inputs}
    if len(declared) < len(inputs):
        raise Error("Two of the model's inputs have the same name.", "Export it with unique names.")
    settled, rules = resolve_open(declared, shapes)
    with size_rules.within(rules):
        module = from_tflite(model, {name: expressions(shape) for name, shape in settled.items()})
    if rules:
        module["main"] = rules.attached(module["main"])
    ends = ((tensor_name(graph, at), _scale(graph.Tensors(at))) for at in (*inputs, *outputs))
    scales = {name: scale for name, scale in ends if scale}
    return Imported(module, list(declared), [tensor_name(graph, at) for at in outputs], scales)


def _scale(tensor: tflite.Tensor) -> Scale | None:
    if not is_quantized(tensor) or (grid := tensor.Quantization()).ScaleLength() != 1:
        return None
    return Scale(grid.Scale(0), grid.ZeroPoint(0) if grid.ZeroPointLength() else 0)


def _is_whole(model: tflite.Model, size: int) -> bool:
    """A flatbuffer is read lazily, so visit every part: one that is cut off raises."""
    for code in map(model.OperatorCodes, range(model.OperatorCodesLength())):
        code.BuiltinCode()
    for buffer in map(model.Buffers, range(model.BuffersLength())):
        buffer.DataAsNumpy()
        if buffer.Offset() + buffer.Size() > size:
            return False
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            tensor.ShapeAsNumpy()
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            operator.InputsAsNumpy()
    return bool(model.SubgraphsLength() and model.Subgraphs(0).OutputsLength())


def _declared(tensor: tflite.Tensor) -> Declared:
    """The signature has -1 for a symbolic size, where the shape has a placeholder of 1."""
    shape = [tensor.Shape(axis) for axis in range(tensor.ShapeLength())]
    signature = [tensor.ShapeSignature(axis) for axis in range(tensor.ShapeSignatureLength())]
    pairs = zip(shape, signature or shape, strict=True)
    return ["" if marked < 0 and size <= 1 else size for size, marked in pairs]
