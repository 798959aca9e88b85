"""Finds a Caffe model's two files, and translates them into ONNX."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from tvm_ext.frontends import formats
from tvm_ext.frontends.caffe import net as nets
from tvm_ext.frontends.caffe import weights
from tvm_ext.frontends.caffe.graph import OPSET, Blob, Graph, Layer, Mismatch
from tvm_ext.frontends.caffe.layers import CONVERTERS
from tvm_ext.frontends.importing import Imported
from tvm_ext.frontends.onnx import model as onnx_model
from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import Shapes, resolve_open, written
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import typical

#: These fields matter only to training, or choose among Caffe's own kernels.
_IMMATERIAL = {
    *("param", "blobs_lr", "weight_decay", "blob_share_mode", "loss_weight", "propagate_down"),
    *("weight_filler", "bias_filler", "filler", "moving_average_fraction", "stable_prod_grad"),
    *("phase", "engine", "force_nd_im2col", "debug_info", "sigmoid_param", "tanh_param"),
}


class Top(NamedTuple):
    """One result of a layer."""

    layer: str
    number: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Translated:
    """The model in ONNX, and what Caffe's own readers need to run the same."""

    proto: onnx.ModelProto
    net: nets.Net
    weights: Path
    #: By the names of ONNX's tensors.
    tops: dict[str, Top]


def load(path: Path, shapes: Shapes, reading: Reading) -> tuple[Translated, Shapes]:
    """`path` is either of the two files. Named sizes are handed on, to be applied to ONNX."""
    if path.suffix.lower() == ".prototxt":
        if reading.prototxt:
            raise Error(f"{path} is itself a .prototxt.", "With --prototxt, give the .caffemodel.")
        text, binary = path, _beside(path, ".caffemodel", "Give that file, and this as --prototxt.")
    else:
        remedy = "Name it with --prototxt (in Python, prototxt=)."
        text, binary = reading.prototxt or _beside(path, ".prototxt", remedy), path
    for each in (text, binary):
        formats.first_bytes(each)
    net, stored = nets.read(text, reading), weights.read(binary)
    settled, rules = resolve_open(net.inputs, shapes)
    graph = Graph(is_open=bool(rules))
    blobs = {name: Blob(name, typical(shape)) for name, shape in settled.items()}
    inputs, tops = [each.declared() for each in blobs.values()], {}
    for entry in net.layers:
        graph.layer, own = entry.name, list(stored.get(entry.name, ()))
        layer = Layer(graph, entry.message, [blobs[x] for x in entry.bottoms], len(entry.tops), own)
        with nets.blaming(text, entry.name):
            results, complaint = _converted(entry, layer)
        if complaint:
            raise Error(
                f"{text} does not match {binary}: layer {entry.name!r} {complaint}.",
                "Use the .prototxt and the input shape that these weights were trained with.",
            )
        for at, (top, blob) in enumerate(zip(entry.tops, results, strict=True)):
            blobs[top], tops[blob.name] = blob, Top(entry.name, at, blob.shape)
    # A layer that works in place on an input leaves two tensors of one name.
    names = [f"{name}/out" if name in net.inputs else name for name in net.outputs]
    for name, blob in zip(names, map(blobs.__getitem__, net.outputs), strict=True):
        graph.nodes.append(helper.make_node("Identity", [blob.name], [name]))
        tops |= {name: tops[blob.name]} if blob.name in tops else {}
    outputs = [
        Blob(name, blobs[x].shape).declared() for name, x in zip(names, net.outputs, strict=True)
    ]
    whole = helper.make_graph(graph.nodes, text.stem, inputs, outputs, [*graph.constants.values()])
    proto = helper.make_model(whole, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)
    return Translated(proto, net, binary, tops), written(settled, rules)


def convert(model: Translated, shapes: Shapes) -> Imported:
    return onnx_model.convert(model.proto, shapes)


def _converted(entry: nets.Entry, layer: Layer) -> tuple[list[Blob], str]:
    """The layer's tops, or else what is wrong with its weights."""
    wanted = 2 if entry.kind == "Crop" else max(len(layer.inputs), 1)
    if len(layer.inputs) != wanted:
        raise Error(f"it has {len(layer.inputs)} bottoms, not {wanted}.")
    try:
        with np.errstate(all="ignore"):
            made = CONVERTERS[entry.kind](layer)
    except Mismatch as error:
        return [], str(error)
    results = [made] if isinstance(made, Blob) else list(made)
    if len(results) != len(entry.tops):
        raise Error(f"it makes {len(results)} blobs, but names {len(entry.tops)} tops.")
    for name in sorted(set(entry.message.unread()) - _IMMATERIAL):
        raise Error(f"its field {name} is unknown or not supported.", "Check its spelling.")
    surplus = [list(each.shape) for each in layer.weights]
    return results, f"has no use for its weights of shapes {surplus}" * bool(surplus)


def _beside(path: Path, suffix: str, remedy: str) -> Path:
    """The file of the same name; else, as in Caffe's zoo, the one to deploy, or the only one."""
    found = sorted(each for each in path.parent.iterdir() if each.suffix.lower() == suffix)
    for likely in (
        [each for each in found if each.stem == path.stem],
        [each for each in found if each.stem.lower() in ("deploy", f"{path.stem.lower()}_deploy")],
        found,
    ):
        if len(likely) == 1:
            return likely[0]
    there = (
        f"there are several: {', '.join(each.name for each in found[:8])}" if found else "none is"
    )
    raise Error(f"{path} needs its {suffix} beside it, but {there}.", remedy)
