"""Runs work in other processes, where a crash or an endless loop harms nothing else.

A forked worker starts in milliseconds and has all that its parent has, even a template typed at a
prompt. A fresh one is a new interpreter, for a GPU's driver, which does not survive a fork, and for
runtimes that must not share a process. Either dies by its own alarm, and ends when its pipe closes,
so it cannot outlive a parent that was killed by much.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Generic, NoReturn, TypeVar

import cloudpickle

from tvm_ext.support import tvm_import
from tvm_ext.support.errors import Error, gist

T = TypeVar("T")
Job = Callable[[], T | Generator[T, None, None]]

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from tvm_ext.support.workers import serve; "
    "serve(*map(int, sys.argv[1:3]))"
)
_LONGEST_ALARM = 1e8


@dataclass(frozen=True)
class Died:
    """What stands for the result of a job that gave none."""

    timed_out: bool
    reason: str


class Worker(Generic[T]):
    """A process that does one job at a time. It starts when it is needed, and again after a crash.

    A job that is a generator answers with its first value, and keeps its state for `resume`.
    """

    def __init__(self, *, fresh: bool) -> None:
        self._fresh = fresh
        self._end: Callable[[], int | None] | None = None

    def call(self, job: Job[T], timeout: float = 0) -> T | Died:
        """`submit`, then `result`."""
        self.submit(job, timeout)
        return self.result()

    def resume(self, timeout: float = 0) -> T | Died:
        """The next value of the last job."""
        self._send(None, timeout)
        return self.result()

    def submit(self, job: Job[T], timeout: float = 0) -> None:
        """Start `job`, which may take `timeout` seconds; with 0, any time.

        A worker that is forked for it inherits it. Any other is sent a pickle.
        """
        if self._end is None:
            self._start(job, timeout)
            if not self._fresh:
                return
        self._send(job, timeout)

    def result(self) -> T | Died:
        """Wait for the job. An `Error` that it raised is raised here."""
        try:
            reply: T | Died | Error = self.pipe.recv()
        except (EOFError, OSError):
            return _death(self.stop() or 0, self._timeout)
        except BaseException:
            self.stop()  # The reply to an interrupted job would answer the next one.
            raise
        if isinstance(reply, Error):
            raise reply
        return reply

    def stop(self) -> int | None:
        """End the process, if there is one. Gives its exit code, which is negative for a signal."""
        end, self._end = self._end, None
        return end() if end else None

    def _send(self, job: Job[T] | None, timeout: float) -> None:
        self._timeout = timeout
        with contextlib.suppress(OSError):  # `result` tells how it died.
            self.pipe.send_bytes(cloudpickle.dumps((job, timeout)))

    def _start(self, job: Job[T], timeout: float) -> None:
        try:
            self.pipe, theirs = Pipe()
            with theirs:
                process = _spawn(theirs) if self._fresh else _Fork(job, timeout, self.pipe, theirs)
        except OSError as error:
            raise Error(f"Cannot start a worker: {error.strerror}.", "Free some memory.") from error
        self._timeout = timeout
        self._end = weakref.finalize(self, _end, process, self.pipe, os.getpid())


def run_all(
    jobs: Sequence[Callable[[], T]], parallel: int, timeout: float
) -> Iterator[tuple[int, T | Died, float]]:
    """Each job's position, result and seconds, as it ends. Each has a forked worker to itself."""
    waiting = list(enumerate(jobs))
    running: dict[object, tuple[Worker[T], int, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < parallel:
                position, job = waiting.pop(0)
                worker: Worker[T] = Worker(fresh=False)
                worker.submit(job, timeout)
                running[worker.pipe] = worker, position, time.monotonic()
            pipe = wait([worker.pipe for worker, _, _ in running.values()])[0]
            worker, position, started = running[pipe]
            result = worker.result()
            worker.stop()
            del running[pipe]
            yield position, result, time.monotonic() - started
    finally:
        for worker, _, _ in running.values():
            worker.stop()


def _death(code: int, timeout: float) -> Died:
    if code == -signal.SIGALRM:
        return Died(True, f"it took more than {timeout:g} s")
    return Died(False, f"it crashed: {signal.strsignal(-code) if code < 0 else f'status {code}'}")


def _spawn(pipe: Connection) -> "subprocess.Popen[bytes]":
    arguments = (pipe.fileno(), int("torch" in sys.modules), *sys.path)
    command = [sys.executable, "-c", _PROGRAM, *map(str, arguments)]
    return subprocess.Popen(command, pass_fds=[pipe.fileno()], start_new_session=True)


class _Fork:
    """A forked worker's process, with `Popen`'s names."""

    def __init__(self, job: Job[object], timeout: float, ours: Connection, theirs: Connection):
        with warnings.catch_warnings():
            # Python warns of locks that other threads may hold; the alarm ends such a wait.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pid = os.fork()
        if self._pid == 0:
            ours.close()
            _serve_forked(theirs, job, timeout)

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _end(process: "subprocess.Popen[bytes] | _Fork", pipe: Connection, owner: int) -> int | None:
    if os.getpid() != owner:
        return None
    process.kill()  # One that is already dying keeps its own exit code.
    pipe.close()
    return process.wait()


def serve(descriptor: int, parent_has_torch: int) -> None:
    """A fresh worker's life."""
    if not parent_has_torch:
        tvm_import.without_torch()
    _detach()
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        _answer(pipe, *pipe.recv())


def _serve_forked(pipe: Connection, job: Job[object], timeout: float) -> NoReturn:
    try:
        gc.disable()  # a collection would copy every page that it walks
        _detach()
        # The forking thread may own a pool of TVM workers that were not forked. A new one has none.
        thread = threading.Thread(target=_answer, args=(pipe, job, timeout))
        thread.start()
        thread.join()
    finally:
        os._exit(0)


def _detach() -> None:
    """Leave Ctrl-C and the terminal to the parent, and let the alarm be deadly."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.disable()
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    sys.stdout = sys.stderr = os.fdopen(silence, "w")


def _answer(pipe: Connection, job: Job[object] | None, timeout: float) -> NoReturn:
    """Answer `job` and all that follow it, until the pipe closes."""
    values: Iterator[object] = iter(())
    while True:
        signal.setitimer(signal.ITIMER_REAL, min(timeout, _LONGEST_ALARM))
        try:
            if job:
                made = job()
                values = made if isinstance(made, Generator) else iter([made])
            reply = next(values)
        except Error as error:
            reply = Error(str(error))
        except OSError as error:
            reply = Error(f"A worker failed: {error}.")
        except Exception as error:
            reply = Died(False, f"{type(error).__name__}: {gist(error)}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        pipe.send(reply)
        job, timeout = pipe.recv()
