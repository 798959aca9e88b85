"""A user's wishes for single layers: a pinned implementation, or a schedule of their own."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import TypeVar

from tvm_ext.kernels.layer import Layer
from tvm_ext.kernels.registry import Schedule
from tvm_ext.support.errors import Error, suggest

#: A pin that names no implementation, but keeps the layer out of reduced precision.
STRICT = "float32"

_Wish = TypeVar("_Wish")
pins: ContextVar[Mapping[str, str]] = ContextVar("tvm_ext_pins", default=MappingProxyType({}))
schedules: ContextVar[Mapping[str, Schedule]] = ContextVar(
    "tvm_ext_schedules", default=MappingProxyType({})
)


def pin(layer: Layer | str, implementation: str) -> contextlib.AbstractContextManager[None]:
    """Within this block, compile `layer` with the implementation of that name, or in "float32"."""
    if not isinstance(implementation, str):
        raise Error("pin takes the name of an implementation.", 'For example "conv2d.direct".')
    return _setting(pins, _name_of(layer), implementation)


def replace_schedule(
    layer: Layer | str, schedule: Schedule
) -> contextlib.AbstractContextManager[None]:
    """Within this block, `layer` keeps its compute and gets `schedule(cfg, workload, sch)`."""
    if not callable(schedule):
        raise Error("replace_schedule takes a function of (cfg, workload, sch).")
    return _setting(schedules, _name_of(layer), schedule)


def concerns(name: str) -> bool:
    """Whether the user has a wish for the layer of this name."""
    return name in pins.get() or name in schedules.get()


def check_all_found(names: Iterable[str]) -> None:
    """Refuse a wish for a layer that the model does not have."""
    known = list(names)
    for name in sorted({*pins.get(), *schedules.get()} - set(known)):
        raise Error(f"The model has no layer {name!r}.", suggest(name, known))


def _name_of(layer: Layer | str) -> str:
    if not isinstance(layer, Layer | str):
        raise Error(f"A layer cannot be {type(layer).__name__}.", "Take one from model.layers.")
    return layer if isinstance(layer, str) else layer.name


@contextlib.contextmanager
def _setting(table: ContextVar[Mapping[str, _Wish]], name: str, value: _Wish) -> Iterator[None]:
    token = table.set({**table.get(), name: value})
    try:
        yield
    finally:
        table.reset(token)
