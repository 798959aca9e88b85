"""Quantized, recurrent and normalizing layers and resizes keep their kernels at open sizes."""

import ctypes
import functools

import numpy as np
import pytest
from support import boards, qdq, real_model, standalone
from support.onnx_models import normal
from support.open_models import Graph
from support.references import assert_match, onnx_runtime

import tvm_ext
from tvm_ext import deploy


def implementations(model):
    return {each.implementation for each in model.layers}


def operators(model):
    return [each.workload.op for each in model.layers if each.workload]


def quantized_images():
    b = qdq.Builder()
    x = b.input(1, 3, 18, 14)
    x = b.rounded(b.conv(x, 16, 3, 3, 3, strides=[2, 2], auto_pad="SAME_UPPER"))
    y = b.rounded(b.node("Relu", b.conv(x, 24, 16, 1, 1)), zero=0)
    y = b.rounded(b.conv(y, 24, 1, 3, 3, group=24, strides=[2, 1], auto_pad="SAME_LOWER"))
    y = b.rounded(b.node("Mul", y, b.rounded(b.node("Sigmoid", y), 1 / 256, 0)))
    gate = b.rounded(b.node("GlobalAveragePool", y))
    return b.model(b.rounded(b.node("Mul", y, gate))), {"x0": ("n", 3, "h=18", "w=14")}


@functools.cache
def from_fixed_builds():
    inputs = normal(2, 3, 7, 33), normal(1, 3, 2, 1)
    proto, _ = quantized_images()
    return [(x, *tvm_ext.compile(proto, shapes={"x0": x.shape}).run(x)) for x in inputs]


def test_quantized_images_give_the_bytes_of_fixed_builds():
    proto, shapes = quantized_images()
    model = tvm_ext.compile(proto, shapes=shapes)
    assert operators(model) == ["qconv2d"] * 3 + ["qtable", "qpool2d", "qbinary"]
    for x, expected in from_fixed_builds():
        np.testing.assert_array_equal(model.run(x)[0], expected)


@pytest.mark.full
def test_quantized_images_on_a_board():
    proto, shapes = quantized_images()
    model = tvm_ext.compile(proto, "cortex-a76", shapes)
    with (
        boards.emulated_board(boards.unique_key(), cpu="cortex-a76") as board,
        board.connect() as session,
    ):
        for x, expected in from_fixed_builds():
            np.testing.assert_array_equal(session.load(model).run(x)[0], expected)


@pytest.mark.full
def test_quantized_images_keep_within_a_standalone_workspace(tmp_path):
    proto, shapes = quantized_images()
    deploy.export_standalone(proto, tmp_path, shapes=shapes)
    library, size = ctypes.CDLL(str(tmp_path / "libnet.so")), ctypes.c_size_t()
    for x, expected in from_fixed_builds():
        given, found, out = np.int64(x.shape), np.zeros(4, "int64"), np.empty_like(expected)
        shape, *tensors = (standalone.addresses([each]) for each in (given, x, out))
        assert library.net_plan(shape, 1, standalone.addresses([found]), ctypes.byref(size)) == 0
        room = standalone.aligned(size.value + 2**16)
        workspace = ctypes.c_void_p(room.ctypes.data)
        assert library.net_run_shaped(shape, *tensors, workspace, 1, None, None) == 0
        assert (room[size.value :] == 255).all()
        np.testing.assert_array_equal(out, expected)


def test_quantized_attention_needs_a_maximum_for_its_sums():
    b = qdq.Builder()
    x = b.input(1, 9, 20)
    scores = b.rounded(b.node("MatMul", x, b.node("Transpose", x, perm=[0, 2, 1])), 0.3)
    weights = b.rounded(b.node("Softmax", scores), 1 / 256, 0)
    out = b.rounded(b.node("MatMul", weights, x))
    model = tvm_ext.compile(b.model(out), shapes={"x0": (1, "t=9<=512", 20)})
    assert operators(model) == ["qmatmul", "qsoftmax", "qmatmul"]
    for length in (1, 3, 37):
        b.inputs["x0"] = normal(1, length, 20) / 2
        assert np.abs(model.run(b.inputs)[0] - b.expected(out)[0]).max() < 1.1 * 0.037
    unbounded = tvm_ext.compile(b.model(out), shapes={"x0": (1, "t=9", 20)})
    assert "unless its size has a maximum" in unbounded.explain()


@pytest.mark.full
def test_a_real_quantized_classifier():
    from skimage import data

    path = real_model("tiny_resnet8_int8.tflite")
    (name,) = tvm_ext.import_model(path)["main"].attrs["tvm_ext.input_names"]
    model = tvm_ext.compile(path, shapes={name: ("n", "h", "w", 3)})
    x = (data.chelsea()[None, :280:8, :360:8] - 128).astype("int8")
    fixed = tvm_ext.compile(path, shapes={name: x.shape})
    assert operators(model) == operators(fixed)
    np.testing.assert_array_equal(model.run(x), fixed.run(x))


def test_any_scale_and_any_manner_of_resize():
    g = Graph()
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    odd = g.Resize("x", "", [1, 1, 1.05, 0.7], mode="linear")
    outputs = [
        g.conv(odd, 2, 8),
        g.Resize("x", "", [1, 1, 0.3, 1.5], mode="linear", antialias=1),
        g.Resize("x", "", "", [1, 2, 5, 6], mode="cubic", antialias=1),
        g.Resize("x", "", [1, 1, 2.2, 1], mode="cubic", exclude_outside=1),
        g.Resize("x", [0, 0, 0.2, -0.3, 1, 1, 0.9, 1.1], "", [1, 2, 4, 9], mode="linear", **crop),
    ]
    proto = g.model({"x": 4}, *outputs)
    model = tvm_ext.compile(proto, shapes={"x": (1, 2, "h=16", "w=20")})
    assert any(each.startswith("conv2d.") for each in implementations(model))
    # In float32, 1.05 times 60 falls short of 63, but times 20 does not of 21.
    for size in ((20, 10), (60, 30), (5, 2), (100, 17)):
        assert_match(model.run(x := normal(1, 2, *size)), onnx_runtime(proto, x), 1e-4)


def test_pytorchs_scale_factors():
    import torch

    net = torch.nn.Sequential(torch.nn.Upsample(scale_factor=(0.7, 1.3)), torch.nn.Flatten(2))
    model = tvm_ext.compile(net.eval(), shapes={"input": (1, 2, "h=12", "w=8")})
    for size in ((10, 4), (90, 20)):
        x = normal(1, 2, *size)
        assert_match(model.run(x), [net(torch.tensor(x)).numpy()])


def test_recurrent_layers():
    g = Graph()
    weights = normal(2, 80, 6) / 3, normal(2, 80, 20, seed=1) / 5
    both, last = g.LSTM("x", *weights, hidden_size=20, direction="bidirectional", count=2)
    proto = g.model({"x": 3}, both, last)
    model = tvm_ext.compile(proto, shapes={"x": ("t=9", "n=2", 6)})
    assert "recurrent.steps" in implementations(model)
    for size in ((9, 2), (1, 1), (30, 7)):
        assert_match(model.run(x := normal(*size, 6)), onnx_runtime(proto, x))


def test_norms_along_open_axes():
    g = Graph()
    centred = g.Sub("x", g.ReduceMean("x", [3]))
    spread = g.Sqrt(g.Add(g.ReduceMean(g.Mul(centred, centred), [3]), 1e-5))
    instance = g.InstanceNormalization("x", normal(6), normal(6, seed=1))
    proto = g.model({"x": 4}, g.Relu(instance), g.Mul(g.Div(centred, spread), 3.0))
    model = tvm_ext.compile(proto, shapes={"x": ("n", 6, "h=30", "w=40")})
    assert [each.implementation for each in model.layers].count("norm.rows") == 2
    for shape in ((1, 6, 30, 40), (2, 6, 1, 3), (1, 6, 77, 61)):
        assert_match(model.run(x := normal(*shape) + 5), onnx_runtime(proto, x), 1e-4)
