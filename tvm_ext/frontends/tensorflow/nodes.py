"""Small questions about a GraphDef's nodes, and edits of them."""

import copy
from collections.abc import Iterable, Mapping, Sequence

from tvm_ext.frontends.tensorflow.library import AttrValue, GraphDef, NodeDef, tf

Nodes = Mapping[str, NodeDef]

_FLOW = ("Const", "Enter", "Identity", "LoopCond", "Merge", "NoOp", "Switch")


def node_of(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]


def numbered(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"


def everywhere(graph: GraphDef) -> list[NodeDef]:
    """Its own nodes, and those of its functions."""
    return [*graph.node, *(node for each in graph.library.function for node in each.node_def)]


def pruned(nodes: Nodes, outputs: Iterable[str]) -> dict[str, NodeDef]:
    """Copies of the nodes whose values lead to `outputs`."""
    found, pending = set(), list(map(node_of, outputs))
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            # Of the nodes that it only waits for, those count that place it in a branch or a loop.
            given = (x for x in nodes[name].input if x[:1] != "^" or nodes[x[1:]].op in _FLOW)
            pending += map(node_of, given)
    kept = {name: copy.deepcopy(node) for name, node in nodes.items() if name in found}
    for node in kept.values():
        node.input[:] = [name for name in node.input if node_of(name) in found]
    return kept


def become(node: NodeDef, op: str, inputs: Sequence[str], **attrs: AttrValue) -> None:
    node.CopyFrom(NodeDef(name=node.name, op=op, input=inputs, attr=attrs))


def become_constant(node: NodeDef, value: float) -> None:
    """Of the node's own `dtype`."""
    tensor = AttrValue(tensor=tf.make_tensor_proto(value, node.attr["dtype"].type))
    become(node, "Const", [], dtype=node.attr["dtype"], value=tensor)
