"""Lists a module's layers as selection sees them, without the time of scheduling any."""

from dataclasses import dataclass

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import passes
from tvm_ext._tvm import blocks
from tvm_ext.passes import fuse, graph, placement
from tvm_ext.passes.anchors import Anchors
from tvm_ext.passes.lift import lift
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.records import store


@dataclass(frozen=True)
class Site:
    """A layer, the layout in which its input arrives, and those in which its result is read."""

    anchor: graph.Anchor
    arrives: str
    wanted: frozenset[str]


def survey(mod: tvm.IRModule, target: Target, joins_chains: bool = True) -> list[Site]:
    """The layers that go through the target's op strategies, as they are without records."""
    mod = passes._prepared(mod)
    builder, anchors, sites = relax.BlockBuilder(mod), Anchors(), []

    def visit(block: relax.DataflowBlock) -> None:
        roots = lift(block, builder, anchors).roots
        with placement.selecting(roots, target):
            fuse.run(roots, target, joins_chains)
        users = graph.users(roots)
        for value in graph.in_order(roots):
            if value.op == "layer" and not value.attrs.on_host:
                place = Surroundings(value, value, users, target)
                sites.append(Site(value.attrs, place.arrives, frozenset(place.wanted)))
        for binding in block.bindings:
            builder.emit_normalized(binding)

    with store.applying(None), target:
        for _, func in sorted(mod.functions.items(), key=lambda item: item[0].name_hint):
            if passes._may_rewrite(func):
                blocks.rebuild_dataflow(builder, func, visit)
    return sites
