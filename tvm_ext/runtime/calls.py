"""Runs a model that is a flat list of kernel calls on one arena. This needs no import of TVM."""

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np

from tvm_ext.hardware import probe
from tvm_ext.hardware.cpus import ALIGNMENT
from tvm_ext.runtime import pool
from tvm_ext.runtime.library import Library, tvm_runtime
from tvm_ext.runtime.signature import Signature
from tvm_ext.support.errors import Error

#: A library's symbols, which docs/formats.md describes.
ENTRY, ARENA_BYTES, WEIGHTS = "tvm_ext_calls", "tvm_ext_arena_bytes", "tvm_ext_weights"

_Entry = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
_BACKEND = ("AllocWorkspace", "FreeWorkspace", "ParallelLaunch", "ParallelBarrier")


def aligned(size: int) -> tuple[np.ndarray, int]:
    """`size` bytes that kernels can use, and their address."""
    try:
        room = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise Error(f"There is no memory for {size:,} bytes.", "Use a smaller input.") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(room.data))
    skipped = -address % ALIGNMENT
    return room[skipped : skipped + size], address + skipped


class Calls:
    """Threads may call it at once: each borrows an arena. A saved library has its own `weights`."""

    def __init__(
        self, library: Library, signature: Signature, weights: np.ndarray | None = None
    ) -> None:
        for name in (f"TVMBackend{each}" for each in _BACKEND):
            library.point(name, ctypes.cast(tvm_runtime()[name], ctypes.c_void_p).value or 0)
        self._adopted = pool.adopt(library)
        self._kept = library, weights
        self._entry, self._arena_bytes = _Entry(library.address(ENTRY)), library.size(ARENA_BYTES)
        self._weights = library.address(WEIGHTS) if weights is None else weights.ctypes.data
        self._outputs = [(port.fixed_shape, port.numpy_dtype) for port in signature.outputs]
        self._addresses = ctypes.c_void_p * (len(signature.inputs) + len(signature.outputs))
        self._arenas: list[tuple[np.ndarray, int]] = []
        #: A burst of callers leaves no more arenas behind than this.
        self._most_arenas = max(probe.thread_count(), 8)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [each if each.flags.aligned else each.copy() for each in inputs]
        addresses, outputs = [each.ctypes.data for each in inputs], []
        for shape, dtype in self._outputs:
            room, address = aligned(math.prod(shape) * dtype.itemsize)
            outputs.append(np.ndarray(shape, dtype, room))
            addresses.append(address)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = aligned(self._arena_bytes)
        # The call holds all that it uses, in case this thread is interrupted while it waits.
        run = functools.partial(self._run, addresses, arena[1], (arena, inputs, outputs))
        pool.call(run, self._adopted)
        if len(self._arenas) < self._most_arenas:
            self._arenas.append(arena)
        return outputs

    def _run(self, addresses: list[int], arena: int, _held: object) -> None:
        if self._entry(self._addresses(*addresses), arena, self._weights):
            raise Error(f"The model failed on these inputs: {_raised()}")


class _RaisedError(ctypes.Structure):
    """The start of an error object of TVM's C interface."""

    _fields_ = (
        ("header", ctypes.c_uint64 * 3),
        ("kind", ctypes.c_void_p * 2),
        ("message", ctypes.c_void_p),
        ("length", ctypes.c_size_t),
    )


def _raised() -> str:
    """The message that a kernel left with this thread."""
    error = ctypes.POINTER(_RaisedError)()
    tvm_runtime().TVMFFIErrorMoveFromRaised(ctypes.byref(error))
    if not error:
        return "there is no memory for a kernel's scratch."
    message = ctypes.string_at(error.contents.message, error.contents.length)
    tvm_runtime().TVMFFIObjectDecRef(error)
    return message.decode(errors="replace")
