"""Old exporters spell a pixel shuffle as reshapes to constant shapes, which pins the size."""

import onnx
from onnx import helper, numpy_helper

_ORDER = [0, 1, 4, 2, 5, 3]


def restored(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` with a DepthToSpace for each such spelling. It is the same at its declared shapes."""
    makers = {name: node for node in model.graph.node for name in node.output}

    def spelling(last: onnx.NodeProto) -> tuple[onnx.NodeProto, onnx.NodeProto] | None:
        middle = makers.get(last.input[0]) if last.op_type == "Reshape" else None
        if (
            not middle
            or middle.op_type != "Transpose"
            or _ORDER not in (x.ints for x in middle.attribute)
        ):
            return None
        first = makers.get(middle.input[0])
        return (first, last) if first and first.op_type == "Reshape" else None

    found = list(filter(None, map(spelling, model.graph.node)))
    if not found:
        return model
    stored = {each.name: each for each in model.graph.initializer}
    stored |= {x.output[0]: x.attribute[0].t for x in model.graph.node if x.op_type == "Constant"}
    model = onnx.shape_inference.infer_shapes(model)
    shapes = {
        each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in (*model.graph.input, *model.graph.value_info)
    }
    nodes = {node.output[0]: node for node in model.graph.node}
    for first, last in found:
        given = [stored.get(name) for node in (first, last) for name in node.input[1:]]
        if len(given) != 2 or not all(each and each.dims for each in given):
            continue
        split, joined = (numpy_helper.to_array(each).tolist() for each in given if each)
        _, channels, side, other, height, width = split
        before = shapes.get(first.input[0], [])[1:] == [channels * side * side, height, width]
        after = joined[1:] == [channels, height * side, width * side]
        if before and after and side == other:
            shuffle = helper.make_node(
                "DepthToSpace", first.input[:1], last.output, last.name, blocksize=side, mode="CRD"
            )
            nodes[last.output[0]].CopyFrom(shuffle)
    return model
