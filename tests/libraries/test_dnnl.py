"""The route to the real oneDNN."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tvm
from support import boards, graphs, routes, sweep
from support.kernels import Case

import tvm_ext
from tvm_ext import deploy, targets
from tvm_ext.boards import ssh
from tvm_ext.hardware import libraries
from tvm_ext.kernels import layouts, registry
from tvm_ext.workloads import Conv2D, Relu, Resize, Step

SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 16))]
NETWORK = routes.network()
X = graphs.inputs_for(NETWORK)


def host(**options):
    return tvm_ext.target("host", libs=["dnnl"], **options)


def route(workload, target):
    (found,) = (each for each in registry.implementations(workload, target) if each.library)
    return found


@pytest.fixture(scope="module")
def expected():
    return graphs.run_stock(NETWORK, X)


@pytest.fixture(scope="module")
def model():
    return tvm_ext.compile(NETWORK, host())


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sweep(seed):
    lanes = (8, 16, 4)[seed % 3]
    target = tvm_ext.target(replace(targets.hardware(host()), lanes=lanes), libs="dnnl")
    variants = routes.library_variants(target, seed, lanes, sweep.KINDS)
    routes.check_all([Case(it, work, target, seed, arrives=to) for it, work, to in variants])


def test_blocked_layouts_run_time_weights_and_resizes():
    target, steps = host(), (Step("bias"), Step("residual"), Step("relu"), Step("scale"))
    block = Conv2D((2, 32, 9, 7), 48, (3, 3), padding=(1, 0, 1, 2), epilogue=steps)
    shape = (1, 5, 6, 9)
    workloads = [
        block,
        replace(block, constant_weights=False, groups=2),
        Resize(shape, (1, 5, 12, 18), (1, 1, 2, 2), "linear"),
        Resize(shape, (1, 5, 12, 18), (1, 1, 2, 2), "nearest", "asymmetric", "floor"),
        Resize(shape, (1, 5, 11, 4), (1, 1, 11 / 6, 4 / 9), "linear"),
    ]
    routes.check_all(
        [
            Case(route(workload, target), workload, target, arrives=arrives)
            for workload in workloads
            for arrives in (layouts.PLAIN, layouts.BLOCKED)
        ]
    )


def test_other_weights_at_the_same_address_are_not_taken_for_the_first():
    conv, target = Conv2D((1, 16, 4, 4), 16, (3, 3)), host()
    first, second = (Case(route(conv, target), conv, target, seed) for seed in (0, 1))
    (function,) = routes.linked([first])
    out = np.zeros(first.kernel.out_shape, "float32")
    tensors = [tvm.runtime.tensor(each) for each in (*first.arguments, out)]
    for case in (first, second):
        for tensor, array in zip(tensors, case.arguments, strict=False):
            tensor.copyfrom(array)
        function(*tensors)
        case.check(tensors[-1].numpy())


@pytest.mark.parametrize(
    "workload", [Relu((37,)), Conv2D((1, 16, 3, 3), 16, (1, 1), epilogue=(Step("relu"),))]
)
def test_relu_keeps_a_nan(workload):
    case = Case(route(workload, host()), workload, host())
    case.arguments[0].flat[0] = np.nan
    out = case.run(*routes.linked([case]))
    assert np.isnan(out).sum() == (1 if isinstance(workload, Relu) else 16)
    case.arguments[0].flat[0] = -np.inf
    assert case.run(*routes.linked([case])).min() == 0


def test_a_whole_model(model, expected, tmp_path):
    used = set(graphs.implementations(model))
    assert used >= {f"{op}.dnnl" for op in ("conv2d", "relu", "resize", "softmax")}
    model.save(tmp_path / "net.so")
    for runner in (model, model, tvm_ext.load(tmp_path / "net.so")):
        graphs.assert_close(runner.run(*X), expected)


def test_plain_tvm_compile_takes_the_libs_of_any_target(expected):
    executable = tvm.compile(NETWORK, tvm.target.Target({"kind": "llvm", "libs": ["dnnl"]}))
    assert "tvm_ext_dnnl_conv2d" in executable.mod.imports[0].inspect_source()
    graphs.assert_close(graphs.run_executable(executable, X), expected)


def test_explain_says_why_a_route_declined():
    mod = graphs.module(
        lambda x: routes.op.image.resize2d(x, (9, 9), method="cubic"), x=(1, 2, 4, 4)
    )
    assert "not resize.dnnl: it has neither cubic" in tvm_ext.compile(mod, host()).explain()
    with tvm_ext.pin("resize_0", "resize.dnnl"), pytest.raises(tvm_ext.Error, match="cubic nor"):
        tvm_ext.compile(mod, host())


def test_a_saved_model_needs_no_compiler_and_keeps_to_one_pool_of_threads(tmp_path):
    def body(x):
        return routes.nn.max_pool2d(graphs.conv(x, 32, 32), 3)

    tvm_ext.compile(graphs.module(body, x=(1, 32, 96, 96)), host()).save(tmp_path / "net.so")
    program = """
import sys, time
sys.modules["torch"] = None
import numpy, psutil, tvm_ext
from tvm_ext.support.turns import wait_until_idle
model, x = tvm_ext.load("net.so"), numpy.ones((1, 32, 96, 96), "float32")
model.run(x), wait_until_idle(), time.sleep(0.2)
def switches():
    threads = (psutil.Process(each.id) for each in psutil.Process().threads())
    return {each.pid: each.num_ctx_switches().voluntary for each in threads}
before = switches()
for _ in range(5):
    model.run(x), time.sleep(0.1)
# A thread that works sleeps again after each run.
print(sum(count >= before[thread] + 3 for thread, count in switches().items()))
"""
    env = {"PATH": "", "TVM_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    env |= {"TVM_THREAD_POOL_SPIN_COUNT": "0", "OMP_WAIT_POLICY": "passive"}
    env["PYTHONPATH"] = tvm_ext.__path__[0] + "/.."
    busy = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env)
    assert int(busy) == 2


def test_on_a_board_and_from_c(model, expected, tmp_path, monkeypatch):
    found = libraries.find(libraries.LIBRARIES["dnnl"]).file
    deploy.export(model, tmp_path / "c")
    subprocess.run(["make", "-s", "-C", tmp_path / "c"], check=True)
    X[0].tofile(tmp_path / "c/x")
    example = ["./example", "model.so", "x", "large", "scores"]
    monkeypatch.setenv("TVM_EXT_DNNL_LIBRARY", "/absent/libdnnl.so.3")
    failed = subprocess.run(example, cwd=tmp_path / "c", capture_output=True, text=True)
    assert "oneDNN 3 (libdnnl.so.3) was not found" in failed.stderr
    monkeypatch.delenv("TVM_EXT_DNNL_LIBRARY")
    (tmp_path / "libdnnl.so.3.6").symlink_to(found)  # Debian 13 has it under no other name.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    subprocess.run(example, cwd=tmp_path / "c", check=True)
    graphs.assert_close([np.fromfile(tmp_path / "c/scores", "float32")[None]], expected[1:])
    with (
        boards.sshd(f"SetEnv TVM_EXT_DNNL_LIBRARY={found}") as sshd,
        ssh("board", boards.unique_key(), config=sshd.config) as board,
        board.connect() as session,
    ):
        graphs.assert_close(session.load(model).run(*X), expected)


def test_a_board_without_the_library_says_so():
    with boards.emulated_board(boards.unique_key()) as board, board.connect() as session:
        mod = graphs.module(routes.nn.relu, x=(8,))
        remote = session.load(tvm_ext.compile(mod, tvm_ext.target(board.target, libs=["dnnl"])))
        with pytest.raises(tvm_ext.Error, match=r"oneDNN 3 .* was not found"):
            remote.run(np.ones(8, "float32"))
