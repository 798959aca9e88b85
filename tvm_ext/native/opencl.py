"""The OpenCL runtime library: built on first use, and loaded into this process."""

import ctypes
import functools
import platform
from pathlib import Path
from typing import Any

import tvm_ffi

from tvm_ext.native.build import SOURCES, build

LIBRARY = "libtvm_ext_opencl.so"


def library(arch: str) -> Path:
    """The runtime for Linux on `arch`. Loading it into a process gives TVM there OpenCL."""
    # TVM keeps pointers to its functions, so it must never be unloaded.
    return build(LIBRARY, [SOURCES / "opencl/runtime.cc"], arch, ["-Wl,-z,nodelete", "-pthread"])


@functools.cache
def load() -> None:
    """Load the runtime here. The driver is left alone until a device is asked for."""
    ctypes.CDLL(str(library(platform.machine())))


def function(name: str) -> Any:
    """One of the runtime's own functions."""
    load()
    return tvm_ffi.get_global_func(f"tvm_ext.opencl.{name}")
