"""The route to the real CLBlast, and to a stand-in for clBLAS."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tvm
from support import graphs, routes, sweep
from support.opencl import DeviceCase

import tvm_ext
from tvm_ext import opencl, targets
from tvm_ext.kernels import registry
from tvm_ext.workloads import Dense

KINDS = [sweep.general, sweep.first_layer, sweep.pointwise, sweep.grouped, sweep.dense]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))]


def sweep_on(library, seed):
    target = tvm_ext.target("opencl", libs=[library])
    assert targets.libs(target) == [library]
    variants = routes.library_variants(target, seed, kinds=KINDS)
    cases = [DeviceCase(it, workload, target, arrives) for it, workload, arrives in variants]
    assert len(cases) == len(KINDS)
    routes.check_all(cases, opencl.device())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep_on_clblast(seed):
    sweep_on("clblast", seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep_on_a_stand_in_for_clblas(seed, stand_in, monkeypatch):
    monkeypatch.setenv("TVM_EXT_CLBLAS_LIBRARY", stand_in("clblas"))
    products = ctypes.c_int.in_dll(ctypes.CDLL(stand_in("clblas")), "stand_in_products")
    before = products.value
    sweep_on("clblas", seed)
    assert products.value >= before + 2 * len(KINDS)


def test_two_models_on_two_threads_take_turns_in_clblas(stand_in, monkeypatch):
    monkeypatch.setenv("TVM_EXT_CLBLAS_LIBRARY", stand_in("clblas"))
    target = tvm_ext.target("opencl", libs=["clblas"])
    cases = [
        DeviceCase(registry.implementations(dense, target)[0], dense, target)
        for dense in (Dense((4, 8), 8), Dense((3, 5), 7))
    ]
    functions = [routes.linked([case])[0] for case in cases]
    together = threading.Barrier(2)

    def run(case, function):
        together.wait()
        for _ in range(5):
            case.check(case.run(function, opencl.device()))

    delay = ctypes.c_int.in_dll(ctypes.CDLL(stand_in("clblas")), "stand_in_microseconds")
    monkeypatch.setattr(delay, "value", 20_000)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, cases, functions))


def test_a_whole_model_on_clblast_in_place_of_clblas(fresh_notices, tmp_path):
    with pytest.warns(tvm_ext.Notice, match="CLBlast, its successor"):
        target = tvm_ext.target("opencl", libs=["clblas"])
    mod = routes.network()
    model = graphs.compile_checked(mod, target)
    assert {"conv2d.clblast", "dense.clblast"} <= set(graphs.implementations(model))
    assert "not conv2d.clblast: it would take a call for each of 32 groups" in model.explain()
    model.save(tmp_path / "net.so")
    x = graphs.inputs_for(mod)
    graphs.assert_close(tvm_ext.load(tmp_path / "net.so").run(*x), model.run(*x))


def test_the_devices_timer_sees_the_librarys_kernels(tmp_path):
    from tvm_ext import autotvm
    from tvm_ext.autotvm import backend

    target, device = tvm_ext.target("opencl", libs=["clblast"]), opencl.device()
    program = autotvm.task.create("dense.clblast", [Dense((4, 8), 8)], target).instantiate({})
    backend.build(program.func, target, tmp_path / "kernel.so")
    timer = tvm.runtime.load_module(tmp_path / "kernel.so").time_evaluator(backend.ENTRY, device, 1)
    assert timer(*(tvm.runtime.tensor(each, device) for each in program.arguments)).mean > 0
