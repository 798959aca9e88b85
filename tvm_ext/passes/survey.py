"""Lists a module's layers as selection sees them, without the time of scheduling any."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

import tvm
from tvm.target import Target

from tvm_ext.passes import graph, shape_rules, walk, widening
from tvm_ext.passes.lift import Graph
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.records import store
from tvm_ext.support.sizes import typical


@dataclass(frozen=True)
class Site:
    """A layer, the layout in which its input arrives, and those in which its result is read."""

    anchor: graph.Anchor
    arrives: str
    wanted: frozenset[str]


def fused(mod: tvm.IRModule, target: Target, joins_chains: bool = True) -> dict[str, list[Graph]]:
    """For each function's name, its dataflow blocks after fusion and selection."""
    return shape_rules.opening(mod, target, lambda opened: _fused(opened, target, joins_chains))


def _fused(mod: tvm.IRModule, target: Target, joins_chains: bool) -> dict[str, list[Graph]]:
    target = widening.target_for(mod, target)
    builder, found = walk.builder_for(mod, target), defaultdict(list)

    def keep(function: str, block: Graph) -> None:
        found[function].append(block)
        for binding in block.bindings:
            builder.emit_normalized(binding)

    with target:
        walk.rewrite(builder, target, keep, joins_chains)
    return found


def survey(mod: tvm.IRModule, target: Target, joins_chains: bool = True) -> list[Site]:
    """The layers that go through the target's op strategies, without records, at typical sizes."""
    sites, target = [], widening.target_for(mod, target)
    with store.applying(None), target:
        for block in itertools.chain(*fused(mod, target, joins_chains).values()):
            users = graph.users(block.roots)
            for value in graph.layers(block.roots):
                if not value.anchor.on_host:
                    place = Surroundings(value, value, users, target)
                    anchor = replace(value.anchor, workload=typical(value.anchor.workload))
                    sites.append(Site(anchor, place.arrives, frozenset(place.wanted)))
    return sites
