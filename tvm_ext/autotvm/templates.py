"""A user's own templates: functions that define knobs and return a schedule."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar, cast

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels import knobs
from tvm_ext.kernels.config import Config
from tvm_ext.records import record, store
from tvm_ext.records.fingerprint import fingerprint
from tvm_ext.support.errors import Error

_Made = TypeVar("_Made")
_config: ContextVar[Config | None] = ContextVar("tvm_ext_config", default=None)


@dataclass(frozen=True)
class Template:
    """What `template` was given."""

    name: str
    function: Callable[..., object]
    reference: Callable[..., object] | None
    tolerance: float

    @functools.cached_property
    def code_hash(self) -> str:
        """The fingerprint of the function."""
        return fingerprint(self.function)

    def key(self, machine: str, args: Sequence[object]) -> record.Key:
        """The key of this template's records for `args`."""
        try:
            return record.Key(machine, self.name, record.canonical(knobs.plain(tuple(args))), "{}")
        except Error:
            raise Error(
                f"A log cannot hold the arguments of {self.name}.",
                "Pass numbers, strings, and tuples of them; make the tensors within the template.",
            ) from None

    def call(self, cfg: Config, args: Sequence[object]) -> object:
        """Run the function with `cfg` as what `get_config` gives."""
        token = _config.set(cfg)
        try:
            return self.function(*args)
        finally:
            _config.reset(token)


registered: dict[str, Template] = {}


def template(
    name: str, *, reference: Callable[..., object] | None = None, tolerance: float = 1e-5
) -> Callable[[Callable[..., _Made]], Callable[..., _Made]]:
    """Decorate a function that returns `(schedule, tensors)`, so that it can be tuned as `name`.

    A candidate must agree, within `tolerance` of the largest value, with `reference` of the NumPy
    inputs, or else with the unscheduled compute. Calling the function takes the best applied
    record for the current target, or else the defaults.
    """
    if not isinstance(name, str) or not name:
        raise Error("A template needs a name.", 'Write @autotvm.template("my/matmul").')

    def decorate(function: Callable[..., _Made]) -> Callable[..., _Made]:
        registered[name] = made = Template(name, function, reference, tolerance)

        @functools.wraps(function)
        def dispatch(*args: object) -> _Made:
            target = Target.current(allow_none=True) or targets.target("host")
            cfg = Config(targets.hardware(target), _best(made, target, args))
            return cast(_Made, made.call(cfg, args))

        return dispatch

    return decorate


def _best(made: Template, target: Target, args: Sequence[object]) -> dict[str, object]:
    machine = record.machine(target)
    for source in store.in_force(machine):
        measured = {made.name: source.current(made.key(machine, args), made.code_hash)}
        if found := store.winners(measured):
            return found[made.name][1].knobs
    return {}


def get_config() -> Config:
    """The `cfg` of the template that is running."""
    if (cfg := _config.get()) is None:
        raise Error(
            "get_config() is called outside a template.",
            "Decorate the function with @autotvm.template. An op's implementation is passed cfg.",
        )
    return cfg
