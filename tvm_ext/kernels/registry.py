"""Op strategies: which implementations apply to a workload on a target."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware import libraries
from tvm_ext.hardware.cpus import PRESETS
from tvm_ext.kernels import layouts
from tvm_ext.support.errors import Error, suggest
from tvm_ext.workloads import OPS, Workload
from tvm_ext.workloads.epilogue import ALL_STEPS


@dataclass(frozen=True)
class Implementation:
    """One way to compute a workload. `OpStrategy.add_implementation` explains the fields."""

    compute: Callable[..., Any]
    schedule: Callable[..., Any]
    name: str
    plevel: int
    layout: str
    out_layout: str
    pack: Callable[..., Any] | None
    tables: Callable[..., Sequence[Any]] | None
    fuses: frozenset[str]
    #: The name in `libs` that switched it on, if one did.
    library: str = ""
    #: Whether one of this package's own strategies offered it.
    ships: bool = False

    @property
    def is_builtin(self) -> bool:
        """Whether it is one of this package's own schedules."""
        if self.library:
            return False
        modules = (getattr(part, "__module__", "") for part in (self.compute, self.schedule))
        return all(str(module).startswith("tvm_ext.schedules.") for module in modules)

    def layouts_for(self, arrives: str) -> tuple[str, str]:
        """The layouts that it reads and writes, if its input is made in `arrives`."""
        follows = layouts.BLOCKED if arrives == layouts.BLOCKED else layouts.PLAIN
        reads, writes = (
            follows if layout == layouts.ANY else layout
            for layout in (self.layout, self.out_layout)
        )
        return reads, writes


@dataclass(frozen=True)
class Fallback:
    """A schedule for the PrimFuncs that no strategy covers, and a test of whether it applies.

    `operators` holds, by Relax operator, a function `(cfg, call)` that gives a scheduled PrimFunc
    to use in place of TVM's own, or None to decline.
    """

    applies: Callable[[Any], bool]
    schedule: Callable[..., Any]
    operators: Mapping[str, Callable[..., Any]] = field(default_factory=dict)


class OpStrategy:
    """The implementations that apply to one workload."""

    def __init__(self) -> None:
        self.implementations: list[Implementation] = []
        self.declined: dict[str, str] = {}

    def decline(self, name: str, reason: str) -> None:
        """Say why the implementation `name` does not apply. `explain` and `bench` show it."""
        self.declined[name] = reason

    def add_implementation(
        self,
        compute: Callable[..., Any],
        schedule: Callable[..., Any],
        name: str = "default",
        plevel: int = 10,
        *,
        layout: str = layouts.PLAIN,
        out_layout: str | None = None,
        pack: Callable[..., Any] | None = None,
        tables: Callable[..., Sequence[Any]] | None = None,
        fuses: Iterable[str] = (),
    ) -> None:
        """Offer an implementation. Unless a pin or a record says otherwise, the top plevel wins.

        `compute(cfg, workload, data, [weight], *tables, *operands)` returns a TE tensor, and
        `schedule(cfg, workload, sch)` works on its `s_tir.Schedule`. `layout` is the input's, and
        also the output's unless `out_layout` is given. `pack(cfg, workload, weight)` rearranges
        the weights, and `tables(cfg, workload)` makes further constants, both in NumPy. `fuses`
        names the epilogue steps that `compute` applies; the passes supply the others.
        """
        if not callable(compute) or not callable(schedule):
            raise Error(f"The compute and the schedule of {name} must be functions.")
        out_layout = out_layout or layout
        for given in (layout, out_layout):
            if given not in layouts.ALL:
                raise Error(
                    f"{name} has the unknown layout {given!r}.", suggest(given, layouts.ALL)
                )
        steps = frozenset([fuses] if isinstance(fuses, str) else fuses)
        for step in sorted(steps - ALL_STEPS):
            raise Error(
                f"{name} fuses the unknown step {step!r}.", suggest(step, sorted(ALL_STEPS))
            )
        self.implementations.append(
            Implementation(compute, schedule, name, plevel, layout, out_layout, pack, tables, steps)
        )


StrategyFunction = Callable[[Any, Target], OpStrategy | None]
_Function = TypeVar("_Function", bound=StrategyFunction)

_strategies: list[tuple[str, frozenset[str], StrategyFunction]] = []


def register_strategy(
    op: str, target: str | Iterable[str] = "cpu"
) -> Callable[[_Function], _Function]:
    """Decorate a function `(workload, target)` that returns an `OpStrategy`, or None to decline.

    `target` is one or more keys: "cpu", "x86", "arm", an architecture, a description's name, or
    one of the TVM target's own; or "lib:NAME", for targets with NAME in their `libs`. Every
    strategy that matches contributes; of two implementations with one name, the later stands.
    """
    if op not in OPS:
        raise Error(f"There is no strategy for the op {op!r}.", suggest(str(op), OPS))
    wanted = frozenset([target] if isinstance(target, str) else target)
    if not all(isinstance(key, str) for key in wanted) or "host" in wanted:
        raise Error(
            f"{target!r} is not a target key.", suggest("", ["cpu", "x86", "arm", *PRESETS])
        )

    def register(function: _Function) -> _Function:
        _strategies.append((op, wanted, function))
        libraries.declared.update(filter(None, map(_library, wanted)))
        return function

    return register


_fallbacks: dict[str, Fallback] = {}


def register_fallback(kind: str, fallback: Fallback) -> None:
    """Set the generic schedule for a kind of target."""
    _fallbacks[kind] = fallback


def fallback(target: Target) -> Fallback:
    """The generic schedule for `target`."""
    return _fallbacks[target.kind.name]


def implementations(workload: Workload, target: Target) -> list[Implementation]:
    """Every implementation that applies, by falling plevel and then by name."""
    found: dict[str, Implementation] = {}
    for strategy in _matching(workload, target):
        found |= {each.name: each for each in strategy.implementations}
    return sorted(found.values(), key=lambda each: (-each.plevel, each.name))


def declined(workload: Workload, target: Target) -> dict[str, str]:
    """The implementations that said why they do not apply, with their reasons."""
    return {k: v for strategy in _matching(workload, target) for k, v in strategy.declined.items()}


def _matching(workload: Workload, target: Target) -> Iterator[OpStrategy]:
    keys = targets.keys(target)
    for op, wanted, function in _strategies:
        if op != workload.op or not wanted & keys:
            continue
        strategy = function(workload, target)
        if strategy is None:
            continue
        if not isinstance(strategy, OpStrategy):
            raise Error(
                f"The strategy {function.__name__} returned {type(strategy).__name__}.",
                "Return an OpStrategy, or None to decline.",
            )
        library = min(map(_library, wanted & keys))
        ships = str(getattr(function, "__module__", "")).startswith("tvm_ext.strategies.")
        marked = OpStrategy()
        marked.declined = strategy.declined
        marked.implementations = [
            replace(each, library=library, ships=ships) for each in strategy.implementations
        ]
        yield marked


def _library(key: str) -> str:
    return key.removeprefix(libraries.KEY_PREFIX) if key.startswith(libraries.KEY_PREFIX) else ""
