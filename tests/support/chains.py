"""Seeded runs of mixed elementwise operators, with shared subexpressions."""

import random

import numpy as np
from onnx.helper import make_node

from support.onnx_models import model, normal

X = normal(1, 8, 6, 7)
_UNARY = ("Sigmoid", "Tanh", "Relu", "HardSwish", "LeakyRelu", "Softsign", "Abs", "Erf", "Elu")
_BINARY = ("Add", "Sub", "Max", "Mul")


def of(ops, *, quantized=False, after_conv=False):
    """A binary operator's second operand is one of the last three values, maybe its first."""
    rng, values = random.Random(0), ["start"]
    nodes = [
        make_node("Conv", ["x", "w"], values)
        if after_conv
        else make_node("Identity", ["x"], values)
    ]
    for at, op in enumerate(ops):
        second = {"Double": values[-1:]}.get(op, [rng.choice(values[-3:])] * (op in _BINARY))
        nodes.append(make_node(op.replace("Double", "Add"), [values[-1], *second], [f"v{at}"]))
        values.append(f"v{at}")
        if quantized:
            nodes.append(make_node("QuantizeLinear", [f"v{at}", "step", "zero"], [f"q{at}"]))
            nodes.append(make_node("DequantizeLinear", [f"q{at}", "step", "zero"], [f"r{at}"]))
            values[-1] = f"r{at}"
    weights = {"step": np.float32(0.0371), "zero": np.uint8(120), "w": normal(8, 8, 1, 1)}
    return model(nodes, {"x": X}, values[-1:], weights)


def mixed(length, **options):
    """Every fifth operator bounds the values, and the next mixes the input in again."""
    rng = random.Random(length)
    ops = [{3: "Tanh"}.get(at % 5) or rng.choice(_UNARY + _BINARY * 2) for at in range(length)]
    proto = of(ops, **options)
    for node in proto.graph.node:
        if node.output[0][0] == "v" and int(node.output[0][1:]) % 5 == 4:
            node.CopyFrom(make_node("Add", [node.input[0], "x"], node.output))
    return proto
