"""The routes under threads, forks and unloading. What could crash runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import graphs, routes
from support.kernels import Case

import tvm_ext
from tvm_ext.hardware import libraries, probe
from tvm_ext.kernels import registry
from tvm_ext.native.build import SOURCES, compile_object
from tvm_ext.workloads import Conv2D, Step

#: Loads a library of two layers. `check` runs the first, and `big` has 9 MB of weights.
PRELUDE = """
import ctypes, os, signal, sys, time
from concurrent.futures import ThreadPoolExecutor
sys.modules["torch"] = None
import numpy as np, tvm, tvm_ffi

def load():
    return tvm_ffi.load_module("./cases.so", keep_module_alive=False)

def tensors(name):
    return [tvm.runtime.tensor(each) for each in np.load(f"{name}.npz").values()]

def check(library, scale=1):
    data, *others, out = tensors("grouped")
    expected = out.numpy() * scale
    data.copyfrom(data.numpy() * scale), out.copyfrom(np.full_like(expected, np.nan))
    library["case0"](data, *others, out)
    assert np.abs(out.numpy() - expected).max() <= 1e-5 * np.abs(expected).max()

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(10)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a program after PRELUDE."""
    folder, target = tmp_path_factory.mktemp("dnnl"), tvm_ext.target("host", libs=["dnnl"])
    workloads = {
        # oneDNN has only its GEMM, with its scratch memory, for a depthwise multiplier of 2.
        "grouped": Conv2D((1, 16, 40, 40), 32, (3, 3), groups=16, epilogue=(Step("relu"),)),
        "big": Conv2D((1, 512, 3, 3), 512, (3, 3)),
    }
    cases = [Case(registry.implementations(it, target)[0], it, target) for it in workloads.values()]
    for name, case, function in zip(workloads, cases, routes.linked(cases), strict=True):
        case.check(out := case.run(function))
        np.savez(folder / name, *case.arguments, out)
    routes.link(cases, folder / "cases.so")
    found = libraries.find(libraries.LIBRARIES["dnnl"]).file
    env = os.environ | {"TVM_EXT_DNNL_LIBRARY": found, "TVM_NUM_THREADS": "2"}

    def program(text):
        command = [sys.executable, "-c", PRELUDE + text]
        subprocess.run(command, cwd=folder, env=env, check=True, timeout=120)

    return program


def test_onednn_moves_between_threads_and_runs_on_several_at_once(run):
    run("""
library = load()
check(library)
with ThreadPoolExecutor(4) as threads:
    list(threads.map(lambda scale: check(library, scale), range(1, 41)))
""")


def test_a_call_of_onednn_does_not_wait_for_another(run, stand_in):
    real = libraries.find(libraries.LIBRARIES["dnnl"]).file
    gated = stand_in("dnnl_gate", "-Wl,--no-as-needed", real, f"-Wl,-rpath,{Path(real).parent}")
    run(f"""
os.environ["TVM_EXT_DNNL_LIBRARY"] = {gated!r}
library, gate = load(), ctypes.c_int.in_dll(ctypes.CDLL({gated!r}), "stand_in_gate")
check(library)
gate.value = 1
signal.alarm(20)
held = ThreadPoolExecutor(1).submit(check, library, 2)
while gate.value != 2:
    time.sleep(0.001)
check(library, 3)
in_a_child(lambda: check(library))
gate.value = 0
held.result()
""")


def test_onednn_takes_a_thread_for_each_core_and_starts_no_other(run):
    run("""
from tvm_ext.hardware import probe
del os.environ["TVM_NUM_THREADS"]
library, before = load(), len(os.listdir("/proc/self/task"))
check(library)
assert len(os.listdir("/proc/self/task")) - before == probe.thread_count() - 1
""")


def test_a_model_with_onednn_is_unloaded_and_runs_after_a_fork(run, tmp_path):
    mod = graphs.module(lambda x: routes.nn.max_pool2d(graphs.conv(x, 8, 8), 3), x=(1, 8, 64, 64))
    tvm_ext.compile(mod, tvm_ext.target("host", libs=["dnnl"])).save(tmp_path / "net.so")
    run(f"""
import gc, tvm_ext
x, mapped = np.ones((1, 8, 64, 64), "float32"), set()
for _ in range(3):
    model = tvm_ext.load({str(tmp_path / "net.so")!r})
    expected = model.run(x)
    in_a_child(lambda: np.testing.assert_allclose(model.run(x), expected, 1e-5, 1e-5))
    del model
    gc.collect()
    mapped.add(open("/proc/self/maps").read().count("memfd:"))
assert len(mapped) == 1, mapped
""")


def test_onednn_runs_in_a_forked_child(run):
    run("""
library = load()
check(library)
in_a_child(lambda: check(library))
in_a_child(lambda: ThreadPoolExecutor(1).submit(check, library).result())
check(library)
del library
in_a_child(lambda: check(load()))
""")


def test_onednn_runs_in_a_child_of_another_user_of_openmp(run):
    run("""
nothing = ctypes.CDLL(None).getpid
ctypes.CDLL("libgomp.so.1").GOMP_parallel(nothing, None, 2, 0)
in_a_child(lambda: check(load()))
""")


def test_unloading_frees_the_reordered_weights(run):
    run("""
import psutil
arguments, sizes = tensors("big"), []
for _ in range(12):
    load()["case1"](*arguments)
    assert "cases.so" not in open("/proc/self/maps").read()
    sizes.append(psutil.Process().memory_info().rss)
assert sizes[-1] - sizes[3] < 20e6, sizes
in_a_child(lambda: None)
""")


@pytest.mark.parametrize("route", sorted({each.route for each in libraries.LIBRARIES.values()}))
def test_no_route_keeps_its_model_from_being_unloaded(route):
    built = compile_object(SOURCES / "routes" / f"{route}.cc", probe.host_arch())
    symbols = subprocess.check_output(["readelf", "--syms", "--wide", built], text=True)
    assert f"__tvm_ffi_tvm_ext_{route.partition('_')[0]}" in symbols
    assert "UNIQUE" not in symbols
    assert "__cxa_thread_atexit" not in symbols
