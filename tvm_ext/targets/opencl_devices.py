"""OpenCL devices: which there are, and TVM's handle for one."""

import json
from collections.abc import Callable
from typing import Any

import tvm

from tvm_ext.hardware import gpus
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.native import opencl as runtime
from tvm_ext.support.errors import Error

#: Gives one of the runtime's functions, here or on a board.
Lookup = Callable[[str], Any]


def devices() -> list[Gpu]:
    """This machine's devices, the preferred one first. Having none is an error that says why."""
    return described(runtime.function)


def device(which: int | str | None = None) -> tvm.runtime.Device:
    """The device with this position in `devices()`, or with this text in its name."""
    return tvm.opencl(position(runtime.function, which))


def described(lookup: Lookup) -> list[Gpu]:
    """`devices`, for any process that has the runtime."""
    return [gpus.from_facts(facts) for facts in json.loads(lookup("devices")())]


def position(lookup: Lookup, which: int | str | None) -> int:
    """The number of the device that `which` means."""
    if isinstance(which, bool) or not isinstance(which, int | str | None):
        raise Error(f"A device cannot be {which!r}.", "Give its number or a part of its name.")
    return int(lookup("find")(str(which or 0)))


def counters() -> dict[str, int]:
    """The uploads, downloads, launches, images read and program builds of this process so far."""
    return json.loads(runtime.function("counters")())
