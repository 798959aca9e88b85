"""A child process that keeps a board's server alive: qemu, or ssh."""

import collections
import contextlib
import os
import queue
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from tvm_ext.support.errors import Error

_PREFIX = "TVM_EXT "
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3


class EndedError(Exception):
    """The process ended or fell silent. The message is the end of its error output."""


class BoardProcess:
    """Lines that start with "TVM_EXT " are its messages; its standard input is its lifeline."""

    def __init__(
        self, command: Sequence[str], stopping: threading.Event, env: Mapping[str, str]
    ) -> None:
        pipe = subprocess.PIPE
        try:
            # In a session of its own it cannot prompt, and Ctrl-C reaches only us, who clean up.
            self._child = subprocess.Popen(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env={**os.environ, **env},
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"Cannot run {command[0]}: {error.strerror}.", "Reinstall it.") from error
        assert self._child.stdin is not None
        self._input = self._child.stdin
        os.set_blocking(self._input.fileno(), False)
        self._stopping = stopping
        self._server_ended = False
        self._messages: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._errors: collections.deque[str] = collections.deque(maxlen=30)
        self._readers = [
            _read_lines(self._child.stdout, self._keep_message),
            _read_lines(self._child.stderr, self._errors.append),
        ]

    def alive(self) -> bool:
        """Whether the server still runs. ssh outlives it while a client keeps a forward open."""
        return self._child.poll() is None and not self._server_ended

    def receive(self, timeout: float) -> tuple[str, str]:
        """The next message: its first word and the rest."""
        deadline = time.monotonic() + timeout
        while True:
            open_before = self._readers[0].is_alive() and not self._server_ended
            with contextlib.suppress(queue.Empty):
                word, _, rest = self._messages.get(timeout=_POLL_SECONDS).partition(" ")
                return word, rest
            if not open_before or self._stopping.is_set():
                raise self.ended()
            if time.monotonic() > deadline:
                raise self.ended(f"No answer in {timeout:g} s: timed out")

    def send(self, data: bytes, timeout: float) -> None:
        """Write to its input. `timeout` limits each stall, so a slow link is no failure."""
        rest, progressed = memoryview(data), time.monotonic()
        poller = select.poll()
        poller.register(self._input, select.POLLOUT)
        while rest:
            if self._stopping.is_set() or time.monotonic() - progressed > timeout:
                raise self.ended(f"No progress in {timeout:g} s: timed out")
            if poller.poll(_POLL_SECONDS * 1000):
                try:
                    rest = rest[os.write(self._input.fileno(), rest) :]
                except OSError:
                    raise self.ended() from None
                progressed = time.monotonic()

    def beat(self) -> None:
        """Tell the server that it is still wanted."""
        with contextlib.suppress(OSError):
            os.write(self._input.fileno(), b"\n")

    def ended(self, reason: str = "") -> EndedError:
        """Close it, and say what it last complained of."""
        self.close()
        lines = [line for line in [*self._errors, reason] if line.strip()]
        return EndedError("\n".join(lines) or f"exit status {self._child.returncode}")

    def close(self) -> None:
        """Cut the lifeline, on which the server cleans up and ends; then insist."""
        if self._input.closed:
            return
        self._input.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE_SECONDS)
        # The group also holds the ssh that reaches a jump host.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        for reader in self._readers:
            reader.join(_GRACE_SECONDS)

    def _keep_message(self, line: str) -> None:
        # A login script may print anything first, with or without a newline.
        if line.endswith(f"{_PREFIX}ended"):
            self._server_ended = True
        elif _PREFIX in line:
            self._messages.put(line.partition(_PREFIX)[2])


def _read_lines(stream: IO[bytes] | None, keep: Callable[[str], None]) -> threading.Thread:
    def read() -> None:
        assert stream is not None
        with stream:
            for line in stream:
                keep(line.decode(errors="replace").rstrip("\r\n"))

    thread = threading.Thread(target=read, name="tvm_ext board output", daemon=True)
    thread.start()
    return thread
