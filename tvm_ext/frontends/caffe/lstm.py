"""Caffe's LSTM. Its second input may start a new sequence at any step, so it is a `Scan`."""

import math

import numpy as np
from onnx import helper

from tvm_ext.frontends.caffe.graph import Blob, Graph, Layer
from tvm_ext.support.errors import Error


def convert(layer: Layer) -> list[Blob]:
    """It reads data [time, batch, ...], 0 where a sequence starts, any static data and states."""
    params, graph, (x, *rest) = layer.params("recurrent"), layer.graph, layer.inputs
    size, exposed = params.one("num_output", 0), params.one("expose_hidden", False)
    if len(x.shape) < 2 or len(rest) - 2 * exposed not in (1, 2) or rest[0].shape != x.shape[:2]:
        raise Error("it takes data of shape [time, batch, ...], then marks of shape [time, batch].")
    if graph.is_open:
        raise Error(
            "it is unrolled, so no size can be open.", "Give numbers in place of the names."
        )
    steps, batch = x.shape[:2]

    def projected(data: Blob, *rows: int) -> Blob:
        flat = graph.add("Reshape", data, [*rows, -1])
        return graph.add("MatMul", flat, graph.constant(layer.weight(4 * size, flat.shape[-1]).T))

    sums = graph.add("Add", projected(x, steps, batch), layer.constant(4 * size))
    if len(rest) - 2 * exposed == 2:
        sums = graph.add("Add", sums, projected(rest[1], batch))
    starts = rest[-2:] if exposed else [graph.constant(np.zeros((batch, size)))] * 2
    if any(math.prod(each.shape) != batch * size for each in starts):
        raise Error(f"its initial states must have shape [1, {batch}, {size}].")
    given = [*(graph.add("Reshape", each, [batch, size]) for each in starts), sums]
    given.append(graph.add("Reshape", rest[0], [steps, batch, 1]))

    body = Graph(constants=graph.constants, layer=f"{graph.layer}#step")
    shapes = [(batch, size)] * 2 + [(batch, 4 * size), (batch, 1)]
    inputs = [Blob(f"{body.layer}#in{at}", shape) for at, shape in enumerate(shapes)]
    outputs = _step(body, layer.weight(4 * size, size), *inputs)
    step = helper.make_graph(
        body.nodes, "step", [*map(Blob.declared, inputs)], [*map(Blob.declared, outputs)]
    )
    names = [f"{graph.layer}#{part}" for part in ("output", "cell", "outputs")]
    sources = [each.name for each in given]
    graph.nodes.append(
        helper.make_node("Scan", sources, names, graph.layer, body=step, num_scan_inputs=2)
    )
    finals = [Blob(name, (batch, size)) for name in names[: 2 * exposed]]
    return [
        Blob(names[2], (steps, batch, size)),
        *(graph.add("Unsqueeze", each, [0]) for each in finals),
    ]


def _step(graph: Graph, weight: np.ndarray, *inputs: Blob) -> list[Blob]:
    """The output and the cell, and the output again. The parts go: input, forget, output, new."""
    add, (output, cell, given, goes_on) = graph.add, inputs
    size = cell.shape[1]
    sums = add("Add", add("MatMul", add("Mul", output, goes_on), graph.constant(weight.T)), given)
    *gates, new = (add("Slice", sums, [at * size], [(at + 1) * size], [1]) for at in range(4))
    enter, stay, leave = (add("Sigmoid", each) for each in gates)
    cell = add(
        "Add", add("Mul", add("Mul", stay, goes_on), cell), add("Mul", enter, add("Tanh", new))
    )
    output = add("Mul", leave, add("Tanh", cell))
    return [output, cell, add("Identity", output)]
