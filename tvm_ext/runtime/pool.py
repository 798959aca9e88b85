"""The process's one pool of threads, which src/pool.c implements."""

import ctypes
import functools
import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tvm_ext.hardware import probe
from tvm_ext.native import pool as source
from tvm_ext.runtime.library import Library
from tvm_ext.support import forking

_T = TypeVar("_T")

_loading = forking.lock()
_tvms_caller = forking.PerProcess(functools.partial(ThreadPoolExecutor, 1, "tvm_ext"))
_pool: ctypes.CDLL | None = None


def adopt(library: Library) -> bool:
    """Have the library's parallel loops run on the pool, if there is one and they can."""
    # The pool does not promise that a loop's shares run at the same time.
    if library.address("__TVMBackendParallelBarrier") or not (pool := _load(library)):
        return False
    launch = ctypes.cast(pool.tvm_ext_pool_launch, ctypes.c_void_p).value
    library.point("TVMBackendParallelLaunch", launch or 0)
    return True


def _load(model: Library) -> ctypes.CDLL | None:
    global _pool
    with _loading.value:
        if _pool is None and (code := _embedded(model) or source.library(probe.host_arch())):
            copy = Library(io.BytesIO(code), "the thread pool")
            _pool = ctypes.CDLL(copy.path, os.RTLD_NODELETE)
        return _pool


def _embedded(model: Library) -> bytes | None:
    start = model.address(source.EMBEDDED)
    return ctypes.string_at(start, model.address(f"{source.EMBEDDED}_end") - start) or None


def call(function: Callable[[], _T], adopted: bool) -> _T:
    """Call a function that runs kernels, which `adopt` has taken or not.

    Others use TVM's pools, of which each calling thread would get its own. So one thread makes all
    such calls, in turn.
    """
    if not adopted or not _pool:
        return _tvms_caller.value.submit(_on_tvms_pool, function).result()
    if not _pool.tvm_ext_pool_start(0):
        _pool.tvm_ext_pool_start(probe.thread_count())
    return function()


def _on_tvms_pool(function: Callable[[], _T]) -> _T:
    from tvm_ext.runtime import threads

    threads.prepare()
    return function()
