"""Runs a model that is a flat list of kernel calls on one arena. This needs no import of TVM."""

import ctypes
import functools
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tvm_ext.hardware import probe
from tvm_ext.hardware.cpus import ALIGNMENT
from tvm_ext.runtime import pool
from tvm_ext.runtime.library import Library, tvm_runtime
from tvm_ext.runtime.signature import Signature
from tvm_ext.support.errors import Error
from tvm_ext.support.named_sizes import Rule

#: A library's symbols, which docs/formats.md describes.
ENTRY, ARENA_BYTES, WEIGHTS = "tvm_ext_calls", "tvm_ext_arena_bytes", "tvm_ext_weights"
OPEN_ENTRY, PLAN, PLAN_LENGTH = "tvm_ext_open_calls", "tvm_ext_plan", "tvm_ext_plan_length"

_Entry = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
_Planner = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2)
#: How far an error looks for a size that would do.
_NEAR = 1024
#: From about this size on, glibc maps each block anew, and clearing its pages can outlast a layer.
_NEVER_REUSED = 31 * 2**20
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


class _Results:
    """The memory for one output. A large one's is used again, once the caller has let go of it."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._spare: deque[tuple[np.ndarray, int]] = deque(maxlen=1)

    def take(self, shape: Sequence[int]) -> tuple[np.ndarray, int]:
        """An array, and its address."""
        size = math.prod(shape) * self._dtype.itemsize
        if size < _NEVER_REUSED:
            room, address = aligned(size)
            return np.ndarray(shape, self._dtype, room), address
        try:
            room, address = self._spare.pop()
        except IndexError:
            room, address = aligned(size)
        if len(room) < size:
            del room
            room, address = aligned(size)
        # Every view of the array holds this, whereas NumPy would look through an array of its own.
        lent = (ctypes.c_char * size).from_address(address)
        weakref.finalize(lent, self._spare.append, (room, address)).atexit = False
        return np.ndarray(shape, self._dtype, memoryview(lent)), address


class _Plan(NamedTuple):
    """What one call needs. `numbers` is what the library worked out for its open sizes."""

    arena_bytes: int
    shapes: Sequence[Sequence[int]]
    numbers: "ctypes.Array[ctypes.c_int64] | None" = None


def _fixed_plan(library: Library, signature: Signature) -> Callable[[Sequence[np.ndarray]], _Plan]:
    plan = _Plan(library.size(ARENA_BYTES), [port.fixed_shape for port in signature.outputs])
    return lambda _: plan


class OpenPlans:
    """Gives the plan for some inputs, or names the rule that they break."""

    def __init__(self, library: Library, signature: Signature) -> None:
        self._signature, self._planner = signature, _Planner(library.address(PLAN))
        self._sizes = ctypes.c_int64 * len(signature.sizes)
        self._numbers = ctypes.c_int64 * library.size(PLAN_LENGTH)

    def __call__(self, inputs: Sequence[np.ndarray]) -> _Plan:
        sizes, numbers = self._signature.sizes_in([x.shape for x in inputs]), self._numbers()
        if broken := self._planner(self._sizes(*sizes.values()), numbers):
            raise self._refusal(sizes, self._signature.rules[broken - 1])
        rest = itertools.islice(iter(numbers), 1, None)
        ranks = (len(port.shape or ()) for port in self._signature.outputs)
        return _Plan(numbers[0], [tuple(itertools.islice(rest, rank)) for rank in ranks], numbers)

    def _refusal(self, sizes: dict[str, int], rule: Rule) -> Error:
        """With the nearest values of one name that break no rule on it."""

        def suits(name: str, value: int) -> bool:
            broken = self._planner(self._sizes(*(sizes | {name: value}).values()), self._numbers())
            return not broken or name not in self._signature.rules[broken - 1].names

        remedy = "Resize or pad the input."
        for name in rule.names[:1] * (len(rule.names) == 1):
            sides = (range(sizes[name], sizes[name] + way * _NEAR, way) for way in (-1, 1))
            nearest = (next((x for x in side if suits(name, x)), None) for side in sides)
            if found := " or ".join(f"{name}={each}" for each in nearest if each):
                remedy = f"Resize or pad the input, as to {found}."
        given = ", ".join(f"{name}={sizes[name]}" for name in rule.names)
        return Error(f"The model cannot take {given}: {rule.text}.", remedy)


class Calls:
    """Threads may call it at once: each borrows an arena. A saved library has its own `weights`."""

    def __init__(
        self, library: Library, signature: Signature, weights: np.ndarray | None = None
    ) -> None:
        for name in (f"TVMBackend{each}" for each in _BACKEND):
            library.point(name, ctypes.cast(tvm_runtime()[name], ctypes.c_void_p).value or 0)
        self._adopted = pool.adopt(library)
        self._kept = library, weights
        self._entry = _Entry(library.address(OPEN_ENTRY if signature.sizes else ENTRY))
        self._planned = (
            OpenPlans(library, signature) if signature.sizes else _fixed_plan(library, signature)
        )
        self._weights = library.address(WEIGHTS) if weights is None else weights.ctypes.data
        self._results = [_Results(port.numpy_dtype) for port in signature.outputs]
        self._addresses = ctypes.c_void_p * (len(signature.inputs) + len(signature.outputs))
        self._arenas: list[tuple[np.ndarray, int]] = []
        #: A burst of callers leaves no more arenas behind than this.
        self._most_arenas = max(probe.thread_count(), 8)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [each if each.flags.aligned else each.copy() for each in inputs]
        addresses, outputs = [each.ctypes.data for each in inputs], []
        plan = self._planned(inputs)
        for shape, results in zip(plan.shapes, self._results, strict=True):
            output, address = results.take(shape)
            outputs.append(output)
            addresses.append(address)
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = aligned(plan.arena_bytes)
        if len(arena[0]) < plan.arena_bytes:
            del arena
            arena = aligned(plan.arena_bytes)
        # The call holds all that it uses, in case this thread is interrupted while it waits.
        run = functools.partial(self._run, addresses, arena[1], plan, (arena, inputs, outputs))
        pool.call(run, self._adopted)
        if len(self._arenas) < self._most_arenas:
            self._arenas.append(arena)
        return outputs

    def _run(self, addresses: list[int], arena: int, plan: _Plan, _held: object) -> None:
        if self._entry(self._addresses(*addresses), arena, self._weights, plan.numbers):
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
