"""`tvm_ext.check` and `tvm-ext check`."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from support import boards as lab
from support import real_model
from support.onnx_models import model, normal, single
from support.tflite_models import SAME, Builder
from tvm import te, topi

import tvm_ext
from tvm_ext import Error, cli
from tvm_ext.accuracy.bounds import Judge

pytestmark = pytest.mark.usefixtures("own_strategies")
X = normal(1, 3, 8, 8)
WIDTHS = (3, 6, 5, 4)


def in_onnx():
    nodes, weights = [], {}
    for at in range(3):
        weights[f"w{at}"] = normal(WIDTHS[at + 1], WIDTHS[at], 3, 3, seed=at)
        weights[f"s{at}"] = abs(normal(WIDTHS[at + 1], 1, 1)) + 2
        nodes.append(
            make_node("Conv", [f"r{at - 1}" if at else "x", f"w{at}"], [f"c{at}"], pads=[1] * 4)
        )
        nodes.append(make_node("Mul", [f"c{at}", f"s{at}"], [f"m{at}"]))
        nodes.append(make_node("Relu", [f"m{at}"], [f"r{at}"]))
    return model(nodes, {"x": X}, ["r2"], weights)


def in_tflite(folder):
    b = Builder()
    value, slide = b.input(X.transpose(0, 2, 3, 1)), {"padding": SAME, "strideH": 1, "strideW": 1}
    for at in range(3):
        width = WIDTHS[at + 1]
        operands = [value, b.constant(normal(width, 3, 3, WIDTHS[at])), b.constant(normal(width))]
        value = b.op(
            "CONV_2D",
            operands,
            b.tensor([1, 8, 8, width]),
            "Conv2DOptions",
            fusedActivationFunction=1,
            **slide,
        )
    return b.save(folder, value)


def in_pytorch():
    nn = pytest.importorskip("torch").nn
    layers = [
        [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()]
        for a, b in itertools.pairwise(WIDTHS)
    ]
    return nn.Sequential(*(each for group in layers for each in group)).eval()


def spoil_the_second_convolution(*, forgets_epilogue=False):
    def compute(cfg, w, data, weight, *operands):
        out = topi.nn.conv2d_nchw(data, weight, w.strides, w.padding, w.dilation)
        return out if forgets_epilogue else te.compute(out.shape, lambda *at: out[at] * 1.05)

    @tvm_ext.register_strategy("conv2d", "cpu")
    def strategy(workload, target):
        found, fuses = tvm_ext.OpStrategy(), {"bias", "relu"} if forgets_epilogue else set()
        if workload.out_shape[1] == 5:
            found.add_implementation(compute, lambda *_: None, "conv2d.mine", 99, fuses=fuses)
        return found


@pytest.mark.parametrize("kind", ["onnx", "tflite", "pytorch"])
def test_a_wrong_strategy_is_named(tmp_path, kind):
    source = {"onnx": in_onnx, "tflite": lambda: in_tflite(tmp_path), "pytorch": in_pytorch}[kind]()
    options = {"example_inputs": np.zeros_like(X)} if kind == "pytorch" else {}
    report = tvm_ext.check(source, **options)
    assert report and report.first_difference is None
    assert 0 < report.outputs[0].error < 1e-5
    spoil_the_second_convolution()
    report = tvm_ext.check(source, **options)
    assert not report
    assert report.first_difference.layers["conv2d_1"] == "conv2d.mine"
    assert not {"conv2d_0", "conv2d_2"} & set(report.first_difference.layers)


def test_a_fault_in_a_fused_step_is_named():
    spoil_the_second_convolution(forgets_epilogue=True)
    first = tvm_ext.check(in_onnx()).first_difference
    assert (first.layers, first.node) == ({"conv2d_1": "conv2d.mine"}, "Relu node 'r1'")


def test_a_wrong_converter_is_named(monkeypatch):
    from tvm_ext.frontends.onnx import ops as onnx_ops

    nodes = [
        make_node("Sin", ["x"], ["a"]),
        make_node("Cos", ["a"], ["b"]),
        make_node("Exp", ["b"], ["y"]),
    ]
    monkeypatch.setitem(onnx_ops.CONVERTERS, "Cos", onnx_ops.CONVERTERS["Cosh"])
    assert "The first layer that differs: Cos node 'b', by" in str(
        tvm_ext.check(model(nodes, {"x": X}))
    )


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    onnx.save(in_onnx(), "m.onnx")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(["check", *map(str, arguments)])
        return stop.value.code, "".join(capfd.readouterr())

    return run


def test_the_command(command):
    np.save("in.npy", normal(2, 3, 9, 5))
    code, text = command(
        "m.onnx", "-i", "in.npy", "--input-shapes", "x:[2,3,9,5]", "--target", "opencl"
    )
    assert code == 0
    assert "OK: the model agrees with ONNX Runtime on the given inputs." in text
    spoil_the_second_convolution()
    code, text = command("m.onnx")
    assert code == 1
    assert "'r2'" in text and "DIFFERS" in text and "differs: conv2d_1 (conv2d.mine)" in text
    tvm_ext.compile("m.onnx").save("m.so")
    assert "already compiled" in command("m.so")[1]


def test_on_a_board():
    with lab.emulated_board(lab.unique_key()) as board, board.connect() as session:
        assert tvm_ext.check(in_onnx(), inputs={"x": X}, board=session)
        ids = np.array([1, 0])
        lookup = model(
            [make_node("Gather", ["table", "x"], ["y"], "n")],
            {"x": ids},
            weights={"table": normal(2)},
        )
        remote = session.load(tvm_ext.compile(lookup, session.cpu))
        with pytest.raises(Error, match="Gather node 'n', an index is out of range"):
            remote.run(ids + 1)


@pytest.mark.parametrize("name", ["tiny_resnet8_int8.tflite", "mnist_12_int8.onnx"])
def test_a_quantized_model_has_its_own_bound(name):
    (verdict,) = tvm_ext.check(real_model(name)).outputs
    assert verdict.ok and verdict.measure == "mean error in steps"


def test_what_counts_as_a_difference():
    plain, rounded = Judge(5e-4, False), Judge(5e-4, True)
    labels, steps = np.arange(100_000), np.arange(-50, 50, dtype=np.int8)
    assert not plain("y", np.where(labels == 7, 8, labels), labels).ok
    assert not plain("y", X.astype("f8"), X).ok
    assert not plain("y", np.where(X > 2, np.nan, X), X).ok
    assert rounded("y", steps + 1, steps, steps).ok
    assert not rounded("y", steps + 2, steps, steps).ok
    assert rounded("y", steps + 2, steps, steps - 1).ok
    assert not rounded("y", np.where(X > 2, np.nan, X), X, X).ok


def test_a_model_that_the_reference_cannot_run():
    with pytest.raises(Error, match="ONNX Runtime cannot run the model"):
        tvm_ext.check(single("Add", X, normal(3), opset=6, broadcast=1, axis=1))
