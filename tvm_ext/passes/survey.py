"""Lists a module's layers as selection sees them, without the time of scheduling any."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import tvm
from tvm.target import Target

from tvm_ext.passes import graph, walk, widening
from tvm_ext.passes.lift import Graph
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.records import store


@dataclass(frozen=True)
class Site:
    """A layer, the layout in which its input arrives, and those in which its result is read."""

    anchor: graph.Anchor
    arrives: str
    wanted: frozenset[str]


def fused(mod: tvm.IRModule, target: Target, joins_chains: bool = True) -> dict[str, list[Graph]]:
    """For each function's name, its dataflow blocks after fusion and selection."""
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
    """The layers that go through the target's op strategies, as they are without records."""
    sites, target = [], widening.target_for(mod, target)
    with store.applying(None), target:
        for block in itertools.chain(*fused(mod, target, joins_chains).values()):
            users = graph.users(block.roots)
            for value in graph.layers(block.roots):
                if not value.anchor.on_host:
                    place = Surroundings(value, value, users, target)
                    sites.append(Site(value.anchor, place.arrives, frozenset(place.wanted)))
    return sites
