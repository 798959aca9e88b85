"""Choosing a model's outputs, which cuts it before an operator that is refused."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support import onnx_models, tflite_models
from support.caffe_nets import Net
from support.onnx_models import normal
from support.references import assert_match
from support.tuning import command

import tvm_ext
from tvm_ext import Error

X = normal(1, 2, 3, 4)


def in_onnx(folder):
    nodes = [
        helper.make_node("Tanh", ["x"], ["first"]),
        helper.make_node("Relu", ["first"], ["second"]),
        helper.make_node("Strange", ["second", "more"], ["y"], domain="mine"),
    ]
    onnx.save(onnx_models.model(nodes, {"x": X, "more": X}), folder / "net.onnx")
    return folder / "net.onnx", "first", "second"


def in_tflite(folder):
    built = tflite_models.Builder()
    x, more = built.input(X, name="x"), built.input(X)
    first = built.op("TANH", [x], built.tensor(X.shape, name="first"))
    more = built.op("Strange", [more], built.tensor(X.shape), custom=b"")
    second = built.op("RELU", [first], built.tensor(X.shape, name="second"))
    return (
        built.save(folder, built.op("ADD", [second, more], built.tensor(X.shape))),
        "first",
        "second",
    )


def in_caffe(folder):
    net = Net('input: "x" input_shape { dim: [1, 2, 3, 4] }')
    net.add("ReLU", net.add("TanH", "x", tops=["first"]), tops=["second"])
    net.add("Strange", "second", "strange_param { odd: [1, 2] }")
    return net.save(folder), "first", "second"


def in_pytorch(folder):
    torch = pytest.importorskip("torch")

    class Strange(torch.nn.Module):
        def forward(self, x):
            second = x.tanh().relu()
            return {"second": second, "y": torch.linalg.svdvals(second)}

    torch.export.save(torch.export.export(Strange(), (torch.tensor(X),)), folder / "net.pt2")
    return folder / "net.pt2", "tanh", "second"


@pytest.mark.parametrize("write", [in_onnx, in_tflite, in_caffe, in_pytorch])
def test_a_model_is_cut(write, tmp_path, capsys):
    path, first, second = write(tmp_path)
    with pytest.raises(Error, match=r"unsupported operators(.|\n)*--output-names"):
        tvm_ext.import_model(path)
    model = tvm_ext.compile(path, output_names=[second, first])
    assert [each.name for each in (*model.signature.inputs, *model.signature.outputs)] == [
        "x",
        second,
        first,
    ]
    assert_match(model.run(X), [np.tanh(X).clip(0), np.tanh(X)])
    assert command(capsys, "check", path, "--output-names", f"{second}, {first}")[0] == 0
    with pytest.raises(Error, match=r"no tensor named 'secnd'\.\nDid you mean second"):
        tvm_ext.import_model(path, output_names="secnd")


def test_every_command_takes_the_flags(tmp_path, capsys):
    net = Net('input: "x" input_shape { dim: [1, 2, 3, 4] }')
    net.add("Strange", net.add("Softmax", "x", tops=["second"]))
    path = net.save(tmp_path)
    text = path.with_suffix(".prototxt").rename(tmp_path / "structure.txt")
    flags = ["--output-names", "second", "--prototxt", text]
    for name, *others in (
        ["compile", "-o", tmp_path / "net.so"],
        ["run"],
        ["explain"],
        ["export", "-o", tmp_path / "exported"],
        ["bench", "--rounds", 1, "--against", "onnxruntime"],
        ["tune", "-o", tmp_path / "log.jsonl", "--trials", 1],
    ):
        status, printed, errors = command(capsys, name, path, *flags, *others)
        assert status == 0, (name, errors)
    assert " ".join(map(str, flags)) in printed
    assert "already compiled" in command(capsys, "run", tmp_path / "net.so", *flags)[2]
    assert "would replace" in command(capsys, "compile", path, *flags, "-o", text)[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_names": []}, "Give a list of names"),
        ({"output_names": [0]}, "Give a list of names"),
        ({"output_names": ["y", "y"]}, "named twice"),
        ({"signature": "serve"}, "Only a SavedModel has a signature"),
        ({"prototxt": "net.prototxt"}, "Only a Caffe model has a prototxt"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Error, match=message):
        tvm_ext.compile("espcn", **options)
