"""Settles the shapes in the lists that loops fill, which TensorFlow's converter has to know.

A model that was saved with an open batch size keeps that open in its loops, whatever its inputs'
shapes. So the loops run once, on zeros.
"""

from tvm_ext.frontends.tensorflow.library import Concrete, tf

#: Which of an operator's inputs is the shape of an element.
_SHAPE_AT = {"TensorListReserve": 0, "TensorListStack": 1}


def settled(function: Concrete) -> Concrete:
    """`function`, which is frozen, with fixed shapes in its lists and loops."""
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
    zeros = [tf.zeros(each.shape, each.dtype) for each in function.inputs]
    results, *ends = function.prune(function.inputs, [stacks, starts, carried])(*zeros)
    nodes = {node.name: node for node in edited.node}
    for each, first, last in zip(carried, *ends, strict=True):
        if first.shape == last.shape:
            noted = nodes[each.op.name].attr["output_shapes"].list.shape
            noted[each.value_index].CopyFrom(last.shape.as_proto())
    for node in edited.node:
        node.attr.pop("_output_shapes", None)
    for op, result in zip(lists, results, strict=True):
        shape = tf.make_tensor_proto(
            result.shape[1:].as_list(), op.inputs[_SHAPE_AT[op.type]].dtype
        )
        node = edited.node.add(name=f"{op.name}/settled", op="Const")
        node.attr["dtype"].type = shape.dtype
        node.attr["value"].tensor.CopyFrom(shape)
        nodes[op.name].input[_SHAPE_AT[op.type]] = node.name

    def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
        given = {x.name: each for x, each in zip(function.inputs, tensors, strict=True)}
        return list(
            tf.graph_util.import_graph_def(
                edited, given, [x.name for x in function.outputs], name=""
            )
        )

    return tf.compat.v1.wrap_function(call, list(map(tf.TensorSpec.from_tensor, function.inputs)))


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
