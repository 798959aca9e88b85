"""Models that are compiled once, beside their format's runtime at several sizes."""

import random

import numpy as np
import pytest
from onnx import numpy_helper
from support import qdq, real_model, references, tflite_models
from support.onnx_models import normal
from support.open_models import Graph
from support.references import WHOLE_MODEL, assert_match, onnx_runtime

import tvm_ext
from tvm_ext import zoo


def test_shape_arithmetic():
    g = Graph()
    h, w = g.size("x", 1), g.size("x", 2)
    half, wanted = g.Div(w, [2]), g.Concat([-1], h, w, axis=0)
    ones = g.ConstantOfShape(g.Shape(wanted), value=numpy_helper.from_array(np.int64([1])))
    count = g.Squeeze(g.Mul(h, w), [0])
    outputs = [
        g.Reshape("x", g.Concat([0], g.Mul(h, w), axis=0)),
        g.Reshape(g.Transpose("x", perm=[2, 0, 1]), [0, -1]),
        g.Slice("x", half, [2**62], [2]),
        g.Slice("x", [-2, 1], [-(2**62), 9], [1, 2], [-2, 3]),
        g.Add("x", g.Slice(normal(1, 50), [0], w, [1])),
        g.Expand(g.Slice("x", [0], [1], [1]), g.Where(g.Equal(wanted, g.Neg(ones)), ones, wanted)),
        g.Range(1, count, 2),
        g.Div("x", g.Cast(count, to=1)),
        g.ConstantOfShape(g.Concat(w, [2], axis=0)),
        g.Tile("x", g.Concat([1], w, [2], axis=0)),
        g.Gather("x", -1, axis=1),
        g.Concat("x", g.Neg("x"), axis=1),
        *g.Split("x", axis=2, num_outputs=2, count=2),
        g.Shape("x"),
        g.ReduceMean("x", [1, 2]),
        g.Softmax("x", axis=1),
        g.MatMul("x", g.Transpose("x", perm=[0, 2, 1])),
        *(g.Pad("x", [0, 1, 2, 0, -1, 1], mode=mode) for mode in ("constant", "edge", "reflect")),
    ]
    proto = g.model({"x": 3}, *outputs)
    model = tvm_ext.compile(proto, shapes={"x": ("n", "h=8", "w=9")})
    for shape in ((1, 8, 9), (2, 3, 3), (3, 13, 50), (1, 4, 16)):
        assert_match(model.run(x := normal(*shape)), onnx_runtime(proto, x))
    with pytest.raises(tvm_ext.Error, match=r"w=51: Add node.*min\(50,w\)"):
        model.run(normal(1, 8, 51))


def test_windows_and_resizes_that_depend_on_the_size():
    g = Graph()
    small = g.conv("x", 3, 8, auto_pad="SAME_UPPER", strides=[2, 3])
    like_x = g.Concat(g.Slice(g.Shape(small), [0], [2]), g.Slice(g.Shape("x"), [2], [4]), axis=0)
    outputs = [
        g.MaxPool(small, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
        g.MaxPool("x", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        g.Resize(small, "", "", like_x, mode="linear"),
        g.Resize(small, "", "", like_x, mode="nearest", nearest_mode="floor"),
        g.Resize("x", "", [1, 1, 0.5, 1.5], mode="cubic"),
        g.InstanceNormalization(small, normal(8), normal(8)),
    ]
    proto = g.model({"x": 4}, *outputs)
    model = tvm_ext.compile(proto, shapes={"x": (1, 3, "h=16", "w=20")})
    for size in ((16, 20), (3, 4), (37, 11), (10, 63)):
        assert_match(model.run(x := normal(1, 3, *size)), onnx_runtime(proto, x), 1e-4)


def test_attention_keeps_its_kernel():
    g = Graph()
    shape = g.Concat(g.size("x", 0), g.size("x", 1), [2, 8], axis=0)
    query, key, value = (
        g.Transpose(g.Reshape(g.MatMul("x", normal(16, 16, seed=at) / 4), shape), perm=order)
        for at, order in enumerate([[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]])
    )
    weights = g.Softmax(g.Add(g.MatMul(query, key), g.Unsqueeze("mask", [1, 2])))
    mixed = g.Reshape(g.Transpose(g.MatMul(weights, value), perm=[0, 2, 1, 3]), [0, 0, 16])
    proto = g.model({"x": 3, "mask": 2}, g.LayerNormalization(g.Add(mixed, "x"), normal(16)))
    model = tvm_ext.compile(proto, shapes={"x": ("n", "t", 16), "mask": ("n", "t=40")})
    assert {"attention.streaming", "norm.rows"} < {each.implementation for each in model.layers}
    for size in ((1, 40), (1, 1), (3, 7), (2, 300)):
        inputs = normal(*size, 16), normal(*size, seed=1)
        assert_match(model.run(*inputs), onnx_runtime(proto, *inputs))
    with pytest.raises(tvm_ext.Error, match="t is 5 in the input 'x', but 6 in 'mask'"):
        model.run(normal(1, 5, 16), normal(1, 6))


@pytest.mark.full
def test_quantized_layers_keep_their_bytes_under_an_open_batch():
    b = qdq.Builder()
    x = b.input(2, 16, 9, 7)
    y = b.rounded(b.node("Relu", b.conv(x, 24, 16, 1, 1)), zero=0)
    y = b.rounded(b.conv(y, 24, 1, 3, 3, group=24, pads=[1] * 4))
    y = b.rounded(b.node("Add", b.rounded(b.conv(y, 16, 24, 3, 3, pads=[1] * 4)), x))
    y = b.rounded(b.node("Mul", y, b.rounded(b.node("Sigmoid", y), 1 / 256, 0)))
    y = b.rounded(b.node("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]))
    y = b.rounded(b.node("MatMul", b.rounded(b.node("Flatten", y)), b.weight(192, 10, axis=1)))
    proto, fixed = b.model(y), tvm_ext.compile(b.model(y))
    by_batch = tvm_ext.compile(proto, shapes={"x0": ("n=3", 16, 9, 7)})
    assert "in float32" not in by_batch.explain()
    expected = [fixed.run(pair)[0] for pair in normal(7, 2, 16, 9, 7)]
    for count in (1, 3, 14):
        (out,) = by_batch.run(normal(14, 16, 9, 7)[:count])
        np.testing.assert_array_equal(out, np.concatenate(expected)[:count])


def test_dynamic_quantization_of_any_length():
    g, weights = Graph(), np.random.default_rng(0).integers(-63, 64, (40, 50)).astype("int8")
    steps, scale, zero = g.DynamicQuantizeLinear("x", count=3)
    proto = g.model({"x": 3}, g.Mul(g.Cast(g.MatMulInteger(steps, weights, zero), to=1), scale))
    model = tvm_ext.compile(proto, shapes={"x": ("n", "t=20", 40)})
    assert {"qdense.direct", "extreme.vector"} < {each.implementation for each in model.layers}
    for size in ((1, 20), (1, 1), (3, 7), (2, 101)):
        assert_match(model.run(x := normal(*size, 40)), onnx_runtime(proto, x))


def test_a_result_of_data_dependent_size_is_checked_too():
    g = Graph()
    pairs = g.Reshape("x", [-1, 2])
    proto = g.model({"x": 1}, g.NonZero(g.Relu(g.ReduceSum(pairs, [0]))))
    model = tvm_ext.compile(proto, shapes={"x": ("t",)})
    assert_match(model.run(x := normal(14)), onnx_runtime(proto, x))
    with pytest.raises(tvm_ext.Error, match="Reshape node"):
        model.run(normal(7))


def test_pytorchs_dims_and_what_its_trace_assumed():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Conv2d(3, 8, 3, 2, 1)

        def forward(self, x):
            y = torch.nn.functional.interpolate(self.conv(x), x.shape[2:], mode="bilinear")
            y = y.flatten(2).transpose(1, 2) + torch.arange(x.shape[2] * x.shape[3])[:, None] / 99
            return y[:, : x.shape[3] // 2] if x.shape[3] < 40 else -y

    net, dim = Net().eval(), torch.export.Dim
    dims = {"x": {2: 2 * dim("half", min=2, max=30), 3: dim.AUTO}}
    program = torch.export.export(net, (torch.ones(1, 3, 8, 12),), dynamic_shapes=dims)
    exported = tvm_ext.compile(program)
    named = tvm_ext.compile(net, shapes={"x": ("n", 3, "h=8", "w=12")})
    for model, shape in ((exported, (1, 3, 22, 7)), (named, (1, 3, 9, 39)), (named, (3, 3, 5, 6))):
        x = normal(*shape)
        assert_match(model.run(x), [net(torch.tensor(x)).detach().numpy()])
        with pytest.raises(tvm_ext.Error, match=r"=40: .*39"):
            model.run(normal(1, 3, 8, 40))
    with pytest.raises(tvm_ext.Error, match="x_2=9: PyTorch's trace"):
        exported.run(normal(1, 3, 9, 12))


def test_tflite(tmp_path):
    b = tflite_models.Builder()
    x, weights = b.input(normal(1, 8, 8, 3), name="x"), b.constant(normal(8, 3, 3, 3))
    options = {"padding": tflite_models.SAME, "strideH": 2, "strideW": 2}
    inputs = [x, weights, b.constant(normal(8))]
    small = b.op("CONV_2D", inputs, b.tensor((1, 4, 4, 8)), "Conv2DOptions", **options)
    shape = b.op("SHAPE", [x], b.tensor([4], "int32"), "ShapeOptions", outType=2)
    bounds = [b.constant([at], "int32") for at in (1, 3, 1)]
    size = b.op("STRIDED_SLICE", [shape, *bounds], b.tensor([2], "int32"), "StridedSliceOptions")
    large = b.op("RESIZE_BILINEAR", [small, size], b.tensor((1, 8, 8, 8)), "ResizeBilinearOptions")
    joined = b.op(
        "CONCATENATION", [large, x], b.tensor((1, 8, 8, 11)), "ConcatenationOptions", axis=3
    )
    path = b.save(tmp_path, joined)
    model = tvm_ext.compile(path, shapes={"x": ("n", "h", "w", 3)})
    assert any(each.implementation.startswith("conv2d.") for each in model.layers)
    for shape in ((1, 8, 8, 3), (2, 13, 22, 3), (1, 1, 3, 3)):
        image = normal(*shape)
        assert_match(model.run(image), references.litert(path, image, kernels="BUILTIN_REF"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "shape", "tried"),
    [
        ("resnet18", ("n", 3, 224, 224), [(3, 3, 224, 224), (1, 3, 224, 224)]),
        ("mobilenetv2", ("n", 3, "h", "w"), [(2, 3, 33, 71), (1, 3, 160, 224)]),
    ],
)
def test_built_in_models(name, shape, tried):
    model = tvm_ext.compile(name, shapes={"x": shape})
    for each in tried:
        x = normal(*each)
        assert_match(model.run(x), onnx_runtime(zoo.build(name, {"x": each}), x), WHOLE_MODEL)


@pytest.mark.full
def test_super_resolution_whose_file_pins_its_size():
    path = real_model("superres_pytorch_tutorial.onnx")
    model = tvm_ext.compile(path, shapes={"input": ("n", 1, "h", "w")})
    (whole,) = onnx_runtime(path, x := normal(1, 1, 224, 224))
    assert_match(model.run(x), [whole], WHOLE_MODEL)
    # Away from its new borders, a part of the image gives that part of the result.
    for height, width in ((16, 16), (101, 57)):
        (part,) = model.run(x[..., :height, :width])
        kept = np.s_[..., : 3 * (height - 5), : 3 * (width - 5)]
        assert part.shape == (1, 1, 3 * height, 3 * width)
        assert_match([part[kept]], [whole[kept]], WHOLE_MODEL)


@pytest.mark.full
def test_yunet():
    from skimage import data

    path, rng = real_model("yunet_n_dynamic.onnx"), random.Random(0)
    model = tvm_ext.compile(path, shapes={"input": (1, 3, "h=320", "w=320")})
    photo = np.tile(data.astronaut(), (3, 4, 1)).transpose(2, 0, 1)[None].astype("float32")
    drawn = [[32 * rng.randint(6, 20) - rng.randint(0, 1) for _ in "hw"] for _ in range(5)]
    for height, width in (*drawn, (1088, 1920)):
        x = photo[..., :height, :width]
        assert_match(model.run(x), onnx_runtime(path, x), WHOLE_MODEL)
