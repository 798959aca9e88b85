"""Op strategies: which implementations apply to a workload on a target."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from tvm import s_tir, te, tirx
from tvm.target import Target

from tvm_ext import targets, workloads
from tvm_ext.hardware import libraries
from tvm_ext.hardware.cpus import PRESETS
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.errors import Error, notice, suggest
from tvm_ext.workloads import Workload, base, operands
from tvm_ext.workloads.epilogue import ALL_STEPS

# Each takes its own class of workload, and as many tensors as that has.
Compute = Callable[..., te.Tensor | Sequence[te.Tensor]]
Schedule = Callable[[Config, Any, s_tir.Schedule], object]
Pack = Callable[..., np.ndarray | Sequence[np.ndarray]]
Tables = Callable[[Config, Any], Sequence[np.ndarray]]


@dataclass(frozen=True)
class Implementation:
    """One way to compute a workload. `OpStrategy.add_implementation` explains the fields."""

    compute: Compute
    schedule: Schedule
    name: str
    plevel: int
    layout: str
    out_layout: str
    pack: Pack | None
    tables: Tables | None
    fuses: frozenset[str]
    tolerance: float | None = None
    #: The name in `libs` that switched it on, if one did.
    library: str = ""
    #: Whether one of this package's own strategies offered it.
    ships: bool = False
    #: Whether it is written for float32, and is lent to a float16 layer by `half_storage`.
    widens: bool = False
    #: With `widens`: it computes in halves, and sums so many terms in them at most.
    half_run: int = 0
    #: With `half_run` on a CPU: the registers that its templates have, by the record for halves.
    registers: int = 0
    #: Whether it takes its data in either type of float, which saves a cast.
    converts: bool = False

    @property
    def is_reduced(self) -> bool:
        """Whether it rounds the factors of a float32 layer, as TF32 does."""
        return (self.tolerance or 0) > 1e-3 and self.ships

    @property
    def is_builtin(self) -> bool:
        """Whether it is one of this package's own schedules."""
        if self.library:
            return False
        parts = (getattr(part, "func", part) for part in (self.compute, self.schedule))
        modules = (getattr(part, "__module__", "") for part in parts)
        return all(str(module).startswith("tvm_ext.schedules.") for module in modules)

    def layouts_for(self, arrives: str) -> tuple[str, str]:
        """The layouts that it reads and writes, if its input is made in `arrives`."""
        follows = layouts.BLOCKED if arrives == layouts.BLOCKED else layouts.PLAIN
        reads, writes = (
            follows if layout == layouts.ANY else layout
            for layout in (self.layout, self.out_layout)
        )
        return reads, writes

    def operand_layouts(self, workload: Workload, arrives: str) -> tuple[list[str], list[str]]:
        """The layout of each of the workload's arguments, and of each of its results."""
        reads, writes = self.layouts_for(arrives)
        by_role = {base.DATA: reads, base.LIKE_OUTPUT: writes}
        roles = (each.role for each in workloads.results(workload))
        return (
            [by_role.get(each.role, layouts.PLAIN) for each in workloads.arguments(workload)],
            [writes if role == base.DATA else layouts.PLAIN for role in roles],
        )


@dataclass(frozen=True)
class Fallback:
    """A schedule for the PrimFuncs that no strategy covers, and a test of whether it applies.

    `operators` holds, by Relax operator, a function `(cfg, call)` that gives a scheduled PrimFunc
    to use in place of TVM's own, or None to decline.
    """

    applies: Callable[[tirx.PrimFunc], bool]
    schedule: Schedule
    operators: Mapping[str, Callable[..., tirx.PrimFunc | None]] = field(default_factory=dict)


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
        compute: Compute,
        schedule: Schedule,
        name: str = "default",
        plevel: int = 10,
        *,
        layout: str = layouts.PLAIN,
        out_layout: str | None = None,
        pack: Pack | None = None,
        tables: Tables | None = None,
        fuses: Iterable[str] = (),
        tolerance: float | None = None,
    ) -> None:
        """Offer an implementation. Unless a pin or a record says otherwise, the top plevel wins.

        `compute(cfg, workload, *inputs, *tables, *operands)` returns a TE tensor for each output,
        and `schedule(cfg, workload, sch)` works on its `s_tir.Schedule`. `layout` is the data's,
        and also the outputs' unless `out_layout` is given. `pack(cfg, workload, weight)` rearranges
        the weight, or the list of several, and `tables(cfg, workload)` makes further constants,
        both in NumPy. `fuses` names the epilogue steps that `compute` applies, or is "all"; the
        passes supply the others. `tolerance` takes the place of the workload's.
        """
        if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise Error(f"{name} has the tolerance {tolerance!r}.", "Give a number, such as 1e-4.")
        if not callable(compute) or not callable(schedule):
            raise Error(f"The compute and the schedule of {name} must be functions.")
        out_layout = out_layout or layout
        for given in (layout, out_layout):
            if given not in layouts.ALL:
                raise Error(
                    f"{name} has the unknown layout {given!r}.", suggest(given, layouts.ALL)
                )
        steps = ALL_STEPS if fuses == "all" else _names(fuses)
        for step in sorted(steps - ALL_STEPS):
            raise Error(
                f"{name} fuses the unknown step {step!r}.", suggest(step, sorted(ALL_STEPS))
            )
        forms = (layout, out_layout, pack, tables, steps, tolerance)
        self.implementations.append(Implementation(compute, schedule, name, plevel, *forms))


StrategyFunction = Callable[[Any, Target], OpStrategy | None]
_Function = TypeVar("_Function", bound=StrategyFunction)


@dataclass(frozen=True)
class _Entry:
    op: str
    kind: type[Workload]
    keys: frozenset[str]
    dtypes: frozenset[str]
    function: StrategyFunction

    @property
    def ships(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("tvm_ext.strategies.")


_strategies: list[_Entry] = []
_never_declining: set[StrategyFunction] = set()
_taking_open_sizes: set[StrategyFunction] = set()


def register_strategy(
    op: str | type[Workload],
    target: str | Iterable[str] = "cpu",
    *,
    dtypes: str | Iterable[str] = ("float32",),
) -> Callable[[_Function], _Function]:
    """Decorate a function `(workload, target)` that returns an `OpStrategy`, or None to decline.

    `op` is a workload's class, or its name, which stands for the newest class that has it now.
    `target` is one or more keys: "cpu", "x86", "arm", an architecture, a description's name, or
    one of the TVM target's own; or "lib:NAME", for targets with NAME in their `libs`. Every
    strategy that matches contributes; of two implementations with one name, the later stands.
    """
    name = op if isinstance(op, str) else getattr(op, "op", "")
    kinds = [kind for kind in base.classes(name) if op in (name, kind)]
    if not kinds:
        raise Error(f"There is no strategy for the op {op!r}.", suggest(str(op), base.ops()))
    wanted, types = _names(target), _names(dtypes)
    if not all(isinstance(key, str) for key in wanted) or "host" in wanted:
        raise Error(
            f"{target!r} is not a target key.", suggest("", ["cpu", "x86", "arm", *PRESETS])
        )
    for dtype in types - base.DTYPES:
        raise Error(f"A strategy cannot take {dtype!r}.", suggest(str(dtype), sorted(base.DTYPES)))

    def register(function: _Function) -> _Function:
        _strategies.append(_Entry(name, kinds[0], wanted, types, function))
        libraries.declared.update(filter(None, map(_library, wanted)))
        return function

    return register


def never_declines(function: _Function) -> _Function:
    """Mark a strategy that offers something for any fixed sizes, so `applies` need not run it."""
    _never_declining.add(function)
    return function


def takes_open_sizes(function: _Function) -> _Function:
    """Mark a strategy whose offers are right at any value of a workload's open sizes.

    No other is asked about such a workload.
    """
    _taking_open_sizes.add(function)
    return function


def _names(given: str | Iterable[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


_fallbacks: dict[str, Fallback] = {}


def register_fallback(kind: str, fallback: Fallback) -> None:
    """Set the generic schedule for a kind of target."""
    _fallbacks[kind] = fallback


def fallback(target: Target) -> Fallback:
    """The generic schedule for `target`."""
    return _fallbacks[target.kind.name]


def implementations(
    workload: Workload, target: Target, *, users_only: bool = False
) -> list[Implementation]:
    """Every implementation that applies, by falling plevel and then by name."""
    found: dict[str, Implementation] = {}
    for strategy in _matching(workload, target, users_only):
        found |= {each.name: each for each in strategy.implementations}
    return sorted(found.values(), key=lambda each: (-each.plevel, each.name))


def applies(workload: Workload, target: Target) -> bool:
    """Whether any implementation applies."""
    is_sure = any(it.function in _never_declining for it, _ in _entries(workload, target))
    if is_sure and not sizes.is_open(workload):
        return True
    return any(strategy.implementations for strategy in _matching(workload, target))


def declined(workload: Workload, target: Target) -> dict[str, str]:
    """The implementations that said why they do not apply, with their reasons."""
    return {k: v for strategy in _matching(workload, target) for k, v in strategy.declined.items()}


def _entries(workload: Workload, target: Target) -> list[tuple[_Entry, str]]:
    """The strategies to ask, each with the library that switched it on, if one did."""
    dtypes = {link.dtype for link in operands.links(workload)}
    own = [it for it in _strategies if it.op == workload.op and it.kind is type(workload)]
    keys = targets.keys(target) if own else frozenset()
    matching = [it for it in own if it.keys & keys and dtypes <= it.dtypes]
    if size_rules.active() and sizes.is_open(workload):
        if any(not it.ships or all(map(_library, it.keys & keys)) for it in matching):
            notice(
                f"Layers of {workload.op} with open sizes use neither your own strategies nor "
                "libraries. To use those, give numbers in place of the names.",
                once=True,
            )
        matching = [it for it in matching if it.function in _taking_open_sizes]
    return [(entry, min(map(_library, entry.keys & keys))) for entry in matching]


def _matching(workload: Workload, target: Target, users_only: bool = False) -> Iterator[OpStrategy]:
    for entry, library in _entries(workload, target):
        if users_only and entry.ships:
            continue
        strategy = entry.function(workload, target)
        if strategy is None:
            continue
        if not isinstance(strategy, OpStrategy):
            raise Error(
                f"The strategy {entry.function.__name__} returned {type(strategy).__name__}.",
                "Return an OpStrategy, or None to decline.",
            )
        marked = OpStrategy()
        marked.declined = strategy.declined
        marked.implementations = [
            replace(each, library=library, ships=entry.ships) for each in strategy.implementations
        ]
        yield marked


def _library(key: str) -> str:
    return key.removeprefix(libraries.KEY_PREFIX) if key.startswith(libraries.KEY_PREFIX) else ""
