"""Built-in models, made in code, that can be named wherever a model file can."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.named_sizes import Named

if TYPE_CHECKING:
    import onnx

__all__ = ["NAMES", "build", "is_builtin"]

NAMES = (
    "resnet18",
    "resnet50",
    "mobilenetv2",
    "espcn",
    "vit",
    "encoder",
    "convnext",
    "crnn",
    "resnet18:pretrained",
    "resnet50:pretrained",
)


def is_builtin(name: object) -> bool:
    """Whether `name` means a built-in model. A file of the same name wins."""
    return isinstance(name, str | Path) and str(name) in NAMES and not Path(name).is_file()


def build(name: str, shapes: Mapping[str, Sequence[int | str]] | None = None) -> "onnx.ModelProto":
    """The built-in model `name`, whose one input "x" has the usual shape or the one in `shapes`."""
    # These import onnx, which `import tvm_ext` must not wait for.
    from tvm_ext.zoo import networks, weights
    from tvm_ext.zoo.graph import Graph

    if name not in NAMES:
        raise Error(f"There is no built-in model {name!r}.", suggest(name, NAMES))
    family, _, variant = name.partition(":")
    network = networks.NETWORKS[family]
    for put in shapes or {}:
        if put != "x":
            raise Error(f"{name} has no input named {put!r}.", suggest(put, ["x"]))
    given = (shapes or {}).get("x", network.usual)
    usual = itertools.chain(network.usual, itertools.repeat(1))
    # The importer then leaves the named ones open.
    shape = tuple(
        Named.parse(size).typical or own if isinstance(size, str) else size
        for size, own in zip(given, usual, strict=False)
    )
    if not network.takes(shape):
        raise Error(
            f"{name} cannot take an input of shape {list(shape)}.",
            f"Give {network.form()}, such as {list(network.usual)}.",
        )
    graph = Graph(weights.Pretrained(family) if variant else weights.Seeded())
    return graph.finish(family, shape, network.build(graph, shape), network.dtype)
