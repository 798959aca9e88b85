"""Sizes TVM's thread pool, which by itself takes half the CPUs on x86 and ignores affinity.

Each Python thread has a pool of its own. It is set up when that thread first needs it, not on
import: a child that is forked from a process with a pool would wait for threads that it lacks.
"""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import relax

from tvm_ext._tvm import patching
from tvm_ext.hardware import probe
from tvm_ext.support.errors import notice

_SHARE_ALL_CORES = -3
_state = threading.local()


def install() -> None:
    """Have the pool ready before any virtual machine or built function runs."""
    if not {"TVM_NUM_THREADS", "OMP_NUM_THREADS"} & set(os.environ):
        _reserve(probe.thread_count())
    patching.wrap(relax.VirtualMachine, "__init__", _with_pool)
    patching.wrap(tvm.runtime.Executable, "jit", _with_pool)


def _with_pool(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    prepare()
    return stock(*args, **kwargs)


def prepare() -> None:
    """Give this thread's pool one worker for each core that it may use, once."""
    if getattr(_state, "ready", False):
        return
    count, allowed = probe.thread_count(), probe.allowed_cpus()
    cores = probe.physical_cores()
    # The workers may move among all the CPUs that are named, so that processes do not collide.
    pool = cores if count <= len(cores) else allowed
    cpus = [str(cpu) for cpu in itertools.islice(itertools.cycle(pool), max(count, len(pool)))]
    tvm.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, count, cpus)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, allowed)  # TVM narrows the calling thread's mask
    _state.ready = True
    if (running := tvm.runtime.num_threads()) < count:
        notice(
            f"TVM's thread pool had already started, and keeps its {running} of {count} threads. "
            "Import tvm_ext, or set TVM_NUM_THREADS, before running anything.",
            once=True,
        )


def _reserve(workers: int) -> None:
    """Set the size of this thread's future pool without starting it, which only C++ can do."""
    library = Path(tvm.__file__).parent / "lib" / "libtvm_runtime.so"
    if library.exists():
        ctypes.CDLL(str(library))._ZN3tvm7runtime9threading17SetMaxConcurrencyEi(workers)
