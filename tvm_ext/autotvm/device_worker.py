"""A lasting process that runs kernels on a GPU, whose driver does not survive a fork."""

import contextlib
import functools
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tvm_ext.autotvm import isolation

# The worker has no use for PyTorch, which TVM would spend seconds importing.
_PROGRAM = (
    "import sys; sys.modules['torch'] = None; sys.path[:] = sys.argv[2:]; "
    "from tvm_ext.autotvm.device_worker import serve; serve(int(sys.argv[1]))"
)


class DeviceWorker:
    """Starts when it is first needed, and again after a crash."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(self, function: Callable[[Any], Any], argument: Any, timeout: float) -> Any:
        """`function(argument)` in the worker, or a `Died`. An `Error` there is raised here."""
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send((function, argument, timeout))
            result = pipe.recv()
        except (EOFError, OSError):
            result = isolation.death(process.wait(), timeout)
            self.stop()
        except BaseException:
            self.stop()
            raise
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self) -> None:
        """End the process, if there is one."""
        if self._running:
            _end(*self._running)
            self._running = None

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
        weakref.finalize(self, _end, process, ours)
        return process, ours


def _end(process: "subprocess.Popen[bytes]", pipe: Connection) -> None:
    process.kill()
    process.wait()
    pipe.close()


def serve(descriptor: int) -> None:
    """The worker's life, which ends when the other end of its pipe closes."""
    isolation.detach()
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        while True:
            function, argument, timeout = pipe.recv()
            signal.setitimer(signal.ITIMER_REAL, timeout)
            isolation.answer(functools.partial(function, argument), pipe)
            signal.setitimer(signal.ITIMER_REAL, 0)
