"""The switch that every patch obeys.

A patch stays installed and asks `enabled()` on each call. So `disabled()` also covers references
that were taken earlier, and one thread's A/B run does not disturb another's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")

_enabled: ContextVar[bool] = ContextVar("tvm_ext_enabled", default=True)


def enabled() -> bool:
    """Whether the patches apply here."""
    return _enabled.get()


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Within this block TVM behaves as if `tvm_ext` had not been imported."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


def switched(stock: Callable[..., _T], ours: Callable[..., _T]) -> Callable[..., _T]:
    """A stand-in for `stock` that calls `ours(stock, ...)` unless patches are disabled."""

    @functools.wraps(stock)
    def either(*args: object, **kwargs: object) -> _T:
        return ours(stock, *args, **kwargs) if enabled() else stock(*args, **kwargs)

    return either


def wrap(owner: object, name: str, ours: Callable[..., object]) -> None:
    """Route the function or method `owner.name` through `ours(stock, ...)`."""
    setattr(owner, name, switched(getattr(owner, name), ours))
