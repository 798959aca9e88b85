"""A shared library in this process, loaded from a private copy and unloaded with this object.

With a copy, nothing that happens to the file afterwards can reach the running code.
"""

import ctypes
import functools
import os
import shutil
import weakref
from typing import BinaryIO

from tvm_ext.native.runtime import LIBRARIES, installed_library
from tvm_ext.support.errors import Error

_libc = ctypes.CDLL(None)
_libc.dlopen.argtypes, _libc.dlopen.restype = [ctypes.c_char_p, ctypes.c_int], ctypes.c_void_p
_libc.dlsym.argtypes, _libc.dlsym.restype = [ctypes.c_void_p, ctypes.c_char_p], ctypes.c_void_p
_libc.dlclose.argtypes, _libc.dlerror.restype = [ctypes.c_void_p], ctypes.c_char_p


@functools.cache
def tvm_runtime() -> ctypes.CDLL:
    """TVM's C interface, which kernels call for errors and scratch. It needs none of its Python."""
    return [ctypes.CDLL(installed_library(name), ctypes.RTLD_GLOBAL) for name in LIBRARIES][-1]


class Library:
    """None of its code runs before `address` is first called. `label` names it in errors."""

    def __init__(self, source: BinaryIO, label: str) -> None:
        self.label = label
        try:
            self.file = os.fdopen(os.memfd_create("tvm_ext"), "r+b")
            weakref.finalize(self, self.file.close).atexit = False
            shutil.copyfileobj(source, self.file, 2**20)
            self.file.flush()
        except OSError as error:
            raise Error(f"Cannot load {label}: {error.strerror}.") from None

    @property
    def path(self) -> str:
        """The loader hands back whatever it already has under a name, and descriptors are reused.

        So the inode's bits are spelt into it, as steps that lead nowhere.
        """
        number = self.file.fileno()
        steps = f"{os.fstat(number).st_ino:b}".replace("0", "./").replace("1", ".//")
        return f"/proc/self/fd/{steps}{number}"

    @functools.cached_property
    def _handle(self) -> int:
        tvm_runtime()
        if not (handle := _libc.dlopen(self.path.encode(), os.RTLD_LAZY)):
            reason = os.fsdecode(_libc.dlerror()).removeprefix(f"{self.path}: ")
            raise Error(f"Cannot load {self.label}: {reason}")
        weakref.finalize(self, _libc.dlclose, handle).atexit = False
        return int(handle)

    def address(self, symbol: str) -> int:
        """0 if it has no such symbol."""
        return _libc.dlsym(self._handle, symbol.encode()) or 0

    def size(self, symbol: str) -> int:
        """The value of one of its `size_t` constants."""
        return ctypes.c_size_t.from_address(self.address(symbol)).value

    def point(self, function: str, address: int) -> None:
        """Have its kernels call `address` for one of the functions of TVM's runtime."""
        if pointer := self.address(f"__{function}"):
            ctypes.c_void_p.from_address(pointer).value = address
