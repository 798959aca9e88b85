"""The built-in models."""

import numpy as np
import onnx
import pytest
from support.onnx_models import normal, single
from support.references import onnx_runtime

from tvm_ext import Error, zoo
from tvm_ext.frontends import import_model


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("mobilenetv2", 3_504_872),
        ("espcn", 59_657),
        ("convnext", 28_589_128),
        ("crnn", 4_132_645),
        # ViT-B/16's 86,567,656, but with positions for 8 patches instead of 196.
        pytest.param("vit", 86_567_656 - 188 * 768, marks=pytest.mark.full),
    ],
)
def test_architecture_and_weights(name, parameters):
    shape = (2, 1 if name in ("espcn", "crnn") else 3, 45, 67)
    model = zoo.build(name, {"x": shape})
    learnt = [t for t in model.graph.initializer if t.name.endswith((".weight", ".bias"))]
    assert sum(np.prod(tensor.dims) for tensor in learnt) == parameters
    (y,) = onnx_runtime(model, normal(*shape))
    assert 0.1 < y.std() < 10
    assert (y[0] - y[1]).std() > 0.02, "the output must depend on the input"


def test_the_encoder_mixes_its_tokens():
    tokens = np.array([[5, 30521, 7], [5, 0, 7]])
    (y,) = onnx_runtime(zoo.build("encoder", {"x": tokens.shape}), tokens)
    assert y.shape == (2, 3, 384)
    assert 0.02 < (y[0, 0] - y[1, 0]).std() < (y[0, 1] - y[1, 1]).std()


def test_weights_are_the_same_each_time():
    assert zoo.build("espcn") == zoo.build("espcn")


def test_a_file_wins_over_a_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert zoo.is_builtin("espcn")
    onnx.save(single("Relu", [3], outputs=["mine"]), "espcn")
    assert list(import_model("espcn")["main"].attrs["tvm_ext.output_names"]) == ["mine"]


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("resnet81", None, "Did you mean resnet18"),
        ("espcn", {"input": (1, 1, 8, 8)}, "no input named 'input'"),
        ("espcn", {"x": (1, 3, 8, 8)}, r"\[batch, 1, height, width\]"),
        ("vit", {"x": (1, 3, 15, 224)}, "at least 16 by 16"),
        ("encoder", {"x": (1, 2, 3)}, r"\[batch, length\]"),
    ],
)
def test_bad_requests(name, shapes, message):
    with pytest.raises(Error, match=message):
        import_model(name, shapes)
