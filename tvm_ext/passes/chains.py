"""Joins layers that follow one another, where a strategy has a kernel for them together."""

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels import overrides, registry
from tvm_ext.passes import graph, select
from tvm_ext.passes.graph import Anchor, Value
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.workloads import Chain, arguments
from tvm_ext.workloads.base import LIKE_OUTPUT

_MAX_LINKS = 3


def join(roots: list[Value], target: Target) -> None:
    """Rewrite the graph in place. Its layers must have their epilogues and choices."""
    users, taken = graph.users(roots), set()
    for last in reversed(graph.layers(roots)):
        if last in taken or not may_join(last, target):
            continue
        members = [last]
        while len(members) < _MAX_LINKS and _may_lead(members[0].inputs[0], users, target):
            members.insert(0, members[0].inputs[0])
        for start in range(len(members) - 1):
            anchors = [each.anchor for each in members[start:]]
            chain = Chain(tuple(each.workload for each in anchors), dtype=anchors[0].workload.dtype)
            # Our own chains do not displace a user's or a library's implementation of a link.
            overridden = not all(each.chosen.implementation.is_builtin for each in anchors)
            if registry.implementations(chain, target, users_only=overridden):
                taken.update(members[start:])
                _replace(members[start:], chain, users, target)
                break


def may_join(layer: Value, target: Target) -> bool:
    """A layer that the user has singled out or placed stays a layer by itself."""
    anchor = layer.anchor
    placed = {anchor.name, anchor.workload.op} & set(targets.placement(target).on_host)
    return not (placed or overrides.concerns(anchor.name))


def _may_lead(value: Value, users: graph.Users, target: Target) -> bool:
    if not isinstance(value.op, Anchor) or len(users[value]) != 1 or not may_join(value, target):
        return False
    return all(each.role != LIKE_OUTPUT for each in arguments(value.op.workload))


def _replace(members: list[Value], chain: Chain, users: graph.Users, target: Target) -> None:
    first, last = members[0], members[-1]
    absorbed = (name for each in members for name in (each.anchor.name, *each.anchor.absorbed))
    anchor = Anchor(f"{first.anchor.name}_chain", chain, tuple(absorbed))
    inputs = [first.inputs[0], *(each for member in members for each in member.inputs[1:])]
    last.become(Value(anchor, inputs))
    place = Surroundings(last, last, users, target)
    anchor.choice = select.choose(anchor.name, chain, target, place)
