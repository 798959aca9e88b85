"""Squeeze-and-excite's scaling of each channel joins the convolution that follows it."""

from dataclasses import fields, replace

from tvm.target import Target

from tvm_ext.kernels import registry
from tvm_ext.passes import chains, graph, select
from tvm_ext.passes.graph import Anchor, Elementwise, Value
from tvm_ext.passes.surroundings import Surroundings
from tvm_ext.workloads import Conv2D, GatedConv2D


def join(roots: list[Value], target: Target) -> None:
    """Rewrite the graph in place. Its layers must have their epilogues and choices."""
    users = graph.users(roots)
    for layer in graph.layers(roots):
        anchor, conv, scaled = layer.anchor, layer.anchor.workload, layer.inputs[0]
        if type(conv) is not Conv2D or scaled.op != Elementwise("multiply") or users[scaled][1:]:
            continue
        gate, data = sorted(scaled.inputs, key=lambda each: each.shape == scaled.shape)
        if (data.shape, gate.shape) != (
            conv.shape,
            (*conv.shape[:2], 1, 1),
        ) or gate.shape == data.shape:
            continue
        gated = GatedConv2D(**{each.name: getattr(conv, each.name) for each in fields(conv)})
        before = anchor.chosen
        if not chains.may_join(layer, target) or not before.implementation.is_builtin:
            continue
        # A record stays in force: it has chosen this algorithm, or else the layer is left alone.
        offered = {each.name: each for each in registry.implementations(gated, target)}
        if not (algorithm := offered.pop(f"gated_{before.implementation.name}", None)):
            continue
        _, weight, *operands = layer.inputs
        layer.become(
            Value(Anchor(anchor.name, gated, anchor.absorbed), [data, weight, gate, *operands])
        )
        choice = select.choose(
            anchor.name, gated, target, Surroundings(layer, layer, users, target)
        )
        if choice.seconds is None and before.seconds is not None:
            choice = replace(before, implementation=algorithm, alternatives=tuple(offered))
        layer.anchor.choice = choice
