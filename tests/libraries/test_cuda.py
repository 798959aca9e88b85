"""The CUDA schedules and the route to cuDNN: cross-compiled, and on hardware if there is any."""

import contextlib
import functools
import re

import numpy as np
import pytest
import tvm
from support import graphs, routes, sweep, trials
from support.opencl import DeviceCase, cases, staged_cases

import tvm_ext
from tvm_ext import api
from tvm_ext.autotvm import cuda_replay
from tvm_ext.codegen import shared_library
from tvm_ext.kernels import registry
from tvm_ext.runtime import saved
from tvm_ext.support.relax_utils import bindings
from tvm_ext.workloads import Conv2D, Dense, Relu, Resize, Step

SM_90 = {"kind": "cuda", "arch": "sm_90"}
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 6))]
NETWORK = routes.network()
needs_a_gpu = pytest.mark.skipif(not tvm.cuda().exist, reason="no NVIDIA GPU")


def on_cudnn(libs):
    """Layers as small as these would not go to the library by themselves."""
    return tvm_ext.pin("conv2d_3", "conv2d.cudnn") if libs else contextlib.nullcontext()


@pytest.mark.parametrize("libs", [[], ["cudnn"]])
def test_a_model_is_replayed_and_its_memory_all_planned(libs, tmp_path):
    with tvm_ext.pin("conv2d_2", "conv2d.winograd_f2x3"), on_cudnn(libs):
        plan = api.schedule(NETWORK, tvm_ext.target(SM_90, libs=libs))
    main = plan.lowered["main"].script()
    assert "cuda_graph.run_or_capture" in main
    # Only the kernels that read the input or write an output are launched apart.
    launches = [
        each.value.op for each in bindings(plan.lowered["main"]) if hasattr(each.value, "op")
    ]
    assert sum(isinstance(each, tvm.ir.GlobalVar) for each in launches) == 3 < len(plan.layers)
    assert any(".cudnn" in layer.implementation for layer in plan.layers) == bool(libs)
    executable = plan.executable()
    assert "AllocWorkspace" not in executable.mod.imports[0].inspect_source()
    shared_library.save_model(executable, plan.manifest.arch, tmp_path / "net.so")
    assert saved.read_manifest(tmp_path / "net.so").libs == libs


@pytest.mark.parametrize(
    ("dtype", "ours"), [("float32", True), ("float16", True), ("bfloat16", False)]
)
def test_plain_tvm_compile_leaves_only_bfloat16_to_tvm(dtype, ours):
    mod = graphs.module(lambda x: routes.nn.softmax(x.astype(dtype)), x=(4, 4096))
    source = tvm.compile(mod, tvm.target.Target(SM_90)).mod.imports[0].imports[0].inspect_source()
    assert ("max_lanes" in source) == ours


def test_a_scalar_condition_on_vectors_keeps_its_type():
    linear = Resize((1, 4, 4, 6), (1, 4, 8, 12), (1, 1, 2, 2), "linear")
    for case in cases(linear, tvm_ext.target(SM_90)):
        with case.target:
            source = case.build().imports[0].inspect_source()
        assert "float4" in source
        assert not re.search(r"float4 \w+ = make_ushort4", source)


@pytest.mark.parametrize(("outputs", "whole"), [(22, False), (24, True)])
def test_only_aligned_vectors_are_stored_whole(outputs, whole):
    dense, target = Dense((7, 41), outputs), tvm_ext.target(SM_90)
    knobs = {"tile": (2, 2), "group": (4, 1), "slices": 1}
    (packed,) = (it for it in registry.implementations(dense, target) if it.name == "dense.packed")
    case = DeviceCase(packed, dense, target, knobs=knobs)
    with target:
        assert ("*(float4*)(out" in case.build().imports[0].inspect_source()) == whole


def test_cudnn_declines_what_it_would_compute_differently():
    target, shape = tvm_ext.target(SM_90, libs=["cudnn"]), (1, 2, 4, 4)
    for workload, reason in (
        (Conv2D(shape, 2, (2, 2), transposed=True), "transposed"),
        (Resize(shape, (1, 2, 8, 8), (1, 1, 2, 2)), "bilinear"),
        (Resize((1, 2, 4, 400), (1, 2, 8, 800), (1, 1, 2, 2), "linear"), "too coarse"),
    ):
        assert reason in registry.declined(workload, target)[f"{workload.op}.cudnn"]
        assert not any(each.library for each in registry.implementations(workload, target))


@needs_a_gpu
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("knobs", ["default", "random", "staged"])
def test_the_sweep_of_our_schedules(seed, knobs):
    target = tvm_ext.target("cuda")
    drawn = [sweep.draw(kind, 4, f"{knobs} {seed}") for kind in sweep.KINDS]
    chosen = None if knobs == "default" else seed
    make = staged_cases if knobs == "staged" else cases
    routes.check_all([case for each in drawn for case in make(each, target, chosen)], tvm.cuda())


@needs_a_gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("knobs", ["default", "random", "staged"])
def test_our_kernels_are_clean_under_the_sanitizer(tool, knobs):
    trials.sanitize(tool, f"{__file__}::test_the_sweep_of_our_schedules[{knobs}-0]")


@needs_a_gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep_on_cudnn(seed):
    target = tvm_ext.target("cuda", libs=["cudnn"], tf32=seed == 1)
    variants = routes.library_variants(target, seed)
    routes.check_all([DeviceCase(it, work, target, to) for it, work, to in variants], tvm.cuda())


@needs_a_gpu
def test_cudnn_is_strict_and_samples_exactly():
    target, steps = tvm_ext.target("cuda", libs=["cudnn"]), (Step("bias"), Step("relu"))
    workloads = [
        Conv2D((8, 256, 14, 14), 256, (3, 3), padding=(1, 1, 1, 1), epilogue=steps),
        Conv2D((2, 64, 28, 28), 64, (5, 5), padding=(2, 2, 2, 2)),
        Resize((2, 3, 64, 61), (2, 3, 128, 103), (1, 1, 2, 1.7), "linear"),
        Resize((1, 3, 1, 5), (1, 3, 3, 9), (1, 1, 3, 1.8), "linear", "align_corners"),
    ]
    found = [case for each in workloads for case in cases(each, target)]
    routes.check_all([case for case in found if case.kernel.implementation.library], tvm.cuda())


@needs_a_gpu
@pytest.mark.parametrize(
    "workload",
    [Relu((37,)), Conv2D((1, 16, 3, 3), 16, (1, 1), epilogue=(Step("bias"), Step("relu")))],
)
def test_relu_keeps_a_nan(workload):
    found = cases(workload, tvm_ext.target("cuda", libs=["cudnn"]))
    for case, function in zip(found, routes.linked(found), strict=True):
        case.arguments[0].flat[0] = np.nan
        nans = np.isnan(case.run(function, tvm.cuda())).sum()
        assert nans == (1 if isinstance(workload, Relu) else 16), case.kernel.implementation.name


@needs_a_gpu
@pytest.mark.parametrize("libs", [[], ["cudnn"]])
def test_the_timed_graph_holds_the_kernels(libs):
    conv = Conv2D((1, 16, 12, 12), 16, (3, 3), padding=(1, 1, 1, 1))
    found, device = cases(conv, tvm_ext.target("cuda", libs=libs)), tvm.cuda()
    for case, function in zip(found, routes.linked(found), strict=True):
        blank = np.full(case.kernel.out_shape, np.nan, "float32")
        tensors = [tvm.runtime.tensor(each, device) for each in (*case.arguments, blank)]
        with cuda_replay.captured(device, [functools.partial(function, *tensors)] * 2) as replay:
            device.sync()
            tensors[-1].copyfrom(blank)
            replay(2)
            case.check(tensors[-1].numpy())


@needs_a_gpu
def test_a_failed_capture_leaves_the_device_usable():
    (case, *_), device = cases(Relu((37,)), tvm_ext.target("cuda")), tvm.cuda()
    (function,) = routes.linked([case])
    calls = [functools.partial(case.run, function, device)]
    with pytest.raises(RuntimeError), cuda_replay.captured(device, calls):
        pass
    case.check(case.run(function, device))


@needs_a_gpu
@pytest.mark.parametrize("options", [{}, {"libs": ["cudnn"]}, {"on_host": ["resize"]}])
def test_a_whole_model_is_replayed_on_new_inputs(options, tmp_path):
    with on_cudnn(options.get("libs")):
        model = tvm_ext.compile(NETWORK, tvm_ext.target("cuda", **options))
    model.save(tmp_path / "net.so")
    on_cpu, loaded = tvm_ext.compile(NETWORK), tvm_ext.load(tmp_path / "net.so")
    for seed in range(3):
        x = graphs.random(1, 3, 16, 24, seed=seed)
        for runner in (model, loaded):
            graphs.assert_close(runner.run(x), on_cpu.run(x))
