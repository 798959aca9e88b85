"""A TFLite model with other outputs, made by editing the three lists of its main graph.

A flatbuffer's offsets only point forwards. So the inputs and the outputs get new lists at the end
of the file, and that of the operators is shortened where it lies.
"""

import struct
from collections.abc import Sequence

import tflite

from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.tflite.ops.operator import inputs_of, needed, outputs_of, tensor_name

#: Where a subgraph's table of fields has these.
_INPUTS, _OUTPUTS, _OPERATORS = 6, 8, 10


def cut(model: tflite.Model, reading: Reading) -> tflite.Model:
    graph, content = model.Subgraphs(0), bytearray(model._tab.Bytes)
    operators = [graph.Operators(at) for at in range(graph.OperatorsLength())]
    # Of tensors with the same name, one of the model's own outputs wins.
    made = [
        *inputs_of(graph),
        *(x for each in operators for x in outputs_of(each)),
        *outputs_of(graph),
    ]
    named = {tensor_name(graph, index): index for index in made}
    reading.check_outputs(named)
    outputs = [named[name] for name in reading.output_names]
    kept = [operators[at] for at in needed(graph, outputs)]
    wanted = {*outputs, *(index for each in kept for index in inputs_of(each))}

    def point(field: int, numbers: Sequence[int]) -> None:
        content.extend(bytes(-len(content) % 4))
        at = graph._tab.Pos + graph._tab.Offset(field)
        struct.pack_into("<I", content, at, len(content) - at)
        content.extend(struct.pack(f"<I{len(numbers)}i", len(numbers), *numbers))

    point(_OUTPUTS, outputs)
    if graph.InputsLength():
        point(_INPUTS, [index for index in inputs_of(graph) if index in wanted])
    if operators:
        first = graph._tab.Vector(graph._tab.Offset(_OPERATORS))
        offsets = [each._tab.Pos - first - 4 * at for at, each in enumerate(kept)]
        struct.pack_into(f"<{1 + len(offsets)}I", content, first - 4, len(offsets), *offsets)
    return tflite.Model.GetRootAs(bytes(content))
