"""Settles the shapes in the lists that loops fill, which TensorFlow's converter has to know.

A model that was saved with an open batch size keeps that open in its loops, whatever its inputs'
shapes. So the loops run on zeros: once, or with named sizes twice, to see which sizes follow which.
"""

from collections.abc import Iterable, Sequence

from tvm_ext.frontends.tensorflow.library import Concrete, tf
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import Size, at, is_open, typical

#: Which of an operator's inputs is the shape of an element.
_SHAPE_AT = {"TensorListReserve": 0, "TensorListStack": 1}


def settled(function: Concrete, shapes: Sequence[Sequence[Size]]) -> Concrete:
    """`function`, which is frozen, with the shapes in its lists and loops that its inputs' give."""
    graph = function.graph
    lists = [op for op in graph.get_operations() if op.type in _SHAPE_AT and not _is_fixed(op)]
    if not lists:
        return function
    edited = graph.as_graph_def()
    with graph.as_default():
        stacks = list(map(_stacked, lists))
    loops = (op for op in graph.get_operations() if op.type.endswith("While"))
    carried = [x for op in loops for x in op.outputs if x.dtype.is_numeric]
    starts = [each.op.inputs[each.value_index] for each in carried]
    probe = function.prune(function.inputs, [stacks, starts, carried])
    trials = _trials(shapes)
    runs = [probe(*map(tf.zeros, each, (x.dtype for x in function.inputs))) for each in trials]
    results, firsts, lasts = (
        [_across(each.shape for each in same) for same in zip(*part, strict=True)]
        for part in zip(*runs, strict=True)
    )
    nodes = {node.name: node for node in edited.node}
    for each, first, last in zip(carried, firsts, lasts, strict=True):
        if first == last:
            noted = nodes[each.op.name].attr["output_shapes"].list.shape
            known = [sizes[0] if len(set(sizes)) == 1 else None for sizes in last]
            noted[each.value_index].CopyFrom(tf.TensorShape(known).as_proto())
    for node in edited.node:
        node.attr.pop("_output_shapes", None)
    for op in lists:
        node = edited.node.add(name=f"{op.name}/settled", op="Placeholder")
        node.attr["dtype"].type = op.inputs[_SHAPE_AT[op.type]].dtype.as_datatype_enum
        nodes[op.name].input[_SHAPE_AT[op.type]] = node.name
    axes = {
        sizes: (number, axis)
        for number, same in enumerate(zip(*trials, strict=True))
        for axis, sizes in enumerate(_across(same))
    }

    def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
        def size(sizes: tuple[int, ...]) -> "int | tf.Tensor":
            if len(set(sizes)) == 1:
                return sizes[0]
            if sizes not in axes:
                raise Error(
                    "A loop's results have a size that follows from a named one, but is none.",
                    "Give numbers in place of the names.",
                )
            return tf.shape(tensors[axes[sizes][0]])[axes[sizes][1]]

        given = {x.name: each for x, each in zip(function.inputs, tensors, strict=True)}
        for op, result in zip(lists, results, strict=True):
            shape = tf.convert_to_tensor(list(map(size, result[1:])), tf.int32)
            given[f"{op.name}/settled:0"] = tf.cast(shape, op.inputs[_SHAPE_AT[op.type]].dtype)
        return list(
            tf.graph_util.import_graph_def(
                edited, given, [x.name for x in function.outputs], name=""
            )
        )

    return tf.compat.v1.wrap_function(call, list(map(tf.TensorSpec.from_tensor, function.inputs)))


def _trials(shapes: Sequence[Sequence[Size]]) -> list[Sequence[Sequence[int]]]:
    """The typical shapes; and if any are open, others in which each name has its own multiple."""
    named = dict.fromkeys(size for shape in shapes for size in shape if is_open(size))
    values = {str(size): typical(size) * times for times, size in enumerate(named, 2)}
    return [typical(shapes), *[at(shapes, values)] * bool(named)]


def _across(shapes: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """For each axis of a tensor, its size in each trial."""
    return list(zip(*shapes, strict=True))


def _is_fixed(op: tf.Operation) -> bool:
    shape = tf.get_static_value(op.inputs[_SHAPE_AT[op.type]])
    return shape is not None and bool((shape >= 0).all())


def _stacked(op: tf.Operation) -> tf.Tensor:
    """All the elements that the list comes to hold."""
    if op.type == "TensorListStack":
        return op.outputs[0]
    handle, dtype = _filled(op.outputs[0]), op.get_attr("element_dtype")
    return tf.raw_ops.TensorListStack(input_handle=handle, element_shape=-1, element_dtype=dtype)


def _filled(handle: tf.Tensor) -> tf.Tensor:
    """The list after its loop, in either of TensorFlow's two forms of loops."""
    for user in handle.consumers():
        if user.type.endswith("While"):
            return user.outputs[[each is handle for each in user.inputs].index(True)]
        if user.type == "Switch":
            return tf.raw_ops.Exit(data=user.outputs[0])
        if user.type in ("Identity", "Enter", "Merge"):
            return _filled(user.outputs[0])
    return handle
