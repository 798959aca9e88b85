"""The route to MIOpen: against a stand-in on the CPU, cross-compiled, and on hardware if any."""

import ctypes
import gc

import numpy as np
import pytest
import tvm
from support import graphs, routes
from support.kernels import Case
from support.opencl import DeviceCase

import tvm_ext
from tvm_ext.kernels import registry
from tvm_ext.workloads import Conv2D, Relu, Softmax

GFX90A = {"kind": "rocm", "mcpu": "gfx90a"}
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 8))]
WINOGRAD, GEMM = 3, 0
needs_a_gpu = pytest.mark.skipif(not tvm.rocm().exist, reason="no AMD GPU, or no ROCm in this TVM")


@pytest.fixture
def miopen(stand_in, monkeypatch):
    monkeypatch.setenv("TVM_EXT_MIOPEN_LIBRARY", stand_in("miopen"))
    library = ctypes.CDLL(stand_in("miopen"))
    counter(library, "database").value = 0
    return library


def counter(miopen, name):
    return ctypes.c_int.in_dll(miopen, f"stand_in_{name}")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep_on_a_stand_in(miopen, seed):
    rocm, cpu = tvm_ext.target(GFX90A, libs=["miopen"]), tvm_ext.target("host")
    variants = routes.library_variants(rocm, seed)
    cases = [Case(it, workload, cpu, seed, arrives=arrives) for it, workload, arrives in variants]
    assert {case.workload.op for case in cases} == {"conv2d", "softmax", "relu"}
    routes.check_all(cases, libraries_of=rocm)


@pytest.mark.parametrize(
    ("winograd", "in_database", "algorithm", "searches"),
    [
        (True, 0, WINOGRAD, 1),
        (False, 0, GEMM, 1),
        (True, 3, WINOGRAD, 0),
        (False, 3, GEMM, 0),
        (False, 1, GEMM, 1),
    ],
)
def test_it_takes_the_fastest_algorithm_allowed(miopen, winograd, in_database, algorithm, searches):
    rocm = tvm_ext.target(GFX90A, libs=["miopen"], winograd=winograd)
    conv = Conv2D((1, 4, 6, 6), 4, (3, 3))
    case = Case(registry.implementations(conv, rocm)[0], conv, tvm_ext.target("host"))
    counter(miopen, "database").value, counter(miopen, "searches").value = in_database, 0
    routes.check_all([case], libraries_of=rocm)
    assert counter(miopen, "searches").value == searches
    assert counter(miopen, "algorithm").value == algorithm


def test_relu_of_special_values(miopen):
    rocm, relu = tvm_ext.target(GFX90A, libs=["miopen"]), Relu((5,))
    case = Case(registry.implementations(relu, rocm)[0], relu, tvm_ext.target("host"))
    case.arguments[0][:] = [-np.inf, -2, np.nan, 3, np.inf]
    out = case.run(*routes.linked([case], rocm))
    np.testing.assert_array_equal(out, [0, 0, np.nan, 3, np.inf])


def test_unloading_a_model_destroys_all_that_it_made(miopen):
    rocm, cpu = tvm_ext.target(GFX90A, libs=["miopen"]), tvm_ext.target("host")
    workloads = [Conv2D((1, 4, 6, 6), 4, (3, 3)), Relu((5,)), Softmax((2, 5), 1)]
    cases = [Case(registry.implementations(each, rocm)[0], each, cpu) for each in workloads]
    gc.collect()
    before = counter(miopen, "objects").value
    functions = routes.linked(cases, rocm)
    for at, case in enumerate(cases):
        case.check(case.run(functions[at]))
    assert counter(miopen, "objects").value > before
    del functions
    assert counter(miopen, "objects").value == before


def test_the_stand_in_refuses_a_convolution_before_its_search(miopen):
    handle, tensor, conv = (ctypes.c_void_p() for _ in range(3))
    miopen.miopenCreateWithStream(ctypes.byref(handle), None)
    miopen.miopenCreateTensorDescriptor(ctypes.byref(tensor))
    miopen.miopenSet4dTensorDescriptor(tensor, 1, 1, 1, 1, 1)
    miopen.miopenCreateConvolutionDescriptor(ctypes.byref(conv))
    miopen.miopenInitConvolutionDescriptor(conv, 0, 0, 0, 1, 1, 1, 1)
    one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
    arguments = (handle, one, tensor, one, tensor, one, conv, 1, zero, tensor, zero, None, None)
    assert miopen.miopenConvolutionForward(*arguments) != 0
    miopen.miopenGetErrorString.restype = ctypes.c_char_p
    assert b"search comes before" in miopen.miopenGetErrorString(0)


def test_a_whole_model_compiles_for_gfx90a(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", "/usr/lib/x86_64-linux-gnu")
    # TVM looks in the working folder and in /bin, where an older linker may be, before PATH.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (tmp_path / "ld.lld").symlink_to("/usr/bin/ld.lld-19")
    model = tvm_ext.compile(routes.network(), tvm_ext.target(GFX90A, libs=["miopen"]))
    used = set(graphs.implementations(model))
    assert {"conv2d.miopen", "relu.miopen", "softmax.miopen", "resize.gather"} <= used
    model.save(tmp_path / "net.so")
    contents = (tmp_path / "net.so").read_bytes()
    assert b"amdgcn-amd-amdhsa" in contents
    assert b"miopenFindConvolutionForwardAlgorithm" in contents
    if not tvm.rocm().exist:
        with pytest.raises(tvm_ext.Error, match="no rocm device"):
            tvm_ext.load(tmp_path / "net.so")


@needs_a_gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep_on_hardware(seed):
    target = tvm_ext.target("rocm", libs=["miopen"])
    variants = routes.library_variants(target, seed)
    routes.check_all([DeviceCase(it, work, target, to) for it, work, to in variants], tvm.rocm())


@needs_a_gpu
@pytest.mark.parametrize("libs", [[], ["miopen"]])
def test_a_whole_model_on_hardware(libs):
    graphs.compile_checked(routes.network(), tvm_ext.target("rocm", libs=libs))
