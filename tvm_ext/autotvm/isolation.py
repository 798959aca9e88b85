"""Runs work in forked processes, where a crash or an endless loop harms nothing else.

A fork starts in milliseconds and has every template that its parent has, even one typed at a
prompt. It dies by its own alarm, so it cannot outlive a parent that was killed by much.
"""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from tvm_ext.support.errors import Error


@dataclass(frozen=True)
class Died:
    """What stands for the result of a process that gave none."""

    timed_out: bool
    reason: str


def death(code: int, timeout: float) -> Died:
    """Why a process ended with the exit `code`, which is negative for a signal."""
    if code == -signal.SIGALRM:
        return Died(True, f"it took more than {timeout:g} s")
    return Died(False, f"it crashed: {signal.strsignal(-code) if code < 0 else f'status {code}'}")


def run_all(
    jobs: Sequence[Callable[[], Any]], parallel: int, timeout: float
) -> Iterator[tuple[int, Any, float]]:
    """Each job's position, result and seconds, as it ends. An `Error` in one is raised here."""
    pipe: Any
    waiting = list(enumerate(jobs))
    running: dict[Any, tuple[int, int, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < parallel:
                position, job = waiting.pop(0)
                pipe, pid = _start(job, timeout)
                running[pipe] = position, pid, time.monotonic()
            pipe = wait(list(running))[0]
            try:
                result = pipe.recv()
            except (EOFError, OSError):
                result = Died
            position, pid, started = running.pop(pipe)
            pipe.close()
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if isinstance(result, Error):
                raise result
            result = death(code, timeout) if result is Died else result
            yield position, result, time.monotonic() - started
    finally:
        for pipe, (_, pid, _) in running.items():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            pipe.close()


def _start(job: Callable[[], Any], timeout: float) -> tuple[Any, int]:
    try:
        reader, writer = Pipe(duplex=False)
        with warnings.catch_warnings():
            # Python warns of locks that other threads may hold; the alarm ends such a wait.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
    except OSError as error:
        raise Error(f"Cannot start a worker: {error.strerror}.", "Free some memory.") from error
    if pid == 0:
        reader.close()
        _serve(job, writer, timeout)
    writer.close()
    return reader, pid


def detach() -> None:
    """In a worker: leave Ctrl-C and the terminal to the parent, and let the alarm be deadly."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.disable()
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    sys.stdout = sys.stderr = os.fdopen(silence, "w")


def answer(job: Callable[[], Any], pipe: Connection) -> None:
    """Send what `job` returns, or the `Error` that it raises."""
    try:
        result = job()
    except Error as error:
        result = Error(str(error))
    except OSError as error:
        result = Error(f"A worker failed: {error}.", "Check the space in the temporary folder.")
    except Exception as error:
        result = Died(False, f"{type(error).__name__}: {error}")
    pipe.send(result)


def _serve(job: Callable[[], Any], pipe: Connection, timeout: float) -> NoReturn:
    try:
        gc.disable()  # a collection would copy every page that it walks
        detach()
        signal.setitimer(signal.ITIMER_REAL, timeout)
        # The forking thread may own a pool of TVM workers that were not forked. A new one has none.
        thread = threading.Thread(target=answer, args=(job, pipe))
        thread.start()
        thread.join()
    finally:
        os._exit(0)
