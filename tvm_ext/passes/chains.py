"""Joins convolutions that follow one another, where a strategy has a kernel for them together."""

from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels import overrides, registry
from tvm_ext.passes import graph, select
from tvm_ext.passes.graph import Anchor, Value
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.workloads import Chain, Conv2D
from tvm_ext.workloads.epilogue import TENSOR_STEPS

_MAX_LINKS = 3


def join(roots: list[Value], target: Target) -> None:
    """Rewrite the graph in place. Its layers must have their epilogues and choices."""
    users, taken = graph.users(roots), set()
    for last in reversed(graph.in_order(roots)):
        if last in taken or not _may_join(last, target):
            continue
        members = [last]
        while len(members) < _MAX_LINKS and _may_lead(members[0].inputs[0], users, target):
            members.insert(0, members[0].inputs[0])
        for start in range(len(members) - 1):
            chain = Chain(tuple(each.attrs.workload for each in members[start:]))
            if registry.implementations(chain, target):
                taken.update(members[start:])
                _replace(members[start:], chain, users, target)
                break


def _may_join(value: Value, target: Target) -> bool:
    """A layer that the user has overridden, singled out or placed stays a layer by itself."""
    if value.op != "layer" or not isinstance(value.attrs.workload, Conv2D):
        return False
    anchor = value.attrs
    placed = {anchor.name, Conv2D.op} & set(targets.placement(target).on_host)
    return anchor.choice.implementation.is_builtin and not (
        placed or overrides.concerns(anchor.name)
    )


def _may_lead(value: Value, users: graph.Users, target: Target) -> bool:
    if len(users[value]) != 1 or not _may_join(value, target):
        return False
    return not any(step.kind in TENSOR_STEPS for step in value.attrs.workload.epilogue)


def _replace(members: list[Value], chain: Chain, users: graph.Users, target: Target) -> None:
    first, last = members[0], members[-1]
    name = f"{first.attrs.name}_chain"
    absorbed = [each for member in members for each in (member.attrs.name, *member.attrs.absorbed)]
    inputs = [first.inputs[0], *(each for member in members for each in member.inputs[1:])]
    last.become(Value("layer", inputs, Anchor(name, chain, absorbed), last.shape))
    last.attrs.choice = select.choose(name, chain, target, Surroundings(last, last, users, target))
