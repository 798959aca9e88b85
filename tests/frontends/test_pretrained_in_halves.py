"""In float16, pretrained classifiers give float32's top class on photos."""

import pytest
import tvm
from support import photos

import tvm_ext

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


def resnet50():
    return tvm_ext.import_model("resnet50:pretrained"), {"low": -2.0, "high": 2.4}


def vit():
    import torch
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    example = (torch.zeros(1, 3, 224, 224),)
    return tvm_ext.import_model(model.eval(), example_inputs=example), {"low": -1.0}


@pytest.mark.parametrize("build", [resnet50, vit])
@pytest.mark.parametrize("kind", ["opencl", "cuda"])
def test_the_top_class(kind, build):
    if kind == "cuda" and not tvm.cuda().exist:
        pytest.skip("no NVIDIA GPU")
    mod, pixels = build()
    single = tvm_ext.compile(mod)
    half = tvm_ext.compile(mod, tvm_ext.target(kind, precision="float16"))
    assert {each.workload.dtype for each in half.layers if each.workload} == {"float16"}
    for name in photos.NAMES:
        image = photos.photo(name, (1, 3, 224, 224), **pixels)
        assert half.run(image)[0].argmax() == single.run(image)[0].argmax(), name
