from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper
from support import onnx_models
from support.references import WHOLE_MODEL, assert_match, onnx_runtime

import tvm_ext


@pytest.fixture(scope="session")
def net(tmp_path_factory):
    """A convolution, a resize and a convolution: as ONNX, compiled for the device, and saved."""
    folder, x = tmp_path_factory.mktemp("net"), onnx_models.normal(1, 3, 6, 7)
    nodes = [
        helper.make_node("Conv", ["x", "first"], ["features"]),
        helper.make_node("Resize", ["features", "", "scales"], ["large"], mode="linear"),
        helper.make_node("Conv", ["large", "last"], ["y"]),
    ]
    weights = {
        "first": onnx_models.normal(8, 3, 1, 1),
        "scales": onnx_models.floats(1, 1, 2, 2),
        "last": onnx_models.normal(5, 8, 1, 1),
    }
    onnx.save(onnx_models.model(nodes, {"x": x}, weights=weights), folder / "net.onnx")
    np.save(folder / "x.npy", x)
    expected = onnx_runtime(folder / "net.onnx", x)
    model = tvm_ext.compile(folder / "net.onnx", "opencl")
    model.save(folder / "net.so")
    return SimpleNamespace(
        onnx=folder / "net.onnx",
        saved=folder / "net.so",
        inputs=folder / "x.npy",
        model=model,
        x=x,
        shape=expected[0].shape,
        check=lambda outputs: assert_match(outputs, expected, WHOLE_MODEL),
    )
