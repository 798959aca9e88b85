"""A model under a server's use: many threads, forks, and files that come and go."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tvm
from support import graphs, serving, small_model
from support.serving import SHAPE, scaling
from tvm import relax, tirx

import tvm_ext
from tvm_ext.hardware import probe
from tvm_ext.native import pool

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
X = graphs.random(*SHAPE)
FORMS = ("flat", "flat, loaded", "machine", "machine, loaded", "without a compiler")


def assert_scales(model, factor, x=X):
    graphs.assert_close(model.run(x), [x * factor])


@pytest.fixture(scope="module", params=FORMS)
def model(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "without a compiler":
            patch.setattr(pool, "library", lambda arch: None)
        made = tvm_ext.compile(scaling(3, open_batch="machine" in request.param))
    if "loaded" in request.param:
        made.save(path := tmp_path_factory.mktemp("saved") / "net.so")
        made = tvm_ext.load(path)
    assert_scales(made, 3)
    return made


def test_a_thread_for_each_request_leaves_nothing_running(model):
    before = psutil.Process().num_threads()
    for _ in range(200):
        with ThreadPoolExecutor(1) as caller:
            caller.submit(assert_scales, model, 3).result()
    time.sleep(0.2)
    assert psutil.Process().num_threads() <= before
    used = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - used < 0.02


def test_callers_that_overlap_get_their_own_answers(model):
    with ThreadPoolExecutor(6) as callers:
        list(callers.map(lambda k: assert_scales(model, 3, X + k), range(300)))


def test_a_forked_child_runs_it_while_the_parent_does(model):
    stop = threading.Event()

    def keep_running():
        while not stop.is_set():
            assert_scales(model, 3)

    with ThreadPoolExecutor(1) as parent:
        running = parent.submit(keep_running)
        try:
            for _ in range(3):
                child = multiprocessing.get_context("fork").Process(
                    target=lambda: [assert_scales(model, 3) for _ in range(20)]
                )
                child.start()
                child.join(60)
                child.kill()
                assert child.exitcode == 0
        finally:
            stop.set()
        running.result()


def test_it_can_be_pickled(model):
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    assert_scales(copy, 3)
    assert copy.explain() == model.explain()


def test_a_short_call_ends_within_a_long_one_of_the_same_model():
    """Its kernel reads as many bytes from a pipe as its input says."""
    code = """
        import os, threading, tvm_ext
        from support import graphs
        from tvm import relax, te, tirx

        reader, writer = os.pipe()
        def wait(x):
            read = lambda ins, outs: tirx.SeqStmt([
                tirx.Evaluate(tirx.call_extern(
                    "int64", "read", reader, tirx.buffer_data(outs[0]), ins[0][0].astype("int64")
                )),
                tirx.BufferStore(outs[0], ins[0][0], [0]),
            ])
            return te.extern((1,), [x], read, dtype="float32")
        model = tvm_ext.compile(
            graphs.module(lambda x: relax.BlockBuilder.current().emit_te(wait, x), x=(1,))
        )
        model.run([0.0])
        long = threading.Thread(target=lambda: print(model.run([1.0])[0]))
        long.start()
        long.join(0.3)
        print(model.run([0.0])[0], long.is_alive())
        os.write(writer, b"x")
    """
    assert serving.python(code).splitlines() == ["[0.] True", "[1.]"]


def test_workers_that_never_get_a_core_hold_nothing_up():
    """Each is stopped in the kernel, by a debugger's means, between two runs."""
    code = """
        import ctypes, os, sys, time, numpy as np, tvm_ext
        reader, writer = os.pipe()
        go, start = os.pipe()
        if (child := os.fork()) == 0:
            model, x = tvm_ext.load(sys.argv[1]), np.ones((1, 16, 48, 48), "float32")
            model.run(x)
            time.sleep(0.2)
            os.write(writer, b"x")
            os.read(go, 1)
            print(round(float(model.run(x)[0].mean()), 3), flush=True)
            os.write(writer, b"x")
            os._exit(0)
        os.read(reader, 1)
        tasks = os.listdir(f"/proc/{child}/task")
        workers = [int(x) for x in tasks if "tvm_ext" in open(f"/proc/{x}/comm").read()]
        libc, seize, interrupt = ctypes.CDLL(None), 0x4206, 0x4207
        for worker in workers:
            assert libc.ptrace(seize, worker, None, None) == 0
            assert libc.ptrace(interrupt, worker, None, None) == 0
            os.waitpid(worker, 0x40000000)
        os.write(start, b"x")
        os.read(reader, 1)
        print(len(workers))
    """
    assert serving.python(code, saved_scaling(), TVM_NUM_THREADS="4").split() == ["2.0", "3"]


def saved_scaling():
    path = small_model.saved("host").with_name("scaling.so")
    if not path.exists():
        tvm_ext.compile(scaling(2)).save(path)
    return path


def test_a_saved_model_needs_no_tvm_no_pytorch_and_no_compiler(tmp_path):
    code = """
        import os, sys, numpy as np, tvm_ext
        model = tvm_ext.load(sys.argv[1])
        print(round(float(model.run(np.ones((1, 16, 48, 48)))[0].mean()), 3), bool(model.explain()))
        names = [open(f"/proc/{x}/comm").read().strip() for x in os.listdir("/proc/self/task")]
        print(names.count("tvm_ext") + 1, {"tvm", "tvm_ffi", "torch", "onnx"} & set(sys.modules))
    """
    printed = serving.python(code, saved_scaling(), PATH="", TVM_EXT_CACHE=str(tmp_path))
    assert printed.splitlines() == ["2.0 True", f"{len(probe.physical_cores())} set()"]


def test_importing_and_compiling_on_four_threads():
    code = """
        import sys, tvm_ext
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-4)

        def compiled(number):
            if number % 2:
                mod = tvm_ext.import_model(sys.argv[1])
            model = tvm_ext.compile(mod if number % 2 else sys.argv[1])
            from support import small_model
            small_model.check(model.run(small_model.inputs(number)), small_model.inputs(number))
            return model.explain()

        print(len(set(ThreadPoolExecutor(4).map(compiled, range(16)))))
    """
    assert serving.python(code, small_model.onnx_path()) == "1"


def test_importing_from_pytorch_on_four_threads():
    torch = pytest.importorskip("torch")

    def error(seed):
        module, x = torch.nn.Linear(4, 3).eval(), torch.full((2, 4), float(seed))
        (out,) = tvm_ext.compile(module, example_inputs=(x,)).run(x.numpy())
        return np.abs(out - module(x).detach().numpy()).max()

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(error, range(8))) < 1e-5


def held():
    """Memory, mappings and descriptors."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    me = psutil.Process()
    return np.array([me.memory_info().rss / 2**20, len(me.memory_maps()), me.num_fds()])


@pytest.mark.parametrize("open_batch", [False, True], ids=["flat", "machine"])
def test_a_loaded_model_is_freed(open_batch, tmp_path):
    tvm_ext.compile(scaling(2, open_batch, ballast=2**21)).save(path := tmp_path / "net.so")
    assert path.stat().st_size > 8e6
    amounts = []
    for loads in (5, 50):
        for _ in range(loads):
            assert_scales(tvm_ext.load(path), 2)
        amounts.append(held())
    assert (amounts[1] - amounts[0] <= [20, 0, 0]).all()


def test_a_file_may_be_overwritten_in_place(tmp_path):
    tvm_ext.compile(scaling(5, ballast=2**16)).save(other := tmp_path / "other.so")
    old = tvm_ext.load(shutil.copyfile(saved_scaling(), path := tmp_path / "net.so"))
    assert_scales(old, 2)
    assert_scales(tvm_ext.load(shutil.copyfile(other, path)), 5)
    os.truncate(path, 0)
    assert_scales(old, 2)
    old.save(path)
    assert_scales(tvm_ext.load(path), 2)


@pytest.mark.parametrize("compiler", [True, False])
def test_a_part_of_a_concat_is_not_a_view_of_it(compiler, monkeypatch):
    if not compiler:
        monkeypatch.setattr(pool, "library", lambda arch: None)

    def body(x):
        parts = [graphs.emit(graphs.conv(x, 16, 16, 1, seed)) for seed in (1, 2)]
        return relax.Tuple([parts[0], relax.op.concat(parts, 1), parts[1]])

    mod = graphs.module(body, x=(1, 16, 1, 1))
    model, inputs = tvm_ext.compile(mod), graphs.inputs_for(mod)
    assert "concat.in_place" in graphs.implementations(model)
    for out, expected in zip(model.run(*inputs), graphs.run_stock(mod, inputs), strict=True):
        graphs.assert_close([out], [expected])
        out[...] = np.nan


def with_kernel(body):
    """A module whose one kernel has this body, given its input and its output of 64 values."""
    x, out = (tirx.decl_buffer((64,), "float32", name, layout=None) for name in ("x", "out"))
    func = tirx.PrimFunc([x, out], body(x, out)).with_attr("tirx.is_scheduled", True)

    def call(given):
        callee = relax.BlockBuilder.current().add_func(func, "own")
        return relax.call_tir(callee, [given], given.ty)

    return graphs.module(call, x=(64,))


def in_parallel(statement):
    at = tirx.Var("at", "int32")
    return tirx.For(at, 0, 64, tirx.ForKind.PARALLEL, statement(at))


def test_an_error_on_a_worker_reaches_the_caller():
    def body(x, out):
        kind, message = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm("it is negative")
        return in_parallel(
            lambda at: tirx.SeqStmt(
                [tirx.AssertStmt(x[at] >= 0, kind, [message]), tirx.BufferStore(out, x[at], [at])]
            )
        )

    model, x = tvm_ext.compile(with_kernel(body)), np.arange(64.0)
    for _ in range(50):
        with pytest.raises(tvm_ext.Error, match="it is negative"):
            model.run(60 - x)
        assert model.run(x)[0].tolist() == x.tolist()


def test_a_users_schedule_with_a_barrier_still_runs():
    def body(x, out):
        def marked(key, statement):
            return tirx.AttrStmt(0, f"pragma_parallel_{key}", tirx.const(1, "int32"), statement)

        half = tirx.decl_buffer((64,), "float32", "half", layout=None)
        first = in_parallel(lambda at: tirx.BufferStore(half, x[at], [at]))
        second = in_parallel(lambda at: tirx.BufferStore(out, half[63 - at], [at]))
        both = tirx.SeqStmt([marked("barrier_when_finish", first), second])
        return tirx.SeqStmt([tirx.AllocBuffer(half), marked("launch_point", both)])

    model = tvm_ext.compile(with_kernel(body))
    for x in np.arange(640.0).reshape(10, 64):
        assert model.run(x)[0].tolist() == x[::-1].tolist()
