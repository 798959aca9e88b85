"""The structure of a Caffe net at inference: its inputs, its layers and its outputs."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.frontends import refusals
from tvm_ext.frontends.caffe import prototxt
from tvm_ext.frontends.caffe.layers import CONVERTERS
from tvm_ext.frontends.caffe.prototxt import Message
from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import Declared, Shapes
from tvm_ext.support.errors import Error, notice

#: The old syntax writes INNER_PRODUCT for "InnerProduct".
_TYPES = {name.lower(): name for name in CONVERTERS}
_FEEDS = ("data", "imagedata", "hdf5data", "memorydata", "windowdata")
_MEASURES = ("accuracy", "silence", "hdf5output")


@dataclass(frozen=True, eq=False)
class Entry:
    """One layer."""

    name: str
    kind: str
    bottoms: list[str]
    tops: list[str]
    message: Message


@dataclass(frozen=True)
class Net:
    inputs: dict[str, Declared]
    layers: list[Entry]
    outputs: list[str]
    #: "layer", or "layers" in the old syntax.
    keyword: str

    def text(self, shapes: Shapes) -> str:
        """As a .prototxt for deployment."""
        inputs = (
            f"input: {json.dumps(name)} input_shape {{ dim: {list(shapes[name])} }}"
            for name in self.inputs
        )
        return "\n".join([*inputs, *(f"{self.keyword} {{\n{x.message}\n}}" for x in self.layers)])


@contextlib.contextmanager
def blaming(path: Path, name: str = "") -> Iterator[None]:
    """Around reading fields, whose errors start with "its"."""
    try:
        yield
    except Error as error:
        where = f"layer {name!r} of {path}" if name else path
        raise Error(f"Cannot import {where}: {error}") from None


def read(path: Path, reading: Reading) -> Net:
    """Only what the outputs need is kept."""
    net, layers = prototxt.read(path), []
    keyword = "layers" if "layers" in net else "layer"
    if "layer" in net and "layers" in net:
        raise Error(f"{path} mixes `layer` with the old `layers`.", "Use one of them throughout.")
    if keyword not in net:
        is_solver = "base_lr" in net or "net" in net
        cause = "describes a solver, not a net" if is_solver else "has no layers"
        raise Error(f"{path} {cause}.", "Give the net's own file, often named deploy.prototxt.")
    with blaming(path):
        inputs, state, messages = _declared(net), net.within("state"), net.all(keyword, Message)
        names = [each.one("name", "") for each in messages]
    for name, message in zip(names, messages, strict=True):
        with blaming(path, name):
            if "layer" in message:
                raise Error("it has Caffe's first syntax.", "Run upgrade_net_proto_text on it.")
            if _is_included(message, state):
                kind, ends = (
                    message.one("type", ""),
                    (message.all(x, str) for x in ("bottom", "top")),
                )
                plain = kind.replace("_", "").lower()
                entry = Entry(name, _TYPES.get(plain, kind), next(ends), next(ends), message)
                if plain == "input" or plain in _FEEDS:
                    inputs |= _fed(entry, plain == "input")
                elif not plain.endswith("loss") and plain not in _MEASURES:
                    layers.append(entry)
    reading.check_outputs({*inputs, *(top for each in layers for top in each.tops)})
    outputs = list(reading.output_names) or _unread(layers)
    if not outputs:
        raise Error(f"{path} has no layer that computes anything at inference.")
    needed, wanted = _needed(layers, outputs)
    for blob in sorted(wanted - set(inputs)):
        raise Error(f"No input or earlier layer of {path} gives the blob {blob!r}.", "Declare it.")
    unknown = defaultdict(list)
    for each in (each for each in needed if each.kind not in CONVERTERS):
        unknown[each.kind or "no type"].append(repr(each.name))
    refusals.refuse_unsupported(unknown)
    return Net({name: inputs[name] for name in inputs if name in wanted}, needed, outputs, keyword)


def _declared(net: Message) -> dict[str, Declared]:
    """The inputs that stand before the layers."""
    names, sizes = net.all("input", str), net.all("input_dim", int)
    shapes = [each.all("dim", int) for each in net.all("input_shape", Message)]
    shapes += [sizes[at : at + 4] for at in range(0, len(sizes), 4)]
    if len(sizes) % 4 or len(shapes) not in (0, len(names)):
        raise Error("each of its inputs needs one input_shape, or four times input_dim.")
    return dict(zip(names, map(_known, shapes or [[]] * len(names)), strict=True))


def _known(sizes: list[int]) -> Declared:
    return [size if size > 0 else "" for size in sizes] or None


def _fed(entry: Entry, is_input: bool) -> dict[str, Declared]:
    """The blobs of an Input layer, or of one that reads a training set."""
    if not is_input and "transform_param" in entry.message:
        notice(f"The transform_param of layer {entry.name!r} is not applied; do so to the input.")
    given = entry.message.within("input_param").all("shape", Message)
    shapes = [each.all("dim", int) for each in given] or [[]]
    if len(shapes) not in (1, len(entry.tops)):
        raise Error(f"it has {len(shapes)} shapes for {len(entry.tops)} blobs.")
    return {top: _known(shapes[at % len(shapes)]) for at, top in enumerate(entry.tops)}


def _is_included(layer: Message, state: Message) -> bool:
    level, stages = state.one("level", 0), set(state.all("stage", str))

    def holds(rule: Message) -> bool:
        return all(
            [
                rule.one("phase", "TEST") in ("TEST", "1"),
                rule.one("min_level", level) <= level <= rule.one("max_level", level),
                stages.issuperset(rule.all("stage", str)),
                stages.isdisjoint(rule.all("not_stage", str)),
            ]
        )

    includes, excludes = ([*map(holds, layer.all(x, Message))] for x in ("include", "exclude"))
    return any(includes) if includes else not any(excludes)


def _unread(layers: list[Entry]) -> list[str]:
    """The blobs that no later layer reads."""
    found: list[str] = []
    for layer in layers:
        found = [blob for blob in found if blob not in (*layer.bottoms, *layer.tops)] + layer.tops
    return found


def _needed(layers: list[Entry], outputs: list[str]) -> tuple[list[Entry], set[str]]:
    """The layers that lead to `outputs`, and the blobs that they read from outside."""
    needed, wanted = [], set(outputs)
    for layer in reversed(layers):
        if wanted.intersection(layer.tops):
            needed.append(layer)
            wanted = wanted.difference(layer.tops).union(layer.bottoms)
    return needed[::-1], wanted
