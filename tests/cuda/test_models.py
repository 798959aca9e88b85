"""Whole models on an NVIDIA GPU: each precision, the libraries, and tensors that stay on it."""

import contextlib

import numpy as np
import pytest
import tvm
from support import graphs, relative_error, routes, sweep, trials
from support.graphs import const, module

import tvm_ext
from tvm_ext import api

needs_a_gpu = pytest.mark.skipif(not tvm.cuda().exist, reason="no NVIDIA GPU")
op, SM_90 = routes.op, {"kind": "cuda", "arch": "sm_90"}
BOUNDS = {"float32": 5e-4, "tf32": 5e-3, "float16": 5e-3}


def implementations(name, precision, **shapes):
    mod = tvm_ext.import_model(name, shapes)
    plan = api.schedule(mod, tvm_ext.target(SM_90, precision=precision))
    return plan, [each.implementation for each in plan.layers]


def test_a_convnext_keeps_channels_last_from_end_to_end():
    plan, names = implementations("convnext", "float16", x=(1, 3, 32, 32))
    # Only the result's cast is left.
    assert [at for at, name in enumerate(names) if name == "generic"] == [len(names) - 1]
    source = plan.executable().mod.imports[0].imports[0].inspect_source()
    assert source.count("struct Product") == 1
    assert "__restrict__" not in source


@pytest.mark.parametrize(("rows", "taken"), [(64, False), (8192, True)])
def test_a_library_takes_only_the_layers_where_it_should_win(rows, taken):
    mod = module(lambda x: op.matmul(x, const(768, 2304)) + const(2304), x=(rows, 768))
    plan = api.schedule(mod, tvm_ext.target(SM_90, libs=["cublas"], precision="float16"))
    assert ("dense.cublas" in [each.implementation for each in plan.layers]) == taken
    plan.executable()


def test_a_pin_keeps_a_layer_out_of_tf32():
    mod = module(lambda x: op.matmul(op.matmul(x, const(32, 32)), const(32, 8)), x=(40, 32))
    with tvm_ext.pin("dense_1", "float32"):
        plan = api.schedule(mod, tvm_ext.target(SM_90, tf32=True))
    assert [each.implementation for each in plan.layers] == ["dense.gemm_tf32", "dense.gemm"]


@needs_a_gpu
@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("name", ["mixed", "crnn", "encoder"])
def test_a_saved_model_agrees_with_the_cpu(name, precision, tmp_path):
    mod = routes.network() if name == "mixed" else tvm_ext.import_model(name)
    tvm_ext.compile(mod, tvm_ext.target("cuda", precision=precision)).save(tmp_path / "net.so")
    loaded, on_cpu = tvm_ext.load(tmp_path / "net.so"), tvm_ext.compile(mod)
    for seed in range(3):
        (port,) = loaded.signature.inputs
        x = (
            np.abs(graphs.random(*port.shape, seed=seed)) * (1 + 999 * (name == "encoder"))
        ).astype(port.dtype)
        for out, expected in zip(loaded.run(x), on_cpu.run(x), strict=True):
            assert relative_error(out, expected) < BOUNDS[precision]


@needs_a_gpu
@pytest.mark.parametrize("precision", BOUNDS)
def test_the_sweep_on_the_libraries(precision):
    target = tvm_ext.target("cuda", libs=["cudnn", "cublas"], precision=precision)
    kinds = [sweep.general, sweep.pointwise, sweep.dense, sweep.matmul, sweep.transposed_matmul]
    dtype = "float16" if precision == "float16" else "float32"
    found = [
        it
        for seed in range(4)
        for it in trials.drawn(kinds, target, 2 * seed, dtype, lambda x: x.library, 8)
    ]
    assert {each.task.implementation.library for each in found} == {"cudnn", "cublas"}
    for trial, function in zip(found, routes.linked(found), strict=True):
        trial.check(trial.run(function, tvm.cuda()))


@needs_a_gpu
@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_device_tensors_go_in_and_out_on_the_callers_stream(name):
    library, network = pytest.importorskip(name), routes.network()
    model, on_cpu = tvm_ext.compile(network, "cuda"), tvm_ext.compile(network)
    placing = {"device": "cuda"} if name == "torch" else {}
    stream = library.cuda.Stream(**{} if placing else {"non_blocking": True})
    using = library.cuda.stream(stream) if placing else stream
    runs, busy = [], library.ones((4096, 4096), dtype=library.float32, **placing)
    library.cuda.synchronize() if placing else library.cuda.Device().synchronize()
    for seed, context in enumerate([contextlib.nullcontext(), using, using, using]):
        x = graphs.random(1, 3, 16, 24, seed=seed)
        with context:
            # On another stream, the model would not wait for this slow product.
            late = library.asarray(x, **placing) * ((busy @ busy)[0, 0] / 4096)
            outputs = model.run(late)
            assert {type(each) for each in outputs} == {type(late)}
            runs.append((x, outputs, [each.tolist() for each in outputs]))
    for x, outputs, at_once in runs:
        graphs.assert_close([np.float32(each) for each in at_once], on_cpu.run(x))
        assert [each.tolist() for each in outputs] == at_once
    graphs.assert_close(model.run(x), on_cpu.run(x))

    wide = library.zeros((1, 3, 16, 48), dtype=library.float32, **placing)
    for wrong, cause in (
        (wide[..., ::2], "cannot be read where it lies"),
        (wide, "has the shape"),
        (library.zeros(x.shape, dtype=library.float16, **placing), "is float16"),
    ):
        with pytest.raises(tvm_ext.Error, match=cause):
            model.run(wrong)
