"""The ONNX graph that a Caffe net becomes, and a layer as its converter sees it."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from tvm_ext.frontends import limits
from tvm_ext.frontends.caffe.prototxt import Message
from tvm_ext.support.errors import Error

OPSET = 18


class Blob(NamedTuple):
    """A tensor of the graph."""

    name: str
    shape: tuple[int, ...]

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        if not -len(self.shape) <= axis < len(self.shape):
            raise Error(f"its input of shape {list(self.shape)} has no axis {axis}.")
        return axis % len(self.shape)

    def declared(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, onnx.TensorProto.FLOAT, self.shape)


class Mismatch(Error):
    """A layer's weights are not those that its description asks for."""


@dataclass
class Graph:
    """Its tensors are named after the layer that is being converted, and numbered."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: dict[str, onnx.TensorProto] = field(default_factory=dict)
    layer: str = ""
    #: Whether sizes are named. Blobs then have the typical ones, which no node may hold.
    is_open: bool = False

    def constant(self, value: ArrayLike, dtype: str = "float32") -> Blob:
        array, name = np.asarray(value, dtype), f"{self.layer}#constant{len(self.constants)}"
        self.constants[name] = numpy_helper.from_array(array, name)
        return Blob(name, array.shape)

    def add(self, op: str, *inputs: Blob | float | Sequence[int], **attrs: object) -> Blob:
        """A node's result. A number among `inputs` is a float, and a list holds integers."""
        given = [
            x if isinstance(x, Blob) else self.constant(x, "int64" if np.ndim(x) else "float32")
            for x in inputs
        ]
        name = f"{self.layer}#{len(self.nodes)}"
        node = helper.make_node(op, [each.name for each in given], [name], name, **attrs)  # type: ignore[arg-type]
        known = {x.name: self.constants[x.name] for x in given if x.name in self.constants}
        types = {each.name: each.declared().type for each in given}
        types |= {
            key: helper.make_tensor_type_proto(x.data_type, x.dims) for key, x in known.items()
        }
        sizes = {key: x for key, x in known.items() if x.data_type == onnx.TensorProto.INT64}
        try:
            schema = onnx.defs.get_schema(op, OPSET)
            made = onnx.shape_inference.infer_node_outputs(schema, node, types, sizes)[name]
            shape = tuple(dim.dim_value for dim in made.tensor_type.shape.dim)
        except (onnx.shape_inference.InferenceError, KeyError):
            shape = (0,)
        if min(shape, default=1) < 1:
            shapes = " and ".join(str(list(x.shape)) for x in given if x.name not in known)
            raise Error(f"it does not fit an input of shape {shapes}.")
        limits.check_tensor("its result", shape)
        self.nodes.append(node)
        return Blob(name, shape)

    def shape(self, x: Blob, start: int, end: int | None = None) -> str:
        """The tensor of some of a blob's sizes."""
        return self.integers("Shape", x.name, start=start, end=len(x.shape) if end is None else end)

    def integers(self, op: str, *inputs: str | Sequence[int], **attrs: object) -> str:
        """A node of shape arithmetic."""
        given = [x if isinstance(x, str) else self.constant(x, "int64").name for x in inputs]
        name = f"{self.layer}#{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, given, [name], name, **attrs))  # type: ignore[arg-type]
        return name

    def follow(self, result: Blob, inputs: Callable[[], Mapping[int, str]]) -> Blob:
        """If sizes are named, give the latest node these inputs in place of its constants."""
        if self.is_open:
            node = self.nodes[-1]
            for number, name in inputs().items():
                node.input[number] = name
            place = next(at for at, each in enumerate(self.nodes) if each is node)
            self.nodes.append(self.nodes.pop(place))
        return result

    def restate(self, **attrs: object) -> None:
        """If sizes are named, give the latest node these attributes in place of its own."""
        if self.is_open:
            node = self.nodes[-1]
            del node.attribute[:]
            node.attribute.extend(itertools.starmap(helper.make_attribute, attrs.items()))

    def reshaped(self, x: Blob, kept: int, middle: Sequence[int], resumed: int) -> Blob:
        """`middle` stands in place of its sizes from `kept` until `resumed`."""
        result = self.add("Reshape", x, [*x.shape[:kept], *middle, *x.shape[resumed:]])
        if math.prod(result.shape) != math.prod(x.shape):
            raise Error(f"it cannot make {list(result.shape)} of {list(x.shape)}.")

        def sizes() -> dict[int, str]:
            rest = [self.shape(x, resumed)] if x.shape[resumed:] else []
            return {1: self.integers("Concat", [*[0] * kept, *middle], *rest, axis=0)}

        return self.follow(result, sizes)


@dataclass
class Layer:
    """`weights` are those that have not been taken yet."""

    graph: Graph
    message: Message
    inputs: Sequence[Blob]
    outputs: int
    weights: list[np.ndarray]

    @property
    def x(self) -> Blob:
        """The only input."""
        if len(self.inputs) != 1:
            raise Error(f"it takes one input, not {len(self.inputs)}.")
        return self.inputs[0]

    def params(self, kind: str) -> Message:
        return self.message.within(f"{kind}_param")

    def weight(self, *shape: int) -> np.ndarray:
        """The next one. Old files give each four axes."""
        if not self.weights:
            raise Mismatch(f"needs weights of shape {list(shape)}, which are missing")
        found = self.weights.pop(0)
        if [size for size in found.shape if size != 1] != [size for size in shape if size != 1]:
            raise Mismatch(f"needs weights of shape {list(shape)}, but has {list(found.shape)}")
        return found.reshape(shape)

    def constant(self, *shape: int) -> Blob:
        """The next weight, in the graph."""
        return self.graph.constant(self.weight(*shape))
