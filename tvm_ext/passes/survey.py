"""Lists a module's layers as selection sees them, without the time of scheduling any."""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import passes
from tvm_ext._tvm import blocks
from tvm_ext.passes import fuse, graph, placement
from tvm_ext.passes.anchors import Anchors
from tvm_ext.passes.lift import Graph, lift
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
    mod = passes._prepared(mod)
    builder, anchors, found = relax.BlockBuilder(mod), Anchors(), defaultdict(list)

    def visit(name: str, block: relax.DataflowBlock) -> None:
        lifted = lift(block, builder, anchors)
        with placement.selecting(lifted.roots, target):
            fuse.run(lifted.roots, target, joins_chains)
        found[name].append(lifted)
        for binding in block.bindings:
            builder.emit_normalized(binding)

    with target:
        for var, func in sorted(mod.functions.items(), key=lambda item: item[0].name_hint):
            if passes._may_rewrite(func):
                blocks.rebuild_dataflow(builder, func, functools.partial(visit, var.name_hint))
    return found


def survey(mod: tvm.IRModule, target: Target, joins_chains: bool = True) -> list[Site]:
    """The layers that go through the target's op strategies, as they are without records."""
    sites = []
    with store.applying(None), target:
        for block in itertools.chain(*fused(mod, target, joins_chains).values()):
            users = graph.users(block.roots)
            for value in graph.in_order(block.roots):
                if value.op == "layer" and not value.attrs.on_host:
                    place = Surroundings(value, value, users, target)
                    sites.append(Site(value.attrs, place.arrives, frozenset(place.wanted)))
    return sites
