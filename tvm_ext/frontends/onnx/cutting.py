"""An ONNX model with other outputs."""

import copy

import onnx

from tvm_ext.frontends.onnx import graphs
from tvm_ext.frontends.reading import Reading


def cut(model: onnx.ModelProto, reading: Reading) -> onnx.ModelProto:
    """A copy with other outputs, and only the nodes and the inputs that they need."""
    model = copy.deepcopy(model)
    graph = model.graph
    made = (name for node in graph.node for name in node.output if name)
    reading.check_outputs([*graphs.names(graph.output), *graphs.names(graph.input), *made])
    del graph.output[:]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, reading.output_names))
    nodes = graphs.live_nodes(graph)
    read = {*reading.output_names, *(name for node in nodes for name in graphs.reads(node))}
    for field, kept in (
        (graph.node, nodes),
        (graph.input, [x for x in graph.input if x.name in read]),
    ):
        del field[:]
        field.extend(kept)
    return model
