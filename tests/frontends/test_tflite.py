"""TFLite operators against LiteRT."""

import itertools

import numpy as np
import pytest
from support.onnx_models import normal
from support.references import assert_match, litert, steps_apart, stock_tvm
from support.tflite_models import RELU6, SAME, VALID, Builder

from tvm_ext import Error
from tvm_ext.frontends import import_model

PLAIN = "BUILTIN_REF"


def check(path, *arrays, kernels=PLAIN, shapes=None, **bound):
    outputs = stock_tvm(import_model(path, shapes), *arrays)
    assert_match(outputs, litert(path, *arrays, kernels=kernels), **bound)


@pytest.mark.parametrize("op", ["ResizeBilinear", "ResizeNearestNeighbor"])
@pytest.mark.parametrize(("corners", "centres"), [(False, False), (True, False), (False, True)])
def test_resize(tmp_path, op, corners, centres):
    b, x = Builder(), normal(1, 14, 6, 2)
    name = "RESIZE_BILINEAR" if "Bilinear" in op else "RESIZE_NEAREST_NEIGHBOR"
    source, flags = b.input(x), {"alignCorners": corners, "halfPixelCenters": centres}
    outputs = [
        b.op(
            name,
            [source, b.constant(size, "int32")],
            b.tensor([1, *size, 2]),
            f"{op}Options",
            **flags,
        )
        for size in [(46, 74), (3, 11), (1, 6), (27, 4), (41, 37)]
    ]
    check(b.save(tmp_path, *outputs), x, bound=1e-5 if "Bilinear" in op else 0)


def test_resize_to_a_size_that_arrives_at_run_time(tmp_path):
    b, x, size = Builder(), normal(1, 14, 6, 2), np.int32([27, 4])
    inputs, options = [b.input(x), b.input(size)], "ResizeBilinearOptions"
    y = b.op("RESIZE_BILINEAR", inputs, b.tensor([1, 1, 1, 2]), options, halfPixelCenters=True)
    check(b.save(tmp_path, y), x, size)


def test_softmax_applies_beta(tmp_path):
    b, x = Builder(), normal(2, 7)
    y = b.op("SOFTMAX", [b.input(x)], b.tensor(x.shape), "SoftmaxOptions", beta=2.5)
    check(b.save(tmp_path, y), x)


@pytest.mark.parametrize("keep", [False, True])
def test_fully_connected_flattens_its_input(tmp_path, keep):
    b, x = Builder(), normal(2, 3, 4)
    inputs = [b.input(x), b.constant(normal(5, 4 if keep else 12)), -1]
    out = b.tensor([2, 3, 5] if keep else [2, 5])
    y = b.op("FULLY_CONNECTED", inputs, out, "FullyConnectedOptions", keepNumDims=keep)
    check(b.save(tmp_path, y), x)


@pytest.mark.parametrize(
    ("padding", "kernel", "size"), [(SAME, 3, (8, 10)), (SAME, 4, (7, 9)), (VALID, 3, (9, 11))]
)
def test_transpose_conv(tmp_path, padding, kernel, size):
    b, x, shape = Builder(), normal(1, 4, 5, 3), [1, *size, 2]
    weight, bias = b.constant(normal(2, kernel, kernel, 3)), b.constant(normal(2))
    inputs = [b.constant(shape, "int32"), weight, b.input(x), bias]
    options = {"padding": padding, "strideH": 2, "strideW": 2}
    y = b.op("TRANSPOSE_CONV", inputs, b.tensor(shape), "TransposeConvOptions", **options)
    check(b.save(tmp_path, y), x)


def test_fp16_weights_depthwise_multiplier_and_prelu_at_another_input_shape(tmp_path):
    b = Builder()
    half = b.constant(normal(1, 3, 3, 6), "float16")
    weight = b.op("DEQUANTIZE", [half], b.tensor([1, 3, 3, 6]))
    inputs = [b.input(normal(1, 8, 8, 3), name="a/b:0"), weight, b.constant(normal(6))]
    options = {"padding": SAME, "strideH": 2, "strideW": 2, "depthMultiplier": 2}
    y = b.op(
        "DEPTHWISE_CONV_2D", inputs, b.tensor([1, 4, 4, 6]), "DepthwiseConv2DOptions", **options
    )
    y = b.op("PRELU", [y, b.constant(normal(1, 1, 6))], b.tensor([1, 4, 4, 6]))
    check(b.save(tmp_path, y), normal(2, 9, 12, 3), shapes={"a/b:0": (2, 9, 12, 3)})


def test_shape_arithmetic_is_folded(tmp_path):
    b, x = Builder(), normal(1, 3, 4, 2)
    source = b.input(x)
    shape = b.op("SHAPE", [source], b.tensor([4], "int32"), "ShapeOptions", outType=2)
    bounds = [b.constant([bound], "int32") for bound in (1, 3, 1)]
    size = b.op("STRIDED_SLICE", [shape, *bounds], b.tensor([2], "int32"), "StridedSliceOptions")
    size = b.op("MUL", [size, b.constant([2, 3], "int32")], b.tensor([2], "int32"), "MulOptions")
    y = b.op("RESIZE_BILINEAR", [source, size], b.tensor([1, 1, 1, 2]), "ResizeBilinearOptions")
    check(b.save(tmp_path, y), x)


def test_tensors_may_share_a_name(tmp_path):
    b, x = Builder(), normal(2, 3)
    first = b.op("TANH", [b.input(x)], b.tensor(x.shape, name="same"))
    second = b.op("EXP", [first], b.tensor(x.shape, name="same"))
    y = b.op("SUB", [first, second], b.tensor(x.shape, name="same"), "SubOptions")
    check(b.save(tmp_path, y, second), x)


# Only LiteRT's default kernels, XNNPACK's, have MediaPipe's operators.
def test_mediapipe_pool_and_unpool(tmp_path):
    b, x, small = Builder(), normal(1, 6, 8, 3), [1, 3, 4, 3]
    window = [2, 2, 2, 2, 2, 0, 0, 0, 0, 0]
    outputs = [b.tensor(small), b.tensor(small)]
    pooled, indices = b.op("MaxPoolingWithArgmax2D", [b.input(x)], outputs, custom=window)
    y = b.op("MaxUnpooling2D", [pooled, indices], b.tensor(x.shape), custom=window)
    check(b.save(tmp_path, y), x, kernels="AUTO", bound=0)


@pytest.mark.parametrize(
    ("padding", "kernel", "size"), [(1, 2, (8, 12)), (1, 3, (8, 12)), (2, 3, (9, 13))]
)
def test_mediapipe_transpose_conv(tmp_path, padding, kernel, size):
    b, x = Builder(), normal(1, 4, 6, 3)
    inputs = [b.input(x), b.constant(normal(2, kernel, kernel, 3)), b.constant(normal(2))]
    y = b.op("Convolution2DTransposeBias", inputs, b.tensor([1, *size, 2]), custom=[padding, 2, 2])
    check(b.save(tmp_path, y), x, kernels="AUTO")


def quantized_operator(b, op, dtype, x):
    """The output of `op` on a new input like `x`, 1x6x6x4."""
    random, middle = np.random.default_rng(1), 0 if dtype == "int8" else 128
    grid = {"scale": 0.05, "zero": middle - 7}
    source = b.input(x, **grid)

    def out(*shape, **other):
        return b.tensor(shape, dtype, **(other or {"scale": 0.07, "zero": middle + 3}))

    def weights(shape, axis):
        per_channel = dtype == "int8" and len(shape) == 4
        scale = random.uniform(0.001, 0.002, shape[axis] if per_channel else 1).astype("f")
        values = random.integers(-100, 100, shape) + middle
        return [
            b.constant(values, dtype, scale=scale, zero=middle, axis=axis * per_channel),
            b.constant(random.integers(-5000, 5000, shape[axis]), "int32", scale=scale * 0.05),
        ]

    slide = {"padding": SAME, "strideH": 2, "strideW": 2}
    match op:
        case "CONV_2D":
            inputs, fields = [source, *weights((5, 3, 3, 4), 0)], {"fusedActivationFunction": RELU6}
            return b.op(op, inputs, out(1, 3, 3, 5), "Conv2DOptions", **slide, **fields)
        case "DEPTHWISE_CONV_2D":
            inputs, fields = [source, *weights((1, 3, 3, 8), 3)], {"depthMultiplier": 2}
            return b.op(op, inputs, out(1, 3, 3, 8), "DepthwiseConv2DOptions", **slide, **fields)
        case "FULLY_CONNECTED":
            return b.op(op, [source, *weights((9, 144), 0)], out(1, 9), "FullyConnectedOptions")
        case "AVERAGE_POOL_2D" | "MAX_POOL_2D":
            fields = {"filterHeight": 3, "filterWidth": 3}
            return b.op(op, [source], out(1, 3, 3, 4, **grid), "Pool2DOptions", **slide, **fields)
        case "ADD" | "MUL":
            other = b.constant(x[:, ::-1], scale=0.01, zero=middle)
            return b.op(op, [source, other], out(*x.shape), f"{op.title()}Options")
        case "MEAN":
            return b.op(op, [source, b.constant([1, 2], "int32")], out(1, 4), "ReducerOptions")
        case "PAD":
            widths = b.constant([[0, 0], [1, 0], [0, 2], [0, 0]], "int32")
            return b.op(op, [source, widths], out(1, 7, 8, 4, **grid))
        case "RESIZE_BILINEAR":
            inputs = [source, b.constant([12, 24], "int32")]
            return b.op(op, inputs, out(1, 12, 24, 4, **grid), "ResizeBilinearOptions")
        case "SOFTMAX":
            y = out(*x.shape, scale=1 / 256, zero=middle - 128)
            return b.op(op, [source], y, "SoftmaxOptions", beta=1.0)
        case "LOGISTIC":
            return b.op(op, [source], out(*x.shape, scale=1 / 256, zero=middle - 128))
    return b.op(op, [source], out(*x.shape))


# fmt: off
QUANTIZED = [
    "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D", "ADD",
    "MUL", "MEAN", "PAD", "RESIZE_BILINEAR", "SOFTMAX", "LOGISTIC", "QUANTIZE", "RELU6",
    "HARD_SWISH",
]
# fmt: on


@pytest.mark.parametrize(("op", "dtype"), list(itertools.product(QUANTIZED, ["int8", "uint8"])))
def test_quantized_operator_is_within_one_step(tmp_path, op, dtype):
    b, limits = Builder(), np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (1, 6, 6, 4), dtype, True)
    path = b.save(tmp_path, quantized_operator(b, op, dtype, x))
    (out,), (ref,) = stock_tvm(import_model(path), x), litert(path, x, kernels=PLAIN)
    assert len(np.unique(ref)) > 2
    assert steps_apart(out, ref).max() <= 1


def test_every_unsupported_operator_is_listed(tmp_path):
    b, x = Builder(), normal(2)
    y = b.op("Mystery", [b.input(x)], b.tensor([2], name="first"), custom=[0])
    y = b.op("SKIP_GRAM", [y], b.tensor([2], name="second"))
    with pytest.raises(Error, match=r"Mystery \('first'\); SKIP_GRAM \('second'\)"):
        import_model(b.save(tmp_path, y))


def test_a_truncated_file_is_refused_wherever_it_ends(tmp_path):
    b, x = Builder(), normal(64)
    path = b.save(tmp_path, b.op("ADD", [b.input(x), b.constant(x)], b.tensor([64]), "AddOptions"))
    content = path.read_bytes()
    for length in range(1, len(content) - 16, 13):
        path.write_bytes(content[:length])
        with pytest.raises(Error, match="truncated"):
            import_model(path)


def test_a_huge_declared_tensor_is_refused(tmp_path):
    b = Builder()
    y = b.op("TANH", [b.input(normal(2))], b.tensor([2**20, 2**20]))
    with pytest.raises(Error, match="over the limit"):
        import_model(b.save(tmp_path, y))
