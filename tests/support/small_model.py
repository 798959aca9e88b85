"""A model that compiles in a moment, with two inputs and two outputs, for boards and C."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tvm_ext
from support import relative_error

INPUTS = {"image": (1, 8, 32, 32), "offset": (1, 16, 1, 1)}
OUTPUTS = {"features": (1, 16, 32, 32), "scores": (1, 16, 32, 32)}


@functools.cache
def temporary_folder():
    folder = Path(tempfile.mkdtemp(prefix="tvm_ext-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def onnx_path():
    def tensors(shapes):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    weight = np.random.default_rng(0).normal(0, 0.2, (16, 8, 3, 3)).astype("float32")
    nodes = [
        helper.make_node("Conv", ["image", "weight"], ["conv"], pads=[1, 1, 1, 1]),
        helper.make_node("Add", ["conv", "offset"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["features"]),
        helper.make_node("Softmax", ["features"], ["scores"], axis=1),
    ]
    weights = [numpy_helper.from_array(weight, "weight")]
    graph = helper.make_graph(nodes, "small", tensors(INPUTS), tensors(OUTPUTS), weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, temporary_folder() / "small.onnx")
    return temporary_folder() / "small.onnx"


@functools.cache
def saved(target):
    """The path of the model, compiled for the target of this name."""
    path = temporary_folder() / f"{target}.so"
    tvm_ext.compile(onnx_path(), target=target).save(path)
    return path


def inputs(seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype("float32") for name, shape in INPUTS.items()}


def check(outputs, feed):
    """Assert that `outputs` are ONNX Runtime's for `feed`."""
    expected = onnxruntime.InferenceSession(onnx_path()).run(None, feed)
    for out, ref in zip(outputs, expected, strict=True):
        assert relative_error(out, ref) < 5e-4
