"""`import_model`: picks the frontend, and gives every module the same outward form."""

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import tvm
from tvm import relax

from tvm_ext import zoo
from tvm_ext.frontends import formats, port_scales
from tvm_ext.frontends.shapes import Shapes, checked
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


def import_model(
    model: Any, shapes: Shapes | str | None = None, *, example_inputs: Any = None
) -> tvm.IRModule:
    """A model as a Relax module with static shapes, whose weights are constants.

    `model` is the path of an .onnx, .tflite or .pt2 file, the name of a built-in model, an
    `onnx.ModelProto`, an `ExportedProgram`, or an `nn.Module` with `example_inputs` or `shapes`.
    `shapes` maps input names to shapes. The function `main` lists the model's names in its
    attributes "tvm_ext.input_names" and "tvm_ext.output_names".
    """
    try:
        with _one_at_a_time.value:
            module, inputs, outputs, scales = _dispatch(model, checked(shapes), example_inputs)
    except Error:
        raise
    except Exception as error:  # A malformed model can fail anywhere in TVM's frontends.
        label = model if isinstance(model, str | os.PathLike) else "the model"
        raise Error(
            f"Cannot import {label}: {gist(error)}",
            "Check that it runs in the framework that it came from.",
        ) from error
    names = {"tvm_ext.input_names": list(inputs), "tvm_ext.output_names": list(outputs)}
    # The TFLite frontend lists its constants under "params" although they are already bound.
    module["main"] = (
        module["main"].without_attr("params").with_attrs(names | port_scales.as_attrs(scales))
    )
    if not all(isinstance(block, relax.DataflowBlock) for block in module["main"].body.blocks):
        module = relax.transform.ConvertToDataflow(1)(module)
    return module


def load(model: Any, shapes: Shapes, example_inputs: Any) -> tuple[str, Any]:
    """The model's framework, one of "onnx", "tflite" and "torch", and the model in its terms."""
    if _is_a(model, "torch.nn", "Module") or _is_a(model, "torch.export", "ExportedProgram"):
        return "torch", model
    if example_inputs is not None:
        raise Error("example_inputs is only for a PyTorch module.", "Give shapes instead.")
    if zoo.is_builtin(model):
        model = zoo.build(str(model), shapes)
    if _is_a(model, "onnx", "ModelProto"):
        return "onnx", model
    if not isinstance(model, str | os.PathLike):
        raise Error(
            f"Cannot import a {type(model).__name__} as a model.",
            "Give a path, a built-in name, an onnx.ModelProto, an nn.Module or an ExportedProgram.",
        )
    kind = formats.detect(Path(model))
    reader = _frontend("torch.pt2_file" if kind == "pt2" else f"{kind}.model")
    return "torch" if kind == "pt2" else kind, reader.load(Path(model))


def _dispatch(model: Any, shapes: Shapes, example_inputs: Any) -> Imported:
    kind, loaded = load(model, shapes, example_inputs)
    examples = [example_inputs] if kind == "torch" else []
    imported: Imported = _frontend(f"{kind}.model").convert(loaded, shapes, *examples)
    return imported


def _frontend(name: str) -> ModuleType:
    """Each is imported only when needed: PyTorch alone takes seconds."""
    return importlib.import_module(f"tvm_ext.frontends.{name}")


def _is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: no instance can exist before its module is loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
