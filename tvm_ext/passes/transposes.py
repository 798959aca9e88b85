"""Where convolutions keep channels last, arithmetic comes before the transpose back to NCHW.

That transpose then moves nothing, and a scale and a residual fuse with the dense layer before it.
"""

from tvm.target import Target

from tvm_ext.kernels import registry
from tvm_ext.kernels.layouts import CHANNELS_LAST
from tvm_ext.passes import algebra, graph
from tvm_ext.passes.graph import TO_NCHW, TO_NHWC, Anchor, Elementwise, Reshape, Transpose, Value
from tvm_ext.workloads import Conv2D, Dense, Step


def sink(roots: list[Value], target: Target) -> None:
    """Rewrite the graph in place."""
    workloads = (each.anchor.workload for each in reversed(graph.layers(roots)))
    conv = next((each for each in workloads if isinstance(each, Conv2D)), None)
    if not conv or registry.implementations(conv, target)[0].out_layout != CHANNELS_LAST:
        return
    users = graph.users(roots)
    #: For a transpose, the rows that it is made of, which a dense layer can still fuse with.
    rows: dict[Value, Value] = {}
    #: Dense layers, and the arithmetic that follows them.
    dense: set[Value] = set()
    for value in graph.in_order(roots):
        if value.op == Transpose(TO_NCHW):
            turned = value.inputs[0]
            base = turned.inputs[0] if turned.op == Reshape() else turned
            if base in dense and base.shape[-1] == value.shape[1]:
                rows[value] = base
        elif (isinstance(value.op, Anchor) and isinstance(value.op.workload, Dense)) or (
            isinstance(value.op, Elementwise | Step) and dense.intersection(value.inputs)
        ):
            dense.add(value)
        elif isinstance(value.op, Elementwise):
            own = next((it for it in value.inputs if it in rows and len(users[it]) == 1), None)
            if not own or own.shape != value.shape:
                continue
            moved = (rows[it] if it is own else _beside(it, own, rows[own]) for it in value.inputs)
            if len(inputs := list(filter(None, moved))) == len(value.inputs):
                rows[value] = Value(value.op, inputs, rows[own].shape, value.dtype)
                turned = algebra.reshape(rows[value], own.inputs[0].shape)
                value.become(algebra.transpose(turned, TO_NCHW))


def _beside(other: Value, image: Value, rows: Value) -> Value | None:
    """`other` so that it meets `rows` as it met `image`, if it is whole or one for each channel."""
    if other.shape == image.shape:
        return algebra.reshape(algebra.transpose(other, TO_NHWC), rows.shape)
    images, channels, *size = algebra.with_rank(other, 4).shape
    return algebra.reshape(other, [channels]) if {images, *size} == {1} else None
