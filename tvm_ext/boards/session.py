"""Borrowing one board from a tracker's pool."""

import contextlib
import functools
import json
import math
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

from tvm.rpc import RPCSession
from tvm.runtime import Device
from tvm_ffi import Function

from tvm_ext._tvm import rpc
from tvm_ext.boards import facts
from tvm_ext.boards.description import Description
from tvm_ext.boards.remote_model import RemoteModel
from tvm_ext.boards.tracker import parse_address, summary
from tvm_ext.hardware import gpus
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.hardware.gpus import Gpu
from tvm_ext.native import opencl as opencl_runtime
from tvm_ext.native.build import SOURCES, build
from tvm_ext.native.runtime import ARCHITECTURES
from tvm_ext.support.errors import Error, SessionLimitError, gist, suggest
from tvm_ext.support.files import PathLike
from tvm_ext.targets import opencl_devices as opencl

if TYPE_CHECKING:
    from tvm_ext.runtime.model import Model

_HANDSHAKE_SECONDS = 15


class _Said(NamedTuple):
    """What a board's failure says. RPC carries it as text alone."""

    timed_out: bool
    #: How its code crashed, if it did.
    crash: str
    message: str

    @classmethod
    def parse(cls, error: Exception) -> "_Said":
        text = str(error)
        return cls(
            "RPCSessionTimeoutError" in f"{type(error).__name__}: {text}",
            text.partition("The session crashed: ")[2].partition("\n")[0],
            text.rpartition("Error caught from RPC call:")[2].strip(),
        )


def connect(
    tracker: str, key: str, *, timeout: float = 30, session_timeout: float | None = 600
) -> "Session":
    """Borrow a board from the tracker at "HOST:PORT", waiting `timeout` seconds for a free one.

    The board ends the session after `session_timeout` seconds, which stops a kernel that loops.
    """
    check_seconds("timeout", timeout)
    if session_timeout is not None:
        check_seconds("session_timeout", session_timeout)
    deadline = time.monotonic() + timeout
    status = summary(tracker)
    # A key with a queue but no board is one whose board may be reconnecting.
    if key not in status["queue_info"] and key not in _keys(status):
        raise Error(
            f"The tracker at {tracker} has no board with the key {key!r}.",
            suggest(str(key), _keys(status)),
        )
    refusal = ""
    while (left := deadline - time.monotonic()) > 0:
        try:
            ticket = rpc.request_ticket(parse_address(tracker), key, left)
        except OSError:
            time.sleep(min(0.2, left))
            continue
        try:
            remote, handle = rpc.open_session(*ticket, session_timeout or 0, _HANDSHAKE_SECONDS)
        except OSError:
            refusal = f" The last one offered, {ticket[0]}:{ticket[1]}, could not be reached."
            continue
        return Session(key, remote, handle, session_timeout)
    known = _keys(summary(tracker))
    if key not in known:
        raise Error(
            f"The board {key} has left the tracker at {tracker} and was not back in {timeout:g} s.",
            f"Start it again. Known: {', '.join(known) or 'none'}.",
        )
    raise Error(
        f"No board with the key {key} became free in {timeout:g} s.{refusal}",
        "Close the sessions that hold them, or wait longer. `tvm-ext board list` shows the pool.",
    )


def check_seconds(name: str, value: float) -> None:
    """Refuse a time limit that is not a positive number."""
    if not (isinstance(value, int | float) and 0 < value < 1e9):
        raise Error(f"{name} is {value!r}.", "Give a positive number of seconds.")


def _keys(status: rpc.Summary) -> list[str]:
    return sorted({server["key"].partition(":")[2] for server in status["server_info"]})


class Session:
    """The sole use of one board, until it is closed. `connect` makes one."""

    def __init__(
        self, key: str, remote: RPCSession, handle: socket.socket, limit: float | None
    ) -> None:
        self.key = key
        #: TVM's `RPCSession`. Use it within `guard()`.
        self.remote = remote
        self._handle = handle
        self._limit = limit
        self._opened = time.monotonic()
        self._closed = False
        self._uses_opencl = False

    @property
    def cpu(self) -> Cpu:
        """The board's CPU, for `tvm_ext.target`."""
        return self._description.cpu

    @property
    def emulated(self) -> bool:
        """Whether the board is an emulator, whose timings say nothing of real hardware."""
        return self._description.emulated

    def gpu(self, device: int | str | None = None) -> Gpu:
        """One of the board's OpenCL devices, for `tvm_ext.target`. Default: the preferred one."""
        with self.guard():
            return opencl.described(self._opencl)[opencl.position(self._opencl, device)]

    def opencl(self, device: int | str | None = None) -> Device:
        """TVM's handle for that device. `remote` can load OpenCL code from then on."""
        with self.guard():
            return self.remote.cl(opencl.position(self._opencl, device))

    def device(self, kind: str, which: int | str | None) -> Device:
        """`opencl` for any kind of GPU. CUDA and ROCm need a stock server, and go by number."""
        if kind == "opencl":
            return self.opencl(which)
        with self.guard():
            number = str(which or 0)
            is_number = number.isdecimal() and len(number) < 10
            if is_number and (found := self.remote.device(kind, int(number))).exist:
                return found
        raise Error(
            f"Board {self.key} has no {kind} device with the number {number}.",
            f"It must run TVM's own RPC server, with the {kind} runtime.",
        )

    def described(self, kind: str, which: int | str | None) -> Gpu:
        """`gpu` for any kind of GPU."""
        if kind == "opencl":
            return self.gpu(which)
        found = self.device(kind, which)
        with self.guard():
            return gpus.native(kind, found.device_name, found.multi_processor_count)

    def load(self, model: "Model | PathLike", *, device: int | str | None = None) -> RemoteModel:
        """Upload a compiled model or a saved one, having checked that this board can run it.

        For OpenCL, `device` is a device's number or a part of its name.
        """
        return RemoteModel(self, self._description, model, device)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Turn the failures of calls through `remote` into `Error`s.

        If the board has crashed, timed out or been lost, the session is then `closed`.
        """
        if self._closed:
            raise Error(f"The session on board {self.key} is closed.", "Connect again.")
        try:
            yield
        except KeyboardInterrupt:
            self.close()  # The reply to the interrupted call would answer the next one.
            raise
        except Error:
            raise
        except Exception as error:
            if not hasattr(error, "__tvm_ffi_error__"):
                raise
            raise self._explain(error) from error

    @property
    def closed(self) -> bool:
        """Whether the session is over."""
        return self._closed

    def close(self) -> None:
        """Give the board back. From another thread, this also interrupts a running call."""
        self._closed = True
        rpc.hang_up(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _explain(self, error: Exception) -> Error:
        said = _Said.parse(error)
        # The board's own word is lost if the limit fell between two calls.
        expired = time.monotonic() - self._opened > (self._limit or math.inf)
        if self._limit and (expired or said.timed_out):
            self.close()
            return SessionLimitError(
                f"The session on board {self.key} reached its limit of {self._limit:g} s.",
                "A kernel may be looping. If the work is just long, raise session_timeout.",
            )
        if said.crash:
            self.close()
            return Error(
                f"The code crashed on board {self.key}: {said.crash}.",
                "Check its schedule, its target and the board's memory. Connect again to go on.",
            )
        if self._closed or not self._answers():
            self.close()
            return Error(
                f"Lost the connection to board {self.key}.",
                "Its server or its tunnel ended. Connect again: a supervised board comes back.",
            )
        if self._uses_opencl:
            # RPC drops an error's kind. The runtime's have a cause, a build log and a remedy.
            return Error(f"On board {self.key}: {said.message}")
        return Error(f"Board {self.key} reported: {gist(error)}", "The session is still open.")

    def _answers(self) -> bool:
        try:
            self.remote.get_function("tvm.rpc.server.workpath")
        except Exception:
            return False
        return True

    def _opencl(self, name: str) -> Function:
        """A function of the OpenCL runtime, which is sent to the board when first needed."""
        name, self._uses_opencl = f"tvm_ext.opencl.{name}", True
        with contextlib.suppress(AttributeError):
            return self.remote.get_function(name)
        self.remote.upload(str(opencl_runtime.library(self.cpu.arch)), opencl_runtime.LIBRARY)
        self.remote.load_module(opencl_runtime.LIBRARY)
        return self.remote.get_function(name)

    @functools.cached_property
    def _description(self) -> Description:
        with self.guard():
            try:
                describe = self.remote.get_function("tvm_ext.board.description")
            except AttributeError:
                return self._inspect_stock_server()
            return Description.from_data(json.loads(describe())) or self._inspect_stock_server()

    def _inspect_stock_server(self) -> Description:
        """Its architecture is the one whose code it can load."""
        hint = "TVM's runtime there must be the same release, on AArch64 or x86-64 Linux."
        for arch in ARCHITECTURES:
            try:
                library = build("read_text.so", [SOURCES / "read_text.cc"], arch)
            except Error as error:
                hint = str(error).replace("\n", " ")
                continue
            name = f"tvm_ext_read_text_{arch}.so"
            self.remote.upload(str(library), name)
            try:
                module = self.remote.load_module(name)
            except Exception:
                if self._answers():
                    continue
                raise
            return facts.describe(arch, module["read_text"])
        raise Error(f"Cannot tell what kind of machine board {self.key} is.", hint)
