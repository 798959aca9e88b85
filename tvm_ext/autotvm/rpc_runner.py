"""Runs trials on every board under a key of TVM's RPC tracker."""

import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tvm.target import Target

from tvm_ext.autotvm import backend, timing
from tvm_ext.autotvm.measure import Runner, check_positive
from tvm_ext.autotvm.program import Outcome
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.records import record
from tvm_ext.records.record import ErrorNo
from tvm_ext.support.errors import Error, SessionLimitError

if TYPE_CHECKING:
    from tvm_ext.boards import PoolEntry, Session

log = logging.getLogger("tvm_ext.autotvm")

#: A board that dies looks like a kernel that crashes, until the kernel has had another board.
_ATTEMPTS = 3


class RPCRunner(Runner):
    """Each trial borrows a board for itself, so boards may come, go and be shared meanwhile.

    With no board free for `wait` seconds, the tuning stops with an `Error`.
    """

    def __init__(
        self,
        key: str,
        host: str = "127.0.0.1",
        port: int = 9190,
        *,
        timeout: float = 60,
        repeat: int = 3,
        min_repeat_ms: float = 15,
        wait: float = 120,
    ) -> None:
        super().__init__(timeout, repeat, min_repeat_ms)
        check_positive("wait", wait)
        self.key, self.wait = key, wait
        self.tracker = f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"
        self._board: tuple[Cpu, bool] | None = None

    def board(self) -> tuple[Cpu, bool]:
        """The boards' CPU, and whether they are emulated."""
        if self._board is None:
            with self._connect(self.timeout) as session:
                self._board = session.cpu, session.emulated
            for entry in self._pool():
                mixed = 0 < entry.emulated < len(entry.cpus)
                if mixed or set(entry.cpus) - {None, self._board[0]}:
                    self._board = None
                    raise self._unlike()
        return self._board

    def machine(self, target: Target) -> str:
        cpu, is_emulated = self.board()
        backend.check_runs_on(target, cpu, self.key)
        if not backend.is_cpu(target):
            with self._connect(self.timeout) as session:
                backend.check_device(target, session)
        return record.machine(target, is_emulated)

    def width(self) -> int:
        try:
            return max(sum(len(entry.cpus) for entry in self._pool()), 1)
        except Error:
            return 1  # A board's process takes over a tracker that has gone.

    def run(self, heats: Sequence[timing.Heat]) -> Iterator[tuple[int, list[Outcome], float]]:
        waiting: queue.SimpleQueue[tuple[int, timing.Heat]] = queue.SimpleQueue()
        done: queue.SimpleQueue[tuple[int, list[Outcome], float] | Exception] = queue.SimpleQueue()
        sessions: list[Session] = []
        stopping = threading.Event()
        for job in enumerate(heats):
            waiting.put(job)

        def work() -> None:
            try:
                while not stopping.is_set():
                    position, heat = waiting.get_nowait()
                    start = time.monotonic()
                    outcomes = self._run_one(heat, sessions, stopping)
                    done.put((position, outcomes, time.monotonic() - start))
            except queue.Empty:
                pass
            except Exception as error:
                done.put(error)

        for _ in range(min(self.width(), len(heats))):
            threading.Thread(target=work, name="tvm_ext trials", daemon=True).start()
        try:
            for _ in heats:
                if isinstance(result := done.get(), Exception):
                    raise result
                yield result
        finally:
            stopping.set()
            for session in sessions:
                session.close()

    def _run_one(
        self, heat: timing.Heat, sessions: list["Session"], stopping: threading.Event
    ) -> list[Outcome]:
        reason = ""
        for _ in range(_ATTEMPTS):
            with self._connect(self.limit(heat)) as session:
                sessions.append(session)
                if stopping.is_set():
                    break
                try:
                    if (session.cpu, session.emulated) != self._board:
                        break
                    with session.guard():
                        return timing.run_on(session, heat)
                except SessionLimitError as error:
                    return timing.failed(heat, ErrorNo.RUN_TIMEOUT, error.cause)
                except Error as error:
                    reason = error.cause
                if not session.closed or stopping.is_set():
                    return timing.failed(heat, ErrorNo.RUNTIME_DEVICE, reason)
                log.info("%s Its trial goes to the next free board.", reason)
        else:
            return timing.failed(heat, ErrorNo.RUNTIME_DEVICE, reason)
        raise self._unlike()

    def _connect(self, limit: float) -> "Session":
        from tvm_ext import boards

        deadline = time.monotonic() + self.wait
        while True:
            try:
                left = max(deadline - time.monotonic(), 1)
                return boards.connect(self.tracker, self.key, timeout=left, session_timeout=limit)
            except Error:
                # Once the tuning is under way, the tracker may have gone with a lost board.
                if self._board is None or time.monotonic() > deadline:
                    raise
                time.sleep(0.25)

    def _pool(self) -> list["PoolEntry"]:
        from tvm_ext import boards

        return [entry for entry in boards.pool(self.tracker) if entry.key == self.key]

    def _unlike(self) -> Error:
        return Error(
            f"The boards under the key {self.key} are not alike, so their times do not compare.",
            "Give each kind of board a key of its own; tvm-ext board list shows them.",
        )
