"""The architectures with norms, attention or recurrent layers, spelt as PyTorch exports them."""

import math

import numpy as np

from tvm_ext.zoo.graph import Graph, Value
from tvm_ext.zoo.weights import Shape

PATCH = 16


def _gelu(graph: Graph, x: Value) -> Value:
    root, one, half = (graph.constant(np.array(n, np.float32)) for n in (math.sqrt(2), 1, 0.5))
    gate = graph.node("Add", graph.node("Erf", graph.node("Div", x, root)), one)
    return graph.node("Mul", graph.node("Mul", x, gate.name), half)


def _mlp(graph: Graph, name: str, x: Value) -> Value:
    wide = _gelu(graph, graph.linear(f"{name}.fc1", x, 4 * x.channels))
    return graph.linear(f"{name}.fc2", wide, x.channels)


def _attention(graph: Graph, name: str, x: Value, heads: int) -> Value:
    def split(part: str, order: list[int]) -> Value:
        projected = graph.linear(f"{name}.{part}", x, x.channels)
        return graph.node("Transpose", graph.reshape(projected, 0, 0, heads, -1), perm=order)

    query, key = split("query", [0, 2, 1, 3]), split("key", [0, 2, 3, 1])
    scale = graph.constant(np.array((x.channels // heads) ** -0.5, np.float32))
    scores = graph.node("Mul", graph.node("MatMul", query, key.name), scale)
    weights = graph.node("Softmax", scores, axis=-1)
    mixed = graph.node("MatMul", weights, split("value", [0, 2, 1, 3]).name)
    joined = graph.reshape(graph.node("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, -1)
    return graph.linear(f"{name}.proj", joined, x.channels)


def vit(graph: Graph, shape: Shape, *, width: int = 768, heads: int = 12, depth: int = 12) -> Value:
    """ViT-B/16, with as many positions as the image has patches."""
    x = graph.conv("patches", graph.input(3), width, PATCH, PATCH, bias=True, gain=1, padded=False)
    x = graph.node("Transpose", graph.reshape(x, 0, 0, -1), perm=[0, 2, 1])
    token = Value(graph.weight("token.weight", (1, 1, width), 0, 1), width)
    token = graph.node("Expand", token, graph.constant(np.array([shape[0], 1, 1])))
    tokens = 1 + (shape[2] // PATCH) * (shape[3] // PATCH)
    x = graph.node("Concat", token, x.name, axis=1)
    x = graph.node("Add", x, graph.weight("positions.weight", (1, tokens, width), 0, 0.2))
    for block in range(depth):
        name = f"blocks.{block}"
        y = _attention(graph, f"{name}.attn", graph.layer_norm(f"{name}.norm1", x), heads)
        x = graph.node("Add", x, y.name)
        y = _mlp(graph, f"{name}.mlp", graph.layer_norm(f"{name}.norm2", x))
        x = graph.node("Add", x, y.name)
    x = graph.node("Gather", graph.layer_norm("norm", x), graph.constant(np.array(0)), axis=1)
    return graph.linear("head", x, 1000)


def encoder(
    graph: Graph, shape: Shape, *, width: int = 384, heads: int = 12, depth: int = 6
) -> Value:
    """A BERT of MiniLM's size, from tokens to a vector for each, with no mask."""
    words = Value(graph.weight("words.weight", (30522, width), 0, 1), width)
    x = graph.node("Gather", words, graph.input(0).name)
    x = graph.node("Add", x, graph.weight("positions.weight", (shape[1], width), 0, 0.5))
    x = graph.layer_norm("norm", x)
    for block in range(depth):
        name = f"blocks.{block}"
        y = _attention(graph, f"{name}.attn", x, heads)
        x = graph.layer_norm(f"{name}.norm1", graph.node("Add", y, x.name))
        y = _mlp(graph, f"{name}.mlp", x)
        x = graph.layer_norm(f"{name}.norm2", graph.node("Add", y, x.name))
    return x


def convnext(graph: Graph, shape: Shape, *, depths: tuple[int, ...] = (3, 3, 9, 3)) -> Value:
    """ConvNeXt-T."""

    def last(x: Value) -> Value:
        return graph.node("Transpose", x, perm=[0, 2, 3, 1])

    def first(x: Value) -> Value:
        return graph.node("Transpose", x, perm=[0, 3, 1, 2])

    def shrink(name: str, x: Value, channels: int, by: int) -> Value:
        return graph.conv(name, x, channels, by, by, bias=True, gain=1, padded=False)

    x = first(graph.layer_norm("stem.norm", last(shrink("stem", graph.input(3), 96, 4))))
    for stage, depth in enumerate(depths):
        if stage:
            x = first(graph.layer_norm(f"stage{stage}.norm", last(x)))
            x = shrink(f"stage{stage}.downsample", x, 2 * x.channels, 2)
        for block in range(depth):
            name, width = f"stage{stage}.{block}", x.channels
            y = graph.conv(f"{name}.depthwise", x, width, 7, groups=width, bias=True, gain=1)
            y = _mlp(graph, f"{name}.mlp", graph.layer_norm(f"{name}.norm", last(y)))
            y = graph.node("Mul", y, graph.weight(f"{name}.scale.weight", (width,), 0.3, 0.03))
            x = graph.node("Add", first(y), x.name)
    x = graph.node("Flatten", graph.node("GlobalAveragePool", x))
    return graph.linear("head", graph.layer_norm("norm", x), 1000)


def crnn(graph: Graph, shape: Shape, *, hidden: int = 256, classes: int = 37) -> Value:
    """Reads a line of text: a step of the LSTMs for each four columns of the image."""
    x = graph.input(1)
    for number, (channels, across) in enumerate([(64, 2), (128, 2), (256, 1), (256, 1)], 1):
        x = graph.node("Relu", graph.conv(f"conv{number}", x, channels, 3, bias=True))
        x = graph.node("MaxPool", x, kernel_shape=[2, across], strides=[2, across])
    columns = Value(graph.reshape(x, 0, -1, shape[3] // 4).name, x.channels * (shape[2] // 16))
    x = graph.node("Transpose", columns, perm=[2, 0, 1])
    for name in ("lstm1", "lstm2"):
        weights = [
            graph.weight(f"{name}.{part}.weight", (2, 4 * hidden, size), 0, size**-0.5)
            for part, size in (("input", x.channels), ("state", hidden))
        ]
        weights.append(graph.weight(f"{name}.bias", (2, 8 * hidden), 0, 0.05))
        x = graph.node(
            "LSTM", x, *weights, name=name, direction="bidirectional", hidden_size=hidden
        )
        x = graph.reshape(graph.node("Transpose", x, perm=[0, 2, 1, 3]), 0, 0, -1)
        x = Value(x.name, 2 * hidden)
    return graph.linear("fc", graph.node("Transpose", x, perm=[1, 0, 2]), classes)
