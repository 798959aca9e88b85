"""The route to MIOpen: against a stand-in on the CPU, cross-compiled, and on hardware if any."""

import ctypes

import pytest
import tvm
from support import graphs, routes
from support.kernels import Case
from support.opencl import DeviceCase

import tvm_ext
from tvm_ext.kernels import registry
from tvm_ext.workloads import Conv2D

GFX90A = {"kind": "rocm", "mcpu": "gfx90a"}
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 8))]
WINOGRAD, GEMM = 3, 0
needs_a_gpu = pytest.mark.skipif(not tvm.rocm().exist, reason="no AMD GPU, or no ROCm in this TVM")


@pytest.fixture
def miopen(stand_in, monkeypatch):
    monkeypatch.setenv("TVM_EXT_MIOPEN_LIBRARY", stand_in("miopen"))
    return ctypes.CDLL(stand_in("miopen"))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep_on_a_stand_in(miopen, seed):
    rocm, cpu = tvm_ext.target(GFX90A, libs=["miopen"]), tvm_ext.target("host")
    variants = routes.library_variants(rocm, seed)
    cases = [Case(it, workload, cpu, seed, arrives=arrives) for it, workload, arrives in variants]
    assert {case.workload.op for case in cases} == {"conv2d", "softmax", "relu"}
    routes.check_all(cases, libraries_of=rocm)


@pytest.mark.parametrize(("winograd", "algorithm"), [(True, WINOGRAD), (False, GEMM)])
def test_it_searches_once_among_the_algorithms_allowed(miopen, winograd, algorithm):
    rocm = tvm_ext.target(GFX90A, libs=["miopen"], winograd=winograd)
    conv = Conv2D((1, 4, 6, 6), 4, (3, 3))
    case = Case(registry.implementations(conv, rocm)[0], conv, tvm_ext.target("host"))
    searches = ctypes.c_int.in_dll(miopen, "stand_in_searches")
    before = searches.value
    routes.check_all([case], libraries_of=rocm)
    assert searches.value == before + 1
    assert ctypes.c_int.in_dll(miopen, "stand_in_algorithm").value == algorithm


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
