"""ONNX models for named sizes, with the shape arithmetic that exporters write."""

import functools
import sys

import numpy as np
from onnx.helper import make_node

from support import onnx_models, references, standalone
from support.onnx_models import normal
from tvm_ext import deploy


class Graph:
    """`graph.Relu(x)` adds a node. Inputs that are no names become weights."""

    def __init__(self):
        self.nodes, self.weights = [], {}

    def __getattr__(self, op):
        def add(*inputs, count=1, **attrs):
            name = f"{op}{len(self.nodes)}"
            outputs = [f"{name}_{at}" for at in range(count)]
            self.nodes.append(make_node(op, list(map(self._name, inputs)), outputs, name, **attrs))
            return outputs if count > 1 else outputs[0]

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        self.weights[f"w{len(self.weights)}"] = array.astype("f") if array.dtype == "d" else array
        return f"w{len(self.weights) - 1}"

    def conv(self, x, channels, out, side=3, **attrs):
        weight = normal(out, channels, side, side, seed=len(self.nodes)) / (side * channels**0.5)
        pads = {} if "auto_pad" in attrs else {"pads": [side // 2] * 4}
        return self.Relu(self.Conv(x, weight, normal(out), **pads | attrs))

    def size(self, x, axis):
        """As a vector of one element."""
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), [0])

    def model(self, inputs, *outputs):
        declared = {name: [f"{name}{at}" for at in range(rank)] for name, rank in inputs.items()}
        return onnx_models.model(self.nodes, declared, outputs, self.weights)


SHAPES = {"x": ("n", 3, "h=24<=500", "w=32")}
TRIED = [(1, 3, 24, 32), (2, 3, 4, 4), (1, 3, 52, 12), (3, 3, 8, 100)]
REFUSED = [
    ((1, 3, 26, 32), r"h=26: Add node.*\n.*h=24 or h=28"),
    ((1, 3, 24, 2), "w=2: the result of AveragePool node.*would be empty"),
    ((1, 3, 504, 32), "h=504: h must be from 1 to 500"),
    ((0, 3, 24, 32), "n=0: n must be from 1"),
    ((1, 4, 24, 32), r"takes \[n, 3, h, w\]"),
]


@functools.cache
def skipping():
    """A small U-Net, which needs multiples of 4, and a classifier on its middle."""
    g = Graph()
    top = g.conv("x", 3, 16)
    middle = g.conv(g.MaxPool(top, kernel_shape=[2, 2], strides=[2, 2]), 16, 16)
    low = g.conv(g.AveragePool(middle, kernel_shape=[2, 2], strides=[2, 2]), 16, 16, 1)
    up = g.Add(g.Resize(low, "", [1.0, 1.0, 2.0, 2.0], mode="nearest"), middle)
    up = g.ConvTranspose(up, normal(16, 8, 2, 2) / 4, strides=[2, 2])
    image = g.conv(g.Concat(top, up, axis=1), 24, 2, 1)
    return g.model({"x": 4}, image, g.Gemm(g.Flatten(g.GlobalAveragePool(low)), normal(16, 5)))


def check_skipping(run, *shapes):
    for shape in shapes:
        x = normal(*shape)
        references.assert_match(run(x), references.onnx_runtime(skipping(), x), 1e-4)


_FROM_C = """
import ctypes as c, sys, numpy as np
lib = c.CDLL(sys.argv[1] + "/lib/libtvm_ext.so")
lib.tvm_ext_open.restype, lib.tvm_ext_last_error.restype = c.c_void_p, c.c_char_p
model = c.c_void_p(lib.tvm_ext_open((sys.argv[1] + "/model.so").encode()))
assert model, lib.tvm_ext_last_error()
at = lambda *arrays: (c.c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))
found = [np.zeros(rank, "int64") for rank in (4, 2)]
for name, x in np.load("inputs.npz").items():
    shape = np.int64(x.shape)
    assert lib.tvm_ext_output_shapes(model, at(shape), at(*found)) == 0, lib.tvm_ext_last_error()
    outputs = [np.empty(each, "float32") for each in found]
    if name == "arr_0":
        assert lib.tvm_ext_run(model, at(x), at(*outputs)) == 0
    else:
        assert lib.tvm_ext_run_shaped(model, at(shape), at(x), at(*outputs)) == 0
    np.savez(name, *outputs)
for shape in np.int64([[1, 3, 26, 32], [1, 4, 8, 8], [2**30, 3, 400, 2**30], [-1, 3, 8, 8]]):
    assert lib.tvm_ext_run_shaped(model, at(shape), at(x), at(*outputs)) == -1
    print(lib.tvm_ext_last_error().decode())
"""


def check_from_c(path, tmp_path):
    deploy.export(path, tmp_path / "net")
    np.savez(tmp_path / "inputs.npz", *(normal(*shape) for shape in TRIED))
    told = standalone.run(sys.executable, "-c", _FROM_C, tmp_path / "net", cwd=tmp_path)
    for at, shape in enumerate(TRIED):
        outputs = list(np.load(tmp_path / f"arr_{at}.npz").values())
        references.assert_match(outputs, references.onnx_runtime(skipping(), normal(*shape)), 1e-4)
    causes = ("h=26, Add", "must be 3", "too large", "n must be from 1")
    assert all(map(str.__contains__, told.splitlines(), causes)), told
