"""How long work reports its progress. Nothing is shown unless a listener is set."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

#: Called with what is being done, how many steps of it are done, and their total if known.
Listener = Callable[[str, int, int | None], None]

_listener: ContextVar[Listener | None] = ContextVar("tvm_ext_progress", default=None)


def report(activity: str, done: int = 0, total: int | None = None) -> None:
    """Tell the listener, if there is one."""
    if listener := _listener.get():
        listener(activity, done, total)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the reports made within this block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
