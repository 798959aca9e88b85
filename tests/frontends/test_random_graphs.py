"""Seeded random CNNs, compiled by our pipeline, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import floats, ints, model, normal
from support.references import WHOLE_MODEL, assert_match, onnx_runtime

import tvm_ext


class RandomGraph:
    """Each layer takes a recent tensor, so tensors are shared and branches meet again."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.x = normal(self.pick(1, 1, 2), self.pick(1, 3, 8, 13), *self.random.integers(7, 18, 2))
        self.shapes, self.nodes, self.weights = {"x": self.x.shape}, [], {}
        layers = [self.conv] * 4 + [self.combine] * 2
        layers += [self.activation, self.batch_norm, self.pool, self.concat, self.resize, self.pad]
        layers += [self.conv_transpose, self.gate]
        for _ in range(10):
            self.pick(*layers)(self.pick(*list(self.shapes)[-3:]))
        read = {name for node in self.nodes for name in node.input}
        outputs = [name for name in self.shapes if name not in read]
        # An inner tensor that is also an output must survive fusion.
        outputs.append(self.pick(*sorted((read & set(self.shapes)) - {"x"})))
        self.model = model(self.nodes, {"x": self.x}, outputs, self.weights)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def weight(self, *shape, spread=0.3):
        return self.random.standard_normal(shape, np.float32) * np.float32(spread)

    def add(self, op, inputs, shape, **attrs):
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"w{len(self.weights)}")
            if not isinstance(value, str):
                self.weights[names[-1]] = value
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], **attrs))
        self.shapes[name] = tuple(map(int, shape))
        return name

    def slide(self, x, kernel, dilation=1):
        """Random strides and pads, with the sizes that they give."""
        sizes, reach = np.array(self.shapes[x][2:]), (kernel - 1) * dilation + 1
        pads = (
            self.random.integers(0, kernel, 4) if sizes.min() >= reach else np.full(4, reach // 2)
        )
        stride = self.pick(1, 1, 2)
        attrs = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": pads.tolist()}
        return attrs, (sizes + pads[:2] + pads[2:] - reach) // stride + 1

    def conv(self, x):
        batch, channels, *_ = self.shapes[x]
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        out = groups * (self.pick(1, 2) if groups > 2 else self.pick(3, 5, 8, 16, 19))
        kernel, dilation = self.pick((1, 1), (3, 1), (3, 1), (3, 2), (5, 1))
        attrs, sizes = self.slide(x, kernel, dilation)
        spread = (channels // groups * kernel**2) ** -0.5
        inputs = [x, self.weight(out, channels // groups, kernel, kernel, spread=spread)]
        inputs += self.pick([], [self.weight(out)])
        y = self.add(
            "Conv", inputs, (batch, out, *sizes), group=groups, dilations=[dilation] * 2, **attrs
        )
        for follower in (self.batch_norm, self.combine, self.activation):
            y = follower(y) if self.pick(True, False) else y

    def conv_transpose(self, x):
        batch, channels, *sizes = self.shapes[x]
        out, kernel = self.pick(3, 8), self.pick(2, 3, 4)
        weight = self.weight(channels, out, kernel, kernel, spread=channels**-0.5)
        shape = (batch, out, *(2 * size + kernel - 3 for size in sizes))
        self.add("ConvTranspose", [x, weight], shape, strides=[2, 2], pads=[0, 1, 1, 0])

    def activation(self, x):
        shape = self.shapes[x]
        op = self.pick("Relu", "Clip", "LeakyRelu", "PRelu", "HardSwish", "SiLU", "Softmax")
        if op == "SiLU":
            return self.add("Mul", [x, self.add("Sigmoid", [x], shape)], shape)
        extra = {"Clip": [np.float32(-1), np.float32(1.5)], "PRelu": [self.weight(shape[1], 1, 1)]}
        attrs = {"axis": self.pick(1, 2, 3)} if op == "Softmax" else {}
        return self.add(op, [x, *extra.get(op, [])], shape, **attrs)

    def batch_norm(self, x):
        scale, bias, mean, spread = self.weight(4, self.shapes[x][1])
        return self.add(
            "BatchNormalization", [x, 1 + scale, bias, mean, 1 + spread**2], self.shapes[x]
        )

    def pool(self, x):
        attrs, sizes = self.slide(x, self.pick(2, 3))
        op = self.pick("MaxPool", "AveragePool")
        attrs |= {"count_include_pad": self.pick(0, 1)} if op == "AveragePool" else {}
        self.add(op, [x], (*self.shapes[x][:2], *sizes), **attrs)

    def combine(self, x):
        shape = self.shapes[x]
        peers = [name for name, other in self.shapes.items() if other == shape]
        operands = [x, self.pick(*peers, self.weight(shape[1], 1, 1))]
        return self.add(self.pick("Add", "Add", "Mul"), operands[:: self.pick(1, -1)], shape)

    def gate(self, x):
        squeezed = (*self.shapes[x][:2], 1, 1)
        gate = self.add("Sigmoid", [self.add("GlobalAveragePool", [x], squeezed)], squeezed)
        self.add("Mul", [x, gate], self.shapes[x])

    def concat(self, x):
        batch, _, *sizes = self.shapes[x]
        peers = [name for name, other in self.shapes.items() if list(other[2:]) == sizes]
        parts = [x, *(self.pick(*peers) for _ in range(self.pick(1, 2)))]
        self.add("Concat", parts, (batch, sum(self.shapes[p][1] for p in parts), *sizes), axis=1)

    def resize(self, x):
        scale, shape = self.pick(2, 1.5), self.shapes[x]
        out = (*shape[:2], *(max(int(size * scale), 2) for size in shape[2:]))
        target = ["", floats(1, 1, scale, scale)] if min(shape[2:]) > 1 else ["", "", ints(*out)]
        self.add("Resize", [x, *target], out, mode=self.pick("nearest", "linear"))

    def pad(self, x):
        pads = self.random.integers(0, 3, 8) * np.array([0, self.pick(0, 1), 1, 1] * 2)
        value = np.float32(self.pick(0, 0, 1))
        self.add("Pad", [x, pads, value], self.shapes[x] + pads[:4] + pads[4:])


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(10, 150))]
)
def test_random_graph(seed):
    graph = RandomGraph(seed)
    outputs = tvm_ext.compile(tvm_ext.import_model(graph.model)).run(graph.x)
    assert_match(outputs, onnx_runtime(graph.model, graph.x), WHOLE_MODEL)
