"""Takes out of a frozen graph what its placeholders switch on only during training."""

import re
from collections import defaultdict

from tvm_ext.frontends.tensorflow.library import NodeDef, tf
from tvm_ext.frontends.tensorflow.nodes import Nodes, become, become_constant, node_of, numbered
from tvm_ext.support.errors import notice

#: By its type and a word in its name, a scalar that tells training from inference, and its value.
_SWITCHES = {
    tf.bool.as_datatype_enum: (re.compile("train|learning_phase", re.IGNORECASE), False),
    tf.float32.as_datatype_enum: (re.compile("keep_?prob", re.IGNORECASE), 1.0),
}


def remove(nodes: Nodes, inputs: set[str]) -> None:
    """Edit `nodes` in place. The placeholders among `inputs` stay."""
    for node in (node for node in nodes.values() if node.name not in inputs):
        pattern, value = _SWITCHES.get(
            node.attr["dtype"].type if "dtype" in node.attr else 0, (None, 0)
        )
        if node.op == "PlaceholderWithDefault":
            become(node, "Identity", node.input[:1], T=node.attr["dtype"])
        elif (
            node.op == "Placeholder" and pattern and pattern.search(node.name) and _is_scalar(node)
        ):
            notice(f"The input {node.name!r} is taken to be {value}, as it is at inference.")
            become_constant(node, value)
    while _take_branches(nodes):
        pass
    _keep_all(nodes)


def _is_scalar(node: NodeDef) -> bool:
    return "shape" not in node.attr or not node.attr["shape"].shape.dim


def _scalar(nodes: Nodes, tensor: str) -> float | None:
    """Its value, if that is a constant, or one less another."""
    node = nodes[node_of(tensor)]
    if node.op == "Identity":
        return _scalar(nodes, node.input[0])
    if node.op == "Sub" and _scalar(nodes, node.input[0]) == 1 == _scalar(nodes, node.input[1]):
        return 0
    stored = node.attr["value"].tensor if node.op == "Const" else None
    is_number = stored is not None and stored.dtype in _SWITCHES and not stored.tensor_shape.dim
    return float(tf.make_ndarray(stored)) if is_number else None


def _take_branches(nodes: Nodes) -> bool:
    """Bypass each Switch whose condition is constant, and each Merge of what it leaves alive."""
    switches = ((x, _scalar(nodes, x.input[1])) for x in nodes.values() if x.op == "Switch")
    taken = {node.name: int(value) for node, value in switches if value is not None}
    users = defaultdict(list)
    for node in nodes.values():
        for name in node.input:
            users[node_of(name)].append(node)
    dead, pending = {f"{name}:{1 - side}" for name, side in taken.items()}, list(taken)

    def alive(node: NodeDef) -> list[str]:
        return [x for x in node.input if numbered(x) not in dead and node_of(x) not in dead]

    while pending:
        for user in users[pending.pop()]:
            is_alive = (
                any(x[:1] != "^" for x in alive(user))
                if user.op == "Merge"
                else len(alive(user)) == len(user.input)
            )
            if not is_alive and user.name not in dead:
                dead.add(user.name)
                pending.append(user.name)
    for node in nodes.values():
        if node.op == "Merge" and len(alive(node)) == 1 < len(node.input):
            become(node, "Identity", alive(node), T=node.attr["T"])
        node.input[:] = [
            node_of(x) if x[:1] != "^" and node_of(x) in taken else x for x in node.input
        ]
        if node.name in taken:
            become(node, "Identity", node.input[:1], T=node.attr["T"])
    return bool(taken)


def _keep_all(nodes: Nodes) -> None:
    """Dropout takes floor(keep + u), or u >= rate. If it keeps all, any u in [0, 1) will do."""

    def random_under(tensor: str, depth: int) -> NodeDef | None:
        node = nodes[node_of(tensor)]
        if node.op in ("Add", "AddV2", "Mul") and depth:
            return random_under(node.input[0], depth - 1)
        return node if node.op == "RandomUniform" else None

    floored = {node_of(node.input[0]) for node in nodes.values() if node.op == "Floor"}
    for node in nodes.values():
        drawn = None
        if node.op == "GreaterEqual" and _scalar(nodes, node.input[1]) == 0:
            drawn = random_under(node.input[0], 2)
        elif (
            node.op in ("Add", "AddV2")
            and node.name in floored
            and _scalar(nodes, node.input[0]) == 1
        ):
            drawn = random_under(node.input[1], 2)
        if drawn is not None and "dropout" in drawn.name.lower():
            become_constant(drawn, 0)
