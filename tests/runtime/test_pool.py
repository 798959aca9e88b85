"""The pool by itself, in a process of its own, and the loops that are cut for it."""

import ctypes
import functools
import threading

import numpy as np
import pytest
import tvm
from tvm import tirx

import tvm_ext
from tvm_ext.codegen import objects
from tvm_ext.hardware import probe
from tvm_ext.native import pool
from tvm_ext.support import workers
from tvm_ext.support.code import Code, Ref

THREADS = 3


class Loop(ctypes.Structure):
    _fields_ = (("barrier", ctypes.c_void_p), ("shares", ctypes.c_int32))


Share = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(Loop), ctypes.c_void_p)
Launch = ctypes.CFUNCTYPE(ctypes.c_int, Share, ctypes.c_void_p, ctypes.c_int)


def with_one_stalled(path, stalled):
    """The shares in the order of their ends, if one of them waits for all the others."""
    library, ended, others_ended = ctypes.CDLL(path), [], threading.Event()
    library.tvm_ext_pool_start(THREADS)

    def run(share, loop, _):
        if share == stalled:
            others_ended.wait(20)
        ended.append(share)
        if len(ended) == loop.contents.shares - 1:
            others_ended.set()
        return 0

    assert library.tvm_ext_pool_launch(Share(run), None, 0) == 0
    return ended


@pytest.mark.parametrize("thread", range(THREADS))
def test_the_others_take_the_shares_of_a_thread_that_stalls(thread, tmp_path):
    (path := tmp_path / "pool.so").write_bytes(pool.library(probe.host_arch()))
    stalled = thread * pool.SHARES_PER_THREAD
    ended = workers.Worker(fresh=False).call(
        functools.partial(with_one_stalled, str(path), stalled)
    )
    assert sorted(ended) == list(range(THREADS * pool.SHARES_PER_THREAD))
    assert ended[-1] == stalled


@pytest.mark.parametrize("tasks", [2, 3, 7, 12, 25])
def test_each_threads_shares_hold_a_like_stretch_of_the_tasks(tasks, tmp_path):
    code, buffer = Code("int32"), tirx.decl_buffer([tasks], "int32", layout=None)
    with code.loop(tasks, tirx.ForKind.PARALLEL) as task:
        Ref(code, buffer)[task] = Ref(code, buffer)[task] + 1
    func = tirx.PrimFunc([buffer], code.statement()).with_attr("global_symbol", "count")
    built = tirx.build(func, tvm_ext.target("host", threads=THREADS), objects.PIPELINE)
    built.export_library(path := str(tmp_path / "count.so"))
    kernel, counts = tvm.runtime.load_module(path), tvm.runtime.tensor(np.zeros(tasks, "int32"))
    done = []

    @Launch
    def in_turn(run, data, _):
        loop = Loop(None, THREADS * pool.SHARES_PER_THREAD)
        for share in range(loop.shares):
            run(share, loop, data)
            done.append(int(counts.numpy().sum()))
        return 0

    pointer = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "__TVMBackendParallelLaunch")
    pointer.value = ctypes.cast(in_turn, ctypes.c_void_p).value
    kernel["count"](counts)
    assert counts.numpy().tolist() == [1] * tasks
    assert done[0] > 0
    each = np.diff([0, *done[pool.SHARES_PER_THREAD - 1 :: pool.SHARES_PER_THREAD]])
    assert each.max() - each.min() <= 1
