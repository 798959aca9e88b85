"""`import_model`: picks the frontend, and gives every module the same outward form."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import tvm
from tvm import relax

from tvm_ext import zoo
from tvm_ext.frontends import formats, port_scales
from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import Shapes, checked, has_names
from tvm_ext.support import forking
from tvm_ext.support.errors import Error, gist

#: PyTorch's export and TVM's importers keep their state in globals.
_one_at_a_time = forking.lock()


class Imported(NamedTuple):
    """What a frontend hands back. The names are the model's own, in order."""

    module: tvm.IRModule
    input_names: Sequence[str]
    output_names: Sequence[str]
    scales: Mapping[str, port_scales.Scale] = MappingProxyType({})


class Loaded(NamedTuple):
    """A model in the terms of its `framework`: onnx, tflite, torch, tensorflow or caffe.

    `import_model` takes one in place of a model.
    """

    framework: str
    model: Any
    #: What is still to be applied to it.
    shapes: Shapes
    example_inputs: Any = None


def import_model(
    model: Any,
    shapes: Shapes | str | None = None,
    *,
    example_inputs: Any = None,
    reading: Reading | None = None,
) -> tvm.IRModule:
    """A model as a Relax module with static or named sizes, whose weights are constants.

    `shapes` maps input names to shapes. The function `main` lists the model's names in its
    attributes "tvm_ext.input_names" and "tvm_ext.output_names".
    """
    loaded = model if isinstance(model, Loaded) else load(model, shapes, example_inputs, reading)
    examples = [loaded.example_inputs] if loaded.framework == "torch" else []
    with _importing(model):
        frontend = _frontend(f"{loaded.framework}.model")
        module, inputs, outputs, scales = frontend.convert(loaded.model, loaded.shapes, *examples)
    names = {"tvm_ext.input_names": list(inputs), "tvm_ext.output_names": list(outputs)}
    # The TFLite frontend lists its constants under "params" although they are already bound.
    module["main"] = (
        module["main"].without_attr("params").with_attrs(names | port_scales.as_attrs(scales))
    )
    if not all(isinstance(block, relax.DataflowBlock) for block in module["main"].body.blocks):
        module = relax.transform.ConvertToDataflow(1)(module)
    return module


def load(
    model: Any,
    shapes: Shapes | str | None,
    example_inputs: Any = None,
    reading: Reading | None = None,
) -> Loaded:
    """The first half of `import_model`."""
    with _importing(model):
        return _load(model, checked(shapes), example_inputs, reading or Reading.of(model))


@contextlib.contextmanager
def _importing(model: object) -> Iterator[None]:
    try:
        with _one_at_a_time.value:
            yield
    except Error:
        raise
    except Exception as error:  # A malformed model can fail anywhere in TVM's frontends.
        label = model if isinstance(model, str | os.PathLike) else "the model"
        raise Error(
            f"Cannot import {label}: {gist(error)}",
            "Check that it runs in the framework that it came from.",
        ) from error


def _kind(model: object) -> str:
    """What `formats.detect` says of a path, or else the framework of an object."""
    if isinstance(model, str | os.PathLike):
        return formats.detect(Path(model))
    if _is_a(model, "onnx", "ModelProto"):
        return "onnx"
    if _is_a(model, "torch.nn", "Module") or _is_a(model, "torch.export", "ExportedProgram"):
        return "torch"
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if packages & {"keras", "tensorflow"}:
        return "tensorflow"
    raise Error(
        f"Cannot import a {type(model).__name__} as a model.",
        "Give a path, a built-in name, an onnx.ModelProto, an nn.Module, an ExportedProgram, a "
        "Keras model or a tf.function.",
    )


def _load(model: Any, shapes: Shapes, example_inputs: Any, reading: Reading) -> Loaded:
    model = zoo.build(str(model), shapes) if zoo.is_builtin(model) else model
    kind, is_file = _kind(model), isinstance(model, str | os.PathLike)
    model = Path(model) if is_file else model
    if example_inputs is not None and kind not in ("torch", "tensorflow"):
        raise Error(
            "example_inputs is only for a PyTorch module or a tf.function.", "Give shapes instead."
        )
    for given, name, owner, label in (
        (reading.signature, "signature", "saved_model", "a SavedModel"),
        (reading.prototxt, "prototxt", "caffe", "a Caffe model"),
    ):
        if given is not None and kind != owner:
            raise Error(f"Only {label} has a {name}.", "Leave it out.")
    if kind == "caffe":
        return Loaded(kind, *_frontend("caffe.model").load(model, shapes, reading))
    if kind in ("tensorflow", "graphdef", "saved_model", "keras"):
        converted = _frontend("tensorflow.model").load(model, kind, shapes, example_inputs, reading)
        return Loaded("tensorflow", *converted)
    if is_file:
        model = _frontend("torch.pt2_file" if kind == "pt2" else f"{kind}.model").load(model)
    kind = "torch" if kind == "pt2" else kind
    if not reading.output_names:
        return Loaded(kind, model, shapes, example_inputs)
    cut = _frontend(f"{kind}.cutting").cut
    if kind == "torch":
        return Loaded(
            kind, cut(model, shapes, example_inputs, reading), shapes if has_names(shapes) else {}
        )
    return Loaded(kind, cut(model, reading), shapes)


def _frontend(name: str) -> ModuleType:
    """Each is imported only when needed: PyTorch alone takes seconds."""
    return importlib.import_module(f"tvm_ext.frontends.{name}")


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: no instance can exist before its module is loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
