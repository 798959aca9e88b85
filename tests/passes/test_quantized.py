"""Which quantized graphs become integer layers, which stay in float32, and that both are right."""

import numpy as np
import onnx
import pytest
from support import relative_error
from support.onnx_models import floats, ints
from support.qdq import Builder

import tvm_ext

SAME = {"pads": [1] * 4}


def compiled(b, *outputs, target="host"):
    """Bytes must be within a step, and nearly all exact."""
    model = tvm_ext.compile(b.model(*outputs), target)
    for found, expected in zip(model.run(*b.inputs.values()), b.expected(*outputs), strict=True):
        assert found.dtype == expected.dtype
        if found.dtype.itemsize == 1:
            steps = np.abs(found.astype(int) - expected)
            assert len(np.unique(expected)) > 8
            assert steps.max() <= 1
            assert steps.mean() < 0.02
        else:
            assert relative_error(found, expected) <= (1e-5 if found.dtype.kind == "f" else 0)
    return model


def ops(model):
    return [each.workload.op for each in model.layers if each.workload]


def reasons(model):
    return " ".join(each.reason for each in model.layers)


def _batch_norm(b, x):
    vectors = (b.rng.uniform(0.5, 1.5, 9).astype("float32") for _ in range(4))
    return b.node("BatchNormalization", x, *vectors)


def _silu(b, x):
    return b.node("Mul", x, b.rounded(b.node("Sigmoid", x), 1 / 256, 0))


def _residual(b, x):
    return b.node("Relu", b.node("Add", x, b.rounded(b.conv(x, 6, 6, 3, 3, **SAME))))


def _padded(b, x):
    return b.rounded(b.node("Pad", x, ints(0, 0, 1, 0, 0, 0, 2, 1)), 0.021)


FORMS = {
    "conv": (lambda b, x: b.conv(x, 9, 6, 3, 3, **SAME), ["qconv2d"]),
    "uint8 weights": (lambda b, x: b.conv(x, 9, 6, 1, 1, zero=97), ["qconv2d"]),
    "relu6": (lambda b, x: b.node("Clip", b.conv(x, 9, 6, 1, 1), *floats(0, 1.5)), ["qconv2d"]),
    "batch norm": (lambda b, x: _batch_norm(b, b.conv(x, 9, 6, 1, 1)), ["qconv2d"]),
    "lone batch norm": (
        lambda b, x: b.node("Relu", _batch_norm(b, b.rounded(b.conv(x, 9, 6, 1, 1)))),
        ["qconv2d", "qbinary"],
    ),
    "transposed": (
        lambda b, x: b.conv(x, 6, 5, 3, 3, op="ConvTranspose", strides=[2, 2]),
        ["qconv2d"],
    ),
    "conv1d": (lambda b, x: b.conv(b.node("Reshape", x, ints(1, 6, -1)), 4, 6, 3), ["qconv2d"]),
    "pad, conv": (lambda b, x: b.conv(_padded(b, x), 6, 1, 3, 3, group=6), ["qconv2d"]),
    "pad, pool": (
        lambda b, x: b.node("MaxPool", _padded(b, x), kernel_shape=[2, 2]),
        ["qconcat", "qconcat", "qpool2d", "qrescale"],
    ),
    "pool, conv": (
        lambda b, x: b.conv(b.node("MaxPool", x, kernel_shape=[2, 2]), 4, 6, 1, 1),
        ["qpool2d", "qconv2d"],
    ),
    "residual": (_residual, ["chain"]),
    "dense": (lambda b, x: b.node("MatMul", x, b.weight(7, 11, axis=1)), ["qdense"]),
    "matmul": (
        lambda b, x: b.node("MatMul", x, b.node("Transpose", x, perm=[0, 1, 3, 2])),
        ["qmatmul"],
    ),
    "subtract": (lambda b, x: b.node("Sub", b.input(6, 1, 1), x), ["qbinary"]),
    "gate": (lambda b, x: b.node("Mul", x, b.input(1, 6, 1, 1)), ["qbinary"]),
    "constant": (lambda b, x: b.node("Add", x, b.rng.random((6, 1, 7), "float32")), ["qbinary"]),
    "concat": (
        lambda b, x: b.node("Concat", x, b.input(1, 2, 8, 7, scale=0.037), axis=1),
        ["qrescale", "qconcat"],
    ),
    "average": (lambda b, x: b.node("AveragePool", x, kernel_shape=[3, 3], **SAME), ["qpool2d"]),
    "relu": (lambda b, x: b.node("Relu", x), ["qrescale"]),
    "resize": (
        lambda b, x: b.node("Resize", x, "", floats(1, 1, 2, 1.5), mode="linear"),
        ["qresize"],
    ),
    "softmax": (lambda b, x: b.node("LogSoftmax", x, axis=1), ["qsoftmax"]),
    "silu": (_silu, ["qtable"]),
    **{
        op: (lambda b, x, op=op: b.node(op, x), ["qtable"])
        for op in ("Elu", "HardSwish", "Mish", "Gelu", "Softsign", "Selu", "Sin")
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_integer_forms(name):
    b, (build, expected) = Builder(["uint8", "int8"][len(name) % 2]), FORMS[name]
    assert ops(compiled(b, b.quantized(build(b, b.input(1, 6, 8, 7))))) == expected


def test_bytes_stay_channels_last_between_layers():
    b = Builder()
    x = b.rounded(b.node("HardSwish", b.rounded(b.conv(b.input(1, 3, 9, 9), 6, 3, 3, 3))))
    x = b.rounded(b.node("GlobalAveragePool", b.rounded(_residual(b, x))), 0.01, 0)
    model = tvm_ext.compile(
        b.model(b.node("MatMul", b.node("Flatten", x), b.weight(6, 30, axis=1)))
    )
    assert [each.workload.op for each in model.layers[1:]] == [
        *("qconv2d", "qtable", "chain", "qpool2d", "qdense")
    ]


def test_a_float_result_still_has_integer_sums():
    b = Builder()
    shared = b.node("Tanh", b.conv(b.input(1, 6, 8, 7), 9, 6, 3, 3))
    model = compiled(b, shared, b.quantized(shared, 0.01))
    assert ops(model) == ["qconv2d"]


@pytest.mark.parametrize("large", [0.002, 0.2])
def test_rectified_bytes_take_the_saturating_instruction_and_stay_exact(large):
    b = Builder()
    x = b.rng.integers(0, 100, (50, 256)) + 155 * (b.rng.random((50, 256)) < large)
    b.inputs["x"], weight = x.astype("uint8"), b.rng.integers(-128, 128, (256, 96), "int8")
    model = tvm_ext.compile(b.model(b.node("MatMulInteger", "x", weight)), "avx2")
    assert "vpmaddubsw" in model.explain()
    assert np.array_equal(model.run(b.inputs["x"])[0], x @ weight)


@pytest.mark.parametrize("zero", [0, 131])
def test_dynamic_quantization(zero):
    b = Builder()
    names = ["bytes", "scale", "zero"]
    b.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", [b.floats(2, 9, 70)], names))
    # Without VNNI, ONNX Runtime saturates on larger int8 weights.
    weight = b.rng.integers(*(0, 256) if zero else (-64, 65), (70, 21), "uint8" if zero else "int8")
    sums = b.node("MatMulInteger", "bytes", weight, "zero", np.array(zero, weight.dtype))
    scales = b.node("Mul", "scale", b.rng.random(21, "float32"))
    model = compiled(b, b.node("Mul", b.node("Cast", sums, to=1), scales))
    assert ops(model) == ["extreme", "extreme", "qdense"]
    assert [step.kind for step in model.layers[-1].workload.epilogue] == ["scale"]


def test_the_integer_operators_are_exact():
    b = Builder()
    x, weight = b.quantized(b.floats(2, 5, 6, 6)), b.rng.integers(0, 256, (7, 5, 3, 3), "uint8")
    conv = b.node("ConvInteger", x, weight, np.uint8(3), np.uint8(250), **SAME)
    product = b.node("MatMulInteger", x, x, np.uint8(3), np.uint8(255))
    assert sorted(ops(compiled(b, conv, product))) == ["qconv2d", "qmatmul"]


def test_a_sum_that_could_overflow_is_left_to_floats():
    b, depth = Builder(), 70_000
    weight = b.node("DequantizeLinear", np.full((depth, 2), 127, "int8"), np.float32(1))
    out = b.node("MatMul", b.input(1, depth, scale=2.0, zero=0), weight)
    b.inputs["x0"][...] = 510
    model = tvm_ext.compile(b.model(out))
    assert "qdense" not in ops(model)
    assert model.run(b.inputs["x0"])[0] == pytest.approx(510.0 * 127 * depth, rel=1e-3)


def test_explain_says_why_a_layer_is_in_float32():
    b = Builder()
    weight = b.rng.standard_normal((4, 6, 1, 1), "float32")
    model = compiled(b, b.quantized(b.node("Conv", b.input(1, 6, 8, 7), weight)))
    assert "in float32: its weights are not 8-bit constants" in model.explain()


def test_a_pinned_float_layer_stays_one():
    b = Builder()
    out = b.quantized(b.conv(b.input(1, 6, 8, 7), 9, 6, 1, 1))
    with tvm_ext.pin("conv2d_0", "conv2d.direct"):
        assert "in float32: it is pinned" in reasons(compiled(b, out))


def test_an_integer_layer_can_be_pinned():
    b = Builder()
    out = b.quantized(b.conv(b.input(1, 6, 8, 7), 9, 6, 3, 3))
    with tvm_ext.pin("qconv2d_uint8_0", "qconv2d.winograd_f2x3"):
        assert "qconv2d.winograd_f2x3" in [each.implementation for each in compiled(b, out).layers]


def test_a_gpu_keeps_the_float_layers():
    b = Builder()
    out = b.quantized(_residual(b, b.input(1, 6, 8, 7)))
    model = compiled(b, out, target="desktop-gpu")
    (conv,) = (each.workload for each in model.layers if each.workload)
    assert [step.kind for step in conv.epilogue] == ["bias", "requantize", "residual", "relu"]
    assert "a GPU has no integer kernels" in reasons(model)


@pytest.mark.full
@pytest.mark.parametrize("form", FORMS)
def test_a_gpu_rounds_between_layers(form):
    b = Builder()
    first = b.rounded(b.conv(b.input(1, 6, 8, 7), 6, 6, 3, 3, **SAME), 0.021)
    compiled(b, b.quantized(b.rounded(FORMS[form][0](b, first))), target="desktop-gpu")


def _blocks(b, bits, shape, block):
    kind = {4: onnx.TensorProto.UINT4, 8: onnx.TensorProto.UINT8}[bits]
    dtype, blocks = onnx.helper.tensor_dtype_to_np_dtype(kind), (shape[0] // block, shape[1])
    weight, zero = (b.rng.integers(0, 2**bits, each).astype(dtype) for each in (shape, blocks))
    scale = (b.rng.uniform(0.01, 0.02, blocks) * b.rng.choice([-1, 1], blocks)).astype("float32")
    return b.node("DequantizeLinear", weight, scale, zero, axis=0, block_size=block)


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (8, 64), (8, 1024)])
def test_weights_alone_stay_narrow_on_disk(bits, block, tmp_path):
    b, shape = Builder(), (1024, 1000)
    model = compiled(b, b.node("MatMul", b.floats(3, 1024), _blocks(b, bits, shape, block)))
    assert ops(model) == ["narrow_dense"]
    model.save(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < np.prod(shape) * (bits / 8 + 5 / block) + 100e3


@pytest.mark.parametrize("zero", [None, 100])
def test_an_embedding_table_stays_bytes(zero, tmp_path):
    b = Builder()
    b.inputs["ids"] = b.rng.integers(-2000, 2000, (2, 5))
    compiled(b, b.node("Gather", b.weight(2000, 200, zero=zero), "ids")).save(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < 500e3


def test_a_convolution_with_only_its_weights_quantized():
    b = Builder()
    model = compiled(b, b.node("Relu", b.conv(b.floats(1, 16, 8, 7), 24, 16, 1, 1)))
    assert ops(model) == ["narrow_conv2d"]


@pytest.mark.parametrize(
    ("scale", "zero", "message"),
    [
        *((bad, 0, f"scale {bad}") for bad in (0, -1, np.inf, np.nan)),
        ([1, 2, 0, 3], 0, "scale 0"),
        ([1, 2, 3], 0, "3 scales for 4 channels"),
        ([1, 2, 3, 4], [0, 0], "2 zero points for 4 channels"),
    ],
)
def test_bad_parameters_are_refused_by_the_tensors_name(scale, zero, message):
    b = Builder()
    b.constants["kernel"] = np.ones((4, 6, 1, 1), "int8")
    weight = b.node("DequantizeLinear", "kernel", np.float32(scale), np.int8(zero), axis=0)
    with pytest.raises(tvm_ext.Error, match=f"'kernel' has (the )?{message}"):
        tvm_ext.import_model(b.model(b.node("Conv", b.floats(1, 6, 2, 2), weight)))
