"""Chooses a layer's implementation: a pin, then the fastest record, then the highest plevel."""

from collections.abc import Sequence
from dataclasses import replace

from tvm.target import Target

from tvm_ext.hardware import libraries
from tvm_ext.kernels import overrides, registry
from tvm_ext.kernels.layouts import BLOCKED, PLAIN
from tvm_ext.kernels.registry import Implementation
from tvm_ext.passes.graph import Anchor, Choice
from tvm_ext.passes.surroundings import Surroundings, pass_seconds
from tvm_ext.records import record, store, versions
from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import Workload, operands


def choose(
    name: str, workload: Workload, target: Target, place: Surroundings | None = None
) -> Choice:
    """The implementation for the layer called `name`. Without its `place`, records are ignored."""
    found = candidates(name, workload, target, place.arrives if place else None)
    if not place or len(found) == 1:
        return found[0]

    def cost(choice: Choice) -> float:
        """With what a record leaves out: conversions, and a pass for steps that are not fused."""
        unfused = operands.cut(workload, choice.implementation.fuses) != workload
        converting = place.extra_seconds(choice.implementation)
        apart = unfused * pass_seconds(operands.results(workload)[0].shape, target)
        return (choice.seconds or 0) + converting + apart

    return min(found, key=cost)


def is_ours(anchor: Anchor, target: Target) -> bool:
    """Whether the layer may merge with others: the user has not overridden or singled it out."""
    usual = registry.implementations(anchor.workload, target)[0]
    ours = usual.is_builtin or usual.library in libraries.LIBRARIES
    return ours and not overrides.concerns(anchor.name)


def candidates(name: str, workload: Workload, target: Target, arrives: str | None) -> list[Choice]:
    """Those that the records have timed for an input in the layout `arrives`, or else just one."""
    offered = registry.implementations(workload, target)
    pinned, refusals = overrides.pins.get().get(name), registry.declined(workload, target)
    if pinned == overrides.STRICT:
        offered, pinned = [each for each in offered if not each.is_reduced], None
    names = [each.name for each in offered]
    if pinned is not None and pinned not in names:
        why = f": {refusals[pinned]}" if pinned in refusals else ""
        raise Error(
            f"{pinned!r} does not apply to {name} ({workload}){why}.", suggest(pinned, names)
        )
    if not offered:
        raise Error(
            f"No implementation of {name} ({workload}) applies on {target.kind.name}.",
            "Register a strategy for that target, or leave the layer where it has one.",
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
    found = [Choice(winner, reason, ())]
    if arrives:
        rivals, preface = ([winner], "pinned; ") if pinned else (offered, "")
        found = _by_records(found[0], rivals, workload, target, arrives, preface)
    declined = "".join(f"; not {each}: {why}" for each, why in refusals.items())
    return [
        replace(
            choice,
            reason=choice.reason + declined,
            alternatives=tuple(each for each in names if each != choice.implementation.name),
        )
        for choice in found
    ]


def _by_records(
    default: Choice,
    offered: Sequence[Implementation],
    workload: Workload,
    target: Target,
    arrives: str,
    preface: str,
) -> list[Choice]:
    """`preface` starts the reason of each choice that a record stands behind."""
    machine = record.machine(target)
    # A layer was timed in the layout that its neighbours had before they were tuned. That time
    # stands in for the other layout's, or its rivals would win by default. Its knobs do not.
    layouts = [arrives, PLAIN if arrives == BLOCKED else BLOCKED] if offered[1:] else [arrives]
    for source in store.in_force(machine):
        timed = store.timed_as(source, machine, offered, typical(workload))
        keys = {
            each.name: [store.key_of(machine, each, timed, layout) for layout in layouts]
            for each in offered
        }
        measured = {
            each.name: source.current(
                max(keys[each.name], key=source.has), versions.code_hash(each)
            )
            for each in offered
        }
        if not (best := store.winners(measured)):
            continue
        # A log has no case against a default that has changed since, or a user's untried override.
        usual = default.implementation
        if not measured[usual.name]:
            if any(map(source.has, keys[usual.name])):
                reason = f"{default.reason}; {source.source} is out of date"
                return [replace(default, reason=reason)]
            if not usual.is_builtin or usual.is_reduced:
                reason = f"{default.reason}; {source.source} never timed it"
                return [replace(default, reason=reason)]

        choices = []
        for each in (each for each in offered if each.name in best):
            seconds, found = best[each.name]
            reason = f"{preface}record in {source.source}, {found.seconds * 1e6:.1f} us"
            if seconds > min(other for other, _ in best.values()):
                reason += "; fastest with conversions"
            tuned = not found.is_default and found.key == keys[each.name][0]
            choices.append(Choice(each, reason, (), found.knobs if tuned else {}, seconds))
        return choices
    return [default]
