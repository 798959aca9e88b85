"""Third-party and built-in models, on photos, against ONNX Runtime and LiteRT."""

import numpy as np
import pytest
from support import photos, real_model
from support.references import (
    WHOLE_MODEL,
    assert_match,
    litert,
    onnx_runtime,
    steps_apart,
)
from support.unpooling import matches_but_for_ties, with_unpooling_exposed

import tvm_ext
from tvm_ext import zoo

pytestmark = pytest.mark.filterwarnings("ignore::tvm_ext.Notice")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def compiled(model, shapes=None, **pixels):
    """The compiled model, and each photo as its input."""
    module = tvm_ext.import_model(model, shapes)
    kind = module["main"].params[0].ty
    shape, last = [int(size) for size in kind.shape.values], str(model).endswith(".tflite")
    images = [
        photos.photo(name, shape, channels_last=last, dtype=str(kind.dtype), **pixels)
        for name in photos.NAMES
    ]
    return tvm_ext.compile(module), images


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("mnist_cntk.onnx", 0, 255),
        slow("superres_pytorch_tutorial.onnx", 0, 1),
        ("tiny_resnet8_f32.tflite", 0, 255),
        slow("tiny_vww_f32.tflite", 0, 1),
        slow("mp_face_short_f16.tflite", -1, 1),
        slow("ultraface_rfb320.onnx", -1, 1),
        slow("yolox_nano.onnx", 0, 255),
        slow("yunet_n_dynamic.onnx", 0, 255),
    ],
)
def test_float_model(name, low, high):
    path = real_model(name)
    shapes = {"input": (1, 3, 160, 224)} if "dynamic" in name else None
    model, images = compiled(path, shapes, low=low, high=high)
    reference = litert if path.suffix == ".tflite" else onnx_runtime
    for image in images:
        assert_match(model.run(image), reference(path, image), WHOLE_MODEL)


@pytest.mark.full
def test_model_that_unpools(tmp_path):
    """The bound holds, unless rounding has decided a pool's tie the other way."""
    path = with_unpooling_exposed(
        real_model("mp_hair_segmentation.tflite"), tmp_path / "hair.tflite"
    )
    model, images = compiled(path)
    assert sum(matches_but_for_ties(model.run(image), litert(path, image)) for image in images)


@pytest.mark.parametrize(
    ("name", "low"), [("tiny_resnet8_int8.tflite", -128), slow("deeplabv3_dm05_uint8.tflite", 0)]
)
def test_quantized_tflite_model(name, low):
    path = real_model(name)
    model, images = compiled(path, low=low, high=low + 255)
    ours = np.stack([model.run(image)[0] for image in images])
    default, plain = (
        np.stack([litert(path, image, kernels=kernels)[0] for image in images])
        for kernels in ("AUTO", "BUILTIN_REF")
    )
    assert len(np.unique(default)) > 2
    assert steps_apart(ours, default).mean() <= 1 + 3 * steps_apart(plain, default).mean()
    if ours.dtype == np.int64:
        # Class labels have no steps, so count the pixels that differ as well.
        assert np.mean(ours != default) <= 0.001 + 3 * np.mean(plain != default)


def test_quantized_onnx_model():
    import onnx

    path = real_model("mnist_12_int8.onnx")
    graph = onnx.load(path).graph
    (scale,) = (tensor for tensor in graph.initializer if tensor.name == graph.node[-1].input[1])
    model, images = compiled(path, high=255)
    ours = np.stack([model.run(image)[0] for image in images])
    plain, optimized = (
        np.stack([onnx_runtime(path, image, optimized=flag)[0] for image in images])
        for flag in (False, True)
    )
    step = onnx.numpy_helper.to_array(scale)
    assert len(np.unique(plain)) > 2
    assert np.abs(ours - plain).mean() <= step + 3 * np.abs(optimized - plain).mean()


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet18:pretrained", "resnet50:pretrained"])
def test_pretrained_resnet(name):
    try:
        proto = zoo.build(name)
    except tvm_ext.Error as error:
        pytest.skip(str(error))
    model, images = compiled(proto, low=-2.0, high=2.4)
    for image in images:
        assert_match(model.run(image), onnx_runtime(proto, image), WHOLE_MODEL)
    # ImageNet's classes 281 to 285 are cats, as Chelsea is.
    assert 281 <= model.run(images[photos.NAMES.index("chelsea")])[0].argmax() <= 285
