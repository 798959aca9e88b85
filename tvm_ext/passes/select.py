"""Chooses a layer's implementation: a pin, then the fastest record, then the highest plevel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm.target import Target

from tvm_ext import overrides, registry
from tvm_ext.errors import Error, suggest
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.records import record, store
from tvm_ext.registry import Implementation
from tvm_ext.workloads import Workload


@dataclass(frozen=True)
class Choice:
    """The winner, why it won, and the names of the others."""

    implementation: Implementation
    reason: str
    alternatives: tuple[str, ...]
    #: The knobs that do not take their defaults.
    knobs: Mapping[str, Any] = field(default_factory=dict)
    #: Whether a tuning record stands behind it.
    recorded: bool = False


def choose(
    name: str, workload: Workload, target: Target, place: Surroundings | None = None
) -> Choice:
    """The implementation for the layer called `name`. Without its `place`, records are ignored."""
    offered = registry.implementations(workload, target)
    names = [each.name for each in offered]
    pinned, refusals = overrides.pins.get().get(name), registry.declined(workload, target)
    if pinned is not None and pinned not in names:
        why = f": {refusals[pinned]}" if pinned in refusals else ""
        raise Error(
            f"{pinned!r} does not apply to {name} ({workload}){why}.", suggest(pinned, names)
        )
    winner = offered[names.index(pinned) if pinned else 0]
    if pinned:
        reason = "pinned"
    elif len(offered) == 1:
        reason = "the only one"
    elif offered[1].plevel == winner.plevel:
        reason = f"plevel {winner.plevel}, first by name"
    else:
        reason = f"plevel {winner.plevel} > {offered[1].plevel}"
    choice = Choice(winner, reason, ())
    if place:
        choice = _by_records(choice, [winner] if pinned else offered, workload, target, place)
    others = tuple(each for each in names if each != choice.implementation.name)
    reasons = [choice.reason, *(f"not {each}: {why}" for each, why in refusals.items())]
    return replace(choice, reason="; ".join(reasons), alternatives=others)


def fusable(implementation: Implementation, workload: Any) -> Any:
    """`workload` without the steps from the first one that `implementation` cannot fuse."""
    for position, step in enumerate(getattr(workload, "epilogue", ())):
        if step.kind not in implementation.fuses:
            return replace(workload, epilogue=workload.epilogue[:position])
    return workload


def _by_records(
    default: Choice,
    offered: Sequence[Implementation],
    workload: Workload,
    target: Target,
    place: Surroundings,
) -> Choice:
    machine = record.machine(target)
    for source in store.in_force(machine):
        measured = {
            each.name: source.current(
                store.key_of(machine, each, workload, place.arrives), store.code_hash(each)
            )
            for each in offered
        }
        if not (best := store.winners(measured)):
            continue
        # A log has no case against a default that has changed since, or a user's untried override.
        usual = default.implementation
        if not measured[usual.name]:
            if source.has(store.key_of(machine, usual, workload, place.arrives)):
                return replace(default, reason=f"{default.reason}; {source.source} is out of date")
            if not usual.is_builtin:
                return replace(default, reason=f"{default.reason}; {source.source} never timed it")

        costs = {
            each: best[each.name][0] + _extra_seconds(each, workload, place)
            for each in offered
            if each.name in best
        }
        winner = min(costs, key=costs.__getitem__)
        found = best[winner.name][1]
        reason = f"record in {source.source}, {found.seconds * 1e6:.1f} us"
        if default.reason == "pinned":
            reason = f"pinned; {reason}"
        elif best[winner.name][0] > min(seconds for seconds, _ in best.values()):
            reason += "; fastest with conversions"
        return Choice(winner, reason, (), {} if found.is_default else found.knobs, recorded=True)
    return default


def _extra_seconds(implementation: Implementation, workload: Any, place: Surroundings) -> float:
    """What a record leaves out: layout conversions, and a pass for the steps that are not fused."""
    unfused = fusable(implementation, workload) != workload
    return place.extra_seconds(implementation) + unfused * place.pass_seconds(workload.out_shape)
