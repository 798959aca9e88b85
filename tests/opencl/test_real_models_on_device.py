"""Whole models that resize or unpool: on the device throughout, and with resize on the host."""

import pytest
from support import photos, real_model
from support.opencl import traffic
from support.references import WHOLE_MODEL, assert_match, litert, onnx_runtime
from support.unpooling import matches_but_for_ties, with_unpooling_exposed

import tvm_ext
from tvm_ext import zoo

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::tvm_ext.Notice")]


def wholly_on_the_device(mod, **pixels):
    """The model and the photos, once a run has copied nothing but its input and its outputs."""
    model = tvm_ext.compile(mod, "opencl")
    shape = model.signature.inputs[0].shape
    images = [photos.photo(name, shape, **pixels) for name in photos.NAMES]
    outputs, copies = traffic(model, images[0])
    assert {layer.device for layer in model.layers} == {"opencl"}
    assert copies == (1, len(outputs))
    return model, images


@pytest.mark.parametrize("name", ["espcn", "superres_pytorch_tutorial.onnx"])
def test_super_resolution(name):
    source = zoo.build(name) if name == "espcn" else real_model(name)
    model, images = wholly_on_the_device(source)
    for image in images:
        assert_match(model.run(image), onnx_runtime(source, image), WHOLE_MODEL)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("yolox_nano.onnx", None), ("yunet_n_dynamic.onnx", {"input": (1, 3, 160, 224)})],
)
def test_a_model_that_resizes(name, shapes):
    mod = tvm_ext.import_model(real_model(name), shapes)
    model, images = wholly_on_the_device(mod, high=255)
    for image in images:
        assert_match(model.run(image), onnx_runtime(real_model(name), image), WHOLE_MODEL)
    resizes = [layer.name for layer in model.layers if layer.implementation == "resize.gather"]
    assert len(resizes) == 2

    split = tvm_ext.compile(mod, tvm_ext.target("opencl", on_host="resize", strict=True))
    assert [layer.name for layer in split.layers if layer.device == "host"] == resizes
    outputs, copies = traffic(split, images[0])
    assert_match(outputs, model.run(images[0]), bound=0)
    assert copies == (1 + len(resizes), len(outputs) + len(resizes))


def test_a_model_that_unpools(tmp_path):
    original = real_model("mp_hair_segmentation.tflite")
    path = with_unpooling_exposed(original, tmp_path / "hair.tflite")
    model, images = wholly_on_the_device(path, channels_last=True)
    assert len(model.signature.outputs) == 1 + 2 * 3
    assert sum(matches_but_for_ties(model.run(image), litert(path, image)) for image in images)
