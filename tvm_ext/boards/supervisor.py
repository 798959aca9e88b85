"""Keeps one board in a tracker's pool, whatever happens to its server or its tunnel."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack

from tvm.target import Target

from tvm_ext.boards.description import Description
from tvm_ext.boards.process import BoardProcess, EndedError
from tvm_ext.boards.session import Session, connect
from tvm_ext.boards.tracker import Membership
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.native.build import SOURCES, build
from tvm_ext.support.errors import Error
from tvm_ext.targets import target

log = logging.getLogger("tvm_ext.boards")

#: Starts the server and returns once the tracker lists it. The event cancels that.
Launcher = Callable[[Membership, threading.Event], tuple[BoardProcess, Description]]

_BEAT_SECONDS = 0.25
# Often enough to be back soon, and seldom enough not to look like an attack on the sshd.
_RETRY_SECONDS = (0.5, 1, 2, 4)


class _Timeouts(TypedDict, total=False):
    timeout: float
    session_timeout: float | None


@dataclass(frozen=True)
class Board:
    """A board on offer under `key`, at the tracker whose "HOST:PORT" is `tracker`."""

    tracker: str
    key: str
    cpu: Cpu
    emulated: bool

    @property
    def target(self) -> Target:
        """What to compile for."""
        return target(self.cpu)

    def connect(self, **options: Unpack[_Timeouts]) -> Session:
        """`connect` to this tracker and key."""
        return connect(self.tracker, self.key, **options)


def server_program(arch: str) -> Path:
    """The RPC server for `arch`, with TVM's runtime libraries beside it."""
    return build("board_server", [SOURCES / "board_server.cc"], arch)


def check_key(key: str) -> None:
    """TVM's protocol splits keys at spaces and colons."""
    if not isinstance(key, str) or not re.fullmatch(r"\w[\w.-]{0,63}", key, re.ASCII):
        raise Error(
            f"{key!r} cannot be a board's key.",
            "Use up to 64 letters, digits, '_', '.' and '-', such as pi4.",
        )


@contextlib.contextmanager
def supervise(launch: Launcher, key: str, tracker: str | None) -> Iterator[Board]:
    """The first launch's failure is raised; later ones are logged and tried again."""
    stopping = threading.Event()
    with contextlib.closing(Membership(tracker)) as membership:
        process, description = launch(membership, stopping)
        keeper = threading.Thread(
            target=_keep_alive,
            args=(process, launch, membership, key, stopping),
            name=f"tvm_ext board {key}",
            daemon=True,
        )
        keeper.start()
        try:
            yield Board(membership.address, key, description.cpu, description.emulated)
        finally:
            stopping.set()
            keeper.join()


def _keep_alive(
    process: BoardProcess,
    launch: Launcher,
    membership: Membership,
    key: str,
    stopping: threading.Event,
) -> None:
    try:
        while not stopping.wait(_BEAT_SECONDS):
            membership.start_if_absent()
            process.beat()
            if process.alive():
                continue
            log.warning("Lost board %s (%s). Reconnecting.", key, _gist(process.ended()))
            lost = time.monotonic()
            if replacement := _relaunch(launch, membership, stopping):
                process = replacement
                log.info("Board %s is back after %.1f s.", key, time.monotonic() - lost)
    finally:
        process.close()


def _relaunch(
    launch: Launcher, membership: Membership, stopping: threading.Event
) -> BoardProcess | None:
    attempt, reported = 0, ""
    while not stopping.wait(_RETRY_SECONDS[min(attempt, len(_RETRY_SECONDS) - 1)]):
        attempt += 1
        membership.start_if_absent()
        try:
            return launch(membership, stopping)[0]
        except (Error, OSError) as error:
            cause = str(error).partition("\n")[0]
            if cause != reported and not stopping.is_set():
                log.warning("%s Still trying.", cause)
            reported = cause
    return None


def _gist(ended: EndedError) -> str:
    return str(ended).splitlines()[-1].rstrip(".")
