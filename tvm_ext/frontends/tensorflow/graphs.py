"""Frozen graphs: their inputs and outputs, and what only training needs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import message, text_format

from tvm_ext.frontends import formats
from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import Declared, Shapes
from tvm_ext.frontends.tensorflow import training
from tvm_ext.frontends.tensorflow.library import AttrValue, GraphDef, NodeDef, SavedModel, tf
from tvm_ext.frontends.tensorflow.nodes import everywhere, node_of, numbered, pruned
from tvm_ext.support.errors import Error

#: These call Python or reach outside the graph. Importing may evaluate a node to fold it.
_UNSAFE = re.compile(r"PyFunc|^(Read|Write)File|^MatchingFiles|^ImmutableConst|^Debug|^PrintV2")
_TRAINING = re.compile(r"^(Resource)?(Sparse)?Apply|Grad$|CrossEntropyWithLogits$")
_IDLE = re.compile(r"^(NoOp|Const|Placeholder|Assert|Assign|Save|Restore|Exit|Switch)|Summary")
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


@dataclass(frozen=True)
class Function:
    """What any kind of model comes down to. `call` takes the inputs in order."""

    call: Callable[..., Sequence[tf.Tensor]]
    inputs: Mapping[str, tf.TensorSpec]
    output_names: Sequence[str]

    @property
    def declared(self) -> dict[str, Declared]:
        return {
            name: None if spec.shape.rank is None else ["" if n is None else n for n in spec.shape]
            for name, spec in self.inputs.items()
        }


def read(path: Path) -> GraphDef:
    graph, content = GraphDef(), path.read_bytes()
    try:
        if path.suffix.lower() == ".pbtxt":
            text_format.Parse(content.decode("utf-8-sig", "replace"), graph)
        else:
            graph.ParseFromString(content)
    except (message.DecodeError, text_format.ParseError):
        graph.Clear()
    names = {node.name for node in graph.node if node.op}
    read = {node_of(name) for node in graph.node for name in node.input}
    if not names or len(names) < len(graph.node) or read - names:
        raise formats.damaged(path, "TensorFlow")
    return graph


def _forget_shapes(graph: GraphDef) -> None:
    """Those that it has noted would clash with the user's."""
    for node in everywhere(graph):
        node.attr.pop("_output_shapes", None)
    for each in graph.library.function:
        each.attr.pop("_input_shapes", None)
        for argument in each.arg_attr.values():
            argument.attr.pop("_output_shapes", None)


def refuse_unsafe(graph: GraphDef) -> None:
    for node in (node for node in everywhere(graph) if _UNSAFE.search(node.op)):
        raise Error(
            f"The model's {node.op} node {node.name!r} would run code or use files.",
            "Export the model without it.",
        )


def check_saved(folder: Path) -> None:
    """Check a SavedModel's graphs, some of which run as it is loaded."""
    saved = SavedModel()
    try:
        saved.ParseFromString((folder / "saved_model.pb").read_bytes())
    except message.DecodeError:
        saved.Clear()
    if not saved.meta_graphs:
        raise formats.damaged(folder, "TensorFlow SavedModel")
    for each in saved.meta_graphs:
        refuse_unsafe(each.graph_def)


def _results(graph: GraphDef) -> list[str]:
    """The nodes that nothing reads or waits for, apart from those that are no result."""
    read = {node_of(name) for node in graph.node for name in node.input}
    unread = (node for node in graph.node if node.name not in read and not _IDLE.search(node.op))
    strings = tf.string.as_datatype_enum
    names = [node.name for node in unread if "T" not in node.attr or node.attr["T"].type != strings]
    if not names or any(_TRAINING.search(node.op) for node in graph.node):
        raise Error(
            "The graph's outputs are not clear: it "
            + ("also holds its training." if names else "has none."),
            "Name them with --output-names (in Python, output_names=).",
        )
    return names


def function(graph: GraphDef, shapes: Shapes, reading: Reading) -> Function:
    """The inputs are the placeholders that the outputs need, and any tensor that has a shape."""
    nodes, named = {node.name: node for node in graph.node}, {node_of(x): x for x in shapes}
    outputs = list(reading.output_names) or _results(graph)
    Reading(tuple(map(node_of, outputs))).check_outputs(nodes)
    for name in named.keys() & nodes.keys():
        if numbered(named[name]) != f"{name}:0":
            raise Error(f"{named[name]!r} cannot be an input.", "Choose a node's first result.")
        nodes[name] = _as_placeholder(nodes[name])
    nodes = pruned(nodes, outputs)
    training.remove(nodes, set(named))
    kept, nodes = GraphDef(library=graph.library, versions=graph.versions), pruned(nodes, outputs)
    specs = {}
    for node in (nodes[each.name] for each in graph.node if each.name in nodes):
        if node.op in _VARIABLES:
            raise Error(
                f"The graph is not frozen: the variable {node.name!r} has no value in it.",
                "Freeze it with its checkpoint, or give the folder of a SavedModel.",
            )
        if node.op == "Placeholder":
            specs[named.get(node.name, node.name)] = _spec(node)
        node.device = ""
        node.attr.pop("_class", None)
        kept.node.append(node)
    refuse_unsafe(kept)
    _forget_shapes(kept)

    def call(*tensors: tf.Tensor) -> Sequence[tf.Tensor]:
        given = {f"{node_of(name)}:0": each for name, each in zip(specs, tensors, strict=True)}
        return tf.graph_util.import_graph_def(kept, given, list(map(numbered, outputs)), name="")

    return Function(call, specs, outputs)


def _as_placeholder(node: NodeDef) -> NodeDef:
    """Most operators note the type of their result under one of these names."""
    if node.op == "Placeholder":
        return node
    types = [node.attr[key].type for key in ("DstT", "out_type", "dtype", "T") if key in node.attr]
    usual = (tf.uint8 if node.op.startswith("Decode") else tf.float32).as_datatype_enum
    return NodeDef(
        name=node.name, op="Placeholder", attr={"dtype": AttrValue(type=[*types, usual][0])}
    )


def _spec(node: NodeDef) -> tf.TensorSpec:
    dtype, shape = tf.as_dtype(node.attr["dtype"].type), node.attr.get("shape")
    if dtype == tf.string:
        raise Error(
            f"Input {node.name!r} holds strings, such as an encoded image.",
            "Give the shape of a tensor after it with --input-shapes, which makes that the input.",
        )
    return tf.TensorSpec(shape and tf.TensorShape(shape.shape), dtype)
