"""State that a forked child must not inherit, since it has none of its parent's other threads."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from tvm_ext.support.errors import Error

_T = TypeVar("_T")


class PerProcess(Generic[_T]):
    """A value that is made anew in each forked child. For module-level use: it is never freed."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self.value = make()
        os.register_at_fork(after_in_child=lambda: setattr(self, "value", make()))


def lock() -> "PerProcess[threading.RLock]":
    return PerProcess(threading.RLock)


_gpu_process: int | None = None


def note_gpu_use() -> None:
    """Call where a GPU's driver is started."""
    global _gpu_process
    _gpu_process = _gpu_process or os.getpid()


def check_gpu_usable() -> None:
    if _gpu_process not in (None, os.getpid()):
        raise Error(
            "This process was forked from one that had used a GPU, whose driver does not survive.",
            'Load the model after the fork, or start processes with the method "spawn".',
        )
