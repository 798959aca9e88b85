"""ONNX operators, old and quantized ones included, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper
from onnx.helper import make_node
from support.onnx_models import floats, ints, model, normal, single
from support.references import assert_match, onnx_runtime, steps_apart, stock_tvm

import tvm_ext
from tvm_ext.frontends import import_model

X = normal(2, 4, 6, 7)
UP = normal(4, 3, 3, 2)
POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}
STATISTICS = [normal(4, 6, 7), normal(4, 6, 7), normal(4, 6, 7), normal(4, 6, 7) ** 2 + 1]
CASES = {
    "conv_same_lower": single("Conv", X, normal(3, 4, 2, 4), auto_pad="SAME_LOWER", strides=[1, 2]),
    "transpose_shape": single("ConvTranspose", X, UP, strides=[2, 2], output_shape=[12, 13]),
    "transpose_same": single("ConvTranspose", X, UP, strides=[2, 2], auto_pad="SAME_UPPER"),
    "transpose_wide_pads": single("ConvTranspose", X, UP, strides=[2, 3], pads=[4, 0, 1, 3]),
    "transpose_grouped": single("ConvTranspose", X, UP, normal(6), group=2, dilations=[2, 3]),
    "average_ceil": single("AveragePool", X, **POOL, ceil_mode=1, count_include_pad=1),
    "average_padded": single("AveragePool", X, **POOL, ceil_mode=1, pads=[1, 0, 1, 0]),
    "indices": single("MaxPool", X, outputs=["y", "i"], **POOL, pads=[1, 1, 0, 0], ceil_mode=1),
    "indices_by_column": single("MaxPool", X, outputs=["y", "i"], **POOL, storage_order=1),
    "slice_attributes": single("Slice", X, opset=9, starts=[1, -3], ends=[99, -1], axes=[1, 3]),
    "slice_backwards": single("Slice", X, ints(-1, 4), ints(-99, 0), ints(2, -1), ints(-1, -2)),
    "pad_attributes": single("Pad", X, opset=9, pads=[0, 0, 1, 2, 0, 1, 0, 0], value=1.5),
    "pad_and_crop": single("Pad", X, ints(1, -2, -1, 3), None, ints(2, 3)),
    "pad_reflect": single("Pad", X, ints(0, 0, 2, 1, 0, 0, 0, 3), mode="reflect"),
    "pad_edge": single("Pad", X, ints(0, 0, 2, 1, 0, 0, 0, 3), mode="edge"),
    "clip_attributes": single("Clip", X, opset=9, min=-0.5, max=0.25),
    "clip_one_side": single("Clip", X, None, np.float32(0.5)),
    "softmax_flattens": single("Softmax", X, opset=11, axis=2),
    "log_softmax_flattens": single("LogSoftmax", X, opset=9),
    "batch_norm_by_position": single("BatchNormalization", X, *STATISTICS, opset=7, spatial=0),
    "prelu_by_channel": single("PRelu", X, normal(4, 1, 1)),
    "prelu_by_element": single("PRelu", X, normal(4, 6, 7)),
    "prelu_shared": single("PRelu", X, floats(0.3)),
    "dropout": single("Dropout", X, np.float32(0.5), outputs=["y", "mask"]),
    "reshape_zero": single("Reshape", X, ints(0, -1, 7)),
    "split": single("Split", X, ints(1, 3), outputs=["y", "z"], axis=1),
}


def check(proto, *arrays, **bound):
    assert_match(stock_tvm(import_model(proto), *arrays), onnx_runtime(proto, *arrays), **bound)


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    check(CASES[name], X)


def test_broadcast_axis_of_opset_6():
    proto = single("Add", X, normal(4), opset=6, broadcast=1, axis=1)
    assert_match(stock_tvm(import_model(proto), X), [X + normal(4)[:, None, None]])


@pytest.mark.parametrize("fused", [False, True])
def test_relu_keeps_a_nan(fused):
    x = floats(-1, np.nan, 2, -np.inf, 0).reshape(1, 1, 1, 5)
    nodes = [make_node("Conv", ["x", "w"], ["c"])] if fused else []
    nodes.append(make_node("Relu", ["c" if fused else "x"], ["y"]))
    proto = model(nodes, {"x": x}, weights={"w": np.ones((1, 1, 1, 1), np.float32)})
    (y,) = tvm_ext.compile(import_model(proto)).run(x)
    np.testing.assert_array_equal(y.ravel(), [0, np.nan, 2, 0, 0])


def test_unpool_restores_an_odd_size():
    nodes = [
        make_node("MaxPool", ["x"], ["pooled", "indices"], **POOL),
        make_node("Shape", ["x"], ["shape"]),
        make_node("MaxUnpool", ["pooled", "indices", "shape"], ["y"], **POOL),
    ]
    proto, x = model(nodes, {"x": X}, ["y", "indices"]), X.round()
    assert_match(tvm_ext.compile(import_model(proto)).run(x), onnx_runtime(proto, x), bound=0)


def test_unpool_drops_indices_that_are_out_of_range():
    x = floats([[1, 2, 3]])
    proto = single("MaxUnpool", x, ints([[-7, 2, 10**12]]), kernel_shape=[2], strides=[2])
    assert_match(stock_tvm(import_model(proto), x), [floats([[0, 0, 2, 0, 0, 0]])])


def test_shape_arithmetic_is_folded():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Slice", ["shape", "two", "four"], ["size"]),
        make_node("Cast", ["size"], ["real"], to=1),
        make_node("Mul", ["real", "factor"], ["scaled"]),
        make_node("Floor", ["scaled"], ["floored"]),
        make_node("Cast", ["floored"], ["new"], to=7),
        make_node("Shape", ["x"], ["outer"], end=2),
        make_node("Concat", ["outer", "new"], ["sizes"], axis=0),
        make_node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear"),
    ]
    weights = {"two": ints(2), "four": ints(4), "factor": floats(1.5)}
    proto = model(nodes, {"x": ["n", 4, "h", "w"]}, weights=weights)
    module = import_model(proto, {"x": X.shape})
    assert len(module["main"].body.blocks[0].bindings) <= 2
    assert_match(stock_tvm(module, X), onnx_runtime(proto, X))


@pytest.mark.parametrize("known", [True, False])
def test_if(known):
    def branch(op):
        outputs = [helper.make_tensor_value_info(op, 1, X.shape)]
        return helper.make_graph([make_node(op, ["x"], [op])], op, [], outputs)

    nodes = [
        make_node("Size", ["x"], ["n"])
        if known
        else make_node("ReduceMin", ["x"], ["n"], keepdims=0),
        make_node("Greater", ["n", "zero"], ["positive"]),
        make_node("If", ["positive"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]
    check(model(nodes, {"x": X}, weights={"zero": np.int64(0) if known else np.float32(0)}), X)


def test_fp16_weights():
    nodes = [make_node("Cast", ["half"], ["w"], to=1), make_node("Conv", ["x", "w"], ["y"])]
    check(model(nodes, {"x": X}, weights={"half": normal(3, 4, 3, 3).astype(np.float16)}), X)


def test_an_fp16_convolution_sums_in_fp32():
    x, weight = np.ones((1, 4096, 1, 1), np.float16), np.ones((1, 4096, 1, 1), np.float16)
    assert stock_tvm(import_model(single("Conv", x, weight)), x)[0].item() == 4096


def test_rounding_ties_go_to_even():
    x = floats(-300, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 300)
    check(single("QuantizeLinear", x, np.float32(1), np.int8(1)), x)


def quantized_cases(dtype):
    random, middle = np.random.default_rng(0), 0 if dtype == np.int8 else 128

    def integers(*shape):
        return (random.integers(-100, 100, shape) + middle).astype(dtype)

    def grid(scale, zero):
        return np.float32(scale), dtype(middle + zero)

    x, matrix, source, out = integers(1, 4, 6, 6), integers(3, 20), grid(0.05, -7), grid(0.07, 3)
    by_channel = random.uniform(0.001, 0.002, 5).astype("f"), np.full(5, middle, dtype)
    bias, runtime = random.integers(-5000, 5000, 5, np.int32), {"domain": "com.microsoft"}
    return {
        "QLinearConv": (
            x,
            [*source, integers(5, 4, 3, 3), *by_channel, *out, bias],
            {"pads": [1] * 4},
        ),
        "QLinearMatMul": (matrix, [*source, integers(20, 5), *by_channel, *out], {}),
        "QGemm": (
            matrix,
            [*source, integers(5, 20), *by_channel, bias, *out],
            {"transB": 1, **runtime},
        ),
        "QLinearAdd": (x, [*source, integers(4, 1, 1), *grid(0.02, 1), *out], runtime),
        "QLinearMul": (x, [*source, integers(4, 1, 1), *grid(0.02, 1), *out], runtime),
        "QLinearSigmoid": (x, [*source, *grid(1 / 256, -128)], runtime),
        "QLinearLeakyRelu": (x, [*source, *out], {"alpha": 0.2, **runtime}),
        "QLinearSoftmax": (matrix, [*source, *grid(1 / 256, -128)], {"opset": 13, **runtime}),
        "QLinearAveragePool": (x, [*source, *out], {**POOL, **runtime}),
        "QLinearGlobalAveragePool": (x, [*source, *grid(0.01, 0)], {"channels_last": 1, **runtime}),
        "ConvInteger": (x, [integers(5, 4, 3, 3), source[1], out[1]], {"pads": [1] * 4}),
    }


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("op", quantized_cases(np.uint8))
def test_quantized_operator_is_within_one_step(op, dtype):
    x, constants, attrs = quantized_cases(dtype)[op]
    weights = {f"c{at}": value for at, value in enumerate(constants)}
    proto = model([make_node(op, ["x", *weights], ["y"], **attrs)], {"x": x}, weights=weights)
    (out,), (ref,) = stock_tvm(import_model(proto), x), onnx_runtime(proto, x)
    assert len(np.unique(ref)) > 2
    assert steps_apart(out, ref).max() <= (op != "ConvInteger")


def test_qdq_convolution_and_concat():
    nodes = [
        make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["real"]),
        make_node("DequantizeLinear", ["wq", "w_scales"], ["w"], axis=0),
        make_node("Conv", ["real", "w"], ["c"], pads=[1] * 4),
        make_node("QuantizeLinear", ["c", "scale", "zero"], ["cq"]),
        make_node(
            "QLinearConcat",
            ["wide", "zero", "q", "scale", "zero", "cq", "scale", "zero"],
            ["y"],
            domain="com.microsoft",
            axis=1,
        ),
    ]
    weights = {"scale": np.float32(0.03), "wide": np.float32(0.041), "zero": np.uint8(120)}
    weights.update(
        wq=(normal(3, 4, 3, 3) * 30).astype(np.int8), w_scales=floats(0.004, 0.005, 0.006)
    )
    proto = model(nodes, {"x": X}, weights=weights)
    (out,) = tvm_ext.compile(import_model(proto)).run(X)
    assert steps_apart(out, onnx_runtime(proto, X)[0]).max() <= 1
