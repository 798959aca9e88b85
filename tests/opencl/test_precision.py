"""Whole models in float16, on a device that only stores it."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from support import graphs, onnx_models, relative_error, routes
from support.graphs import const, conv, emit, module
from support.tuning import command
from tvm import relax, te

import tvm_ext
from tvm_ext import api

op, nn = relax.op, relax.op.nn


def half(**options):
    return tvm_ext.target("desktop-gpu", precision="float16", **options)


def dtypes(model):
    return {each.name: each.workload.dtype for each in model.layers if each.workload}


@pytest.mark.parametrize("options", [{}, {"on_host": ["resize"]}])
def test_inputs_and_outputs_keep_their_types(options, tmp_path):
    network, x = routes.network(), graphs.random(1, 3, 16, 24)
    model = tvm_ext.compile(network, half(**options))
    model.save(tmp_path / "net.so")
    wide = {name for name, dtype in dtypes(model).items() if dtype == "float32"}
    assert wide == ({"resize_0"} if options else set())
    expected = tvm_ext.compile(network).run(x)
    for runner in (model, tvm_ext.load(tmp_path / "net.so")):
        for out, ref in zip(runner.run(x), expected, strict=True):
            assert out.dtype == "float32"
            assert 1e-6 < relative_error(out, ref) < 1e-2


def test_saved_weights_halve(tmp_path):
    mod, sizes = module(lambda x: op.matmul(x, const(1024, 1024)), x=(1, 1024)), []
    for target in (tvm_ext.target("desktop-gpu"), half()):
        tvm_ext.compile(mod, target).save(tmp_path / "net.so")
        sizes.append((tmp_path / "net.so").stat().st_size)
    assert sizes[0] - sizes[1] == pytest.approx(2 << 20, rel=0.02)


def halves(x):
    def weight(*shape):
        return relax.const((graphs.random(*shape) / 8).astype("float16"))

    first = emit(nn.relu(nn.conv2d(x.astype("float16"), weight(8, 8, 3, 3)) + weight(8, 1, 1)))
    parts = emit(op.split(first, 2, 1))
    joined = op.concat([parts[1] * weight(4, 1, 1), op.sigmoid(parts[0])], 1)
    return nn.softmax(op.matmul(op.reshape(joined, (1, 128)), weight(128, 5)))


def test_a_float16_model_takes_the_path_unasked():
    mod, x = module(halves, x=(1, 8, 6, 6)), graphs.random(1, 8, 6, 6)
    model = tvm_ext.compile(mod, "desktop-gpu")
    assert dtypes(model) == dict.fromkeys(["conv2d_0", "dense_0", "softmax_0"], "float16")
    assert [step.kind for step in model.layers[1].workload.epilogue] == ["bias", "relu"]
    (out,), (expected,) = model.run(x), tvm_ext.compile(mod).run(x)
    assert out.dtype == "float16"
    assert relative_error(out, expected) < 1e-2


def test_a_float32_model_that_ends_in_a_cast_does_not():
    mod = module(lambda x: conv(x, 8, 8).astype("float16"), x=(1, 8, 6, 6))
    assert dtypes(api.schedule(mod, tvm_ext.target("desktop-gpu"))) == {"conv2d_0": "float32"}


def test_a_weight_out_of_range_keeps_its_layer_in_float32():
    mod = module(lambda x: nn.softmax(op.matmul(x, const(16, 4, scale=1e6))), x=(3, 16))
    with pytest.warns(UserWarning, match="dense_0 stays in float32"):
        x, model = graphs.random(3, 16) * 1e-6, tvm_ext.compile(mod, half())
    assert dtypes(model) == {"dense_0": "float32", "softmax_0": "float16"}
    assert relative_error(model.run(x)[0], tvm_ext.compile(mod).run(x)[0]) < 2e-3


def test_a_layer_whose_results_overflow_can_be_pinned():
    mod, x = (
        module(lambda x: op.matmul(x, const(16, 4, scale=1e3)), x=(3, 16)),
        graphs.random(3, 16) * 1e2,
    )
    assert np.isinf(tvm_ext.compile(mod, half()).run(x)[0]).any()
    with tvm_ext.pin("dense_0", "float32"):
        graphs.assert_close(tvm_ext.compile(mod, half()).run(x), tvm_ext.compile(mod).run(x))


@pytest.mark.parametrize(
    ("spec", "precision", "able"),
    [
        ("avx2", "float16", "float32"),
        ("mali", "tf32", "float32, float16"),
        ({"kind": "cuda", "arch": "sm_75"}, "tf32", "float32, float16"),
        ({"kind": "cuda", "arch": "sm_87"}, "half", "float32, tf32, float16"),
    ],
)
def test_a_precision_that_the_target_lacks_is_refused(spec, precision, able):
    with pytest.raises(
        tvm_ext.Error, match=rf"cannot compute in '{precision}'\.\s+It has: {able}\."
    ):
        tvm_ext.target(spec, precision=precision)


def test_a_kernel_of_the_users_that_computes_in_halves_needs_the_extension():
    def square(x):
        return te.compute(x.shape, lambda i: x[i] * x[i])

    def body(x):
        return relax.BlockBuilder.current().emit_te(square, emit(x.astype("float16")))

    with pytest.raises(tvm_ext.Error, match=r"float16, which desktop-gpu lacks.\nAsk for"):
        tvm_ext.compile(module(body, x=(4,)), "desktop-gpu")


def test_check_names_the_layer_that_overflows_and_the_pin_that_mends_it(tmp_path, capsys):
    nodes = [
        make_node("MatMul", ["x", "up"], ["large"]),
        make_node("Relu", ["large"], ["kept"]),
        make_node("Softmax", ["x"], ["y"]),
    ]
    feed, weights = {"x": graphs.random(3, 16) * 100}, {"up": graphs.random(16, 4) * 1e3}
    onnx.save(onnx_models.model(nodes, feed, ("kept", "y"), weights), tmp_path / "net.onnx")
    np.savez(tmp_path / "in.npz", **feed)
    flags = [tmp_path / "net.onnx", "--target", "desktop-gpu", "--precision", "float16"]
    status, printed, _ = command(capsys, "check", *flags, "-i", tmp_path / "in.npz")
    assert status == 1
    remedy = printed.partition("overflow float16. Keep it in float32: ")[2].splitlines()[0].split()
    assert remedy == ["--pin", "dense_0=float32"]
    status, printed, errors = command(capsys, "check", *flags, *remedy, "-i", tmp_path / "in.npz")
    assert status == 0, printed + errors
