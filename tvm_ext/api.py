"""From a model file to a compiled model."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.codegen import building
from tvm_ext.codegen.scheduled import schedule
from tvm_ext.records import store
from tvm_ext.records.record import Record
from tvm_ext.runtime.model import Model
from tvm_ext.runtime.signature import INPUT_NAMES, Given, Signature
from tvm_ext.support import files, progress
from tvm_ext.support.errors import Error, suggest

if TYPE_CHECKING:
    import onnx
    import torch

#: A path, a built-in model's name, or a model in memory. TensorFlow's are taken too.
Source: TypeAlias = (
    "files.PathLike | onnx.ModelProto | torch.nn.Module | torch.export.ExportedProgram"
)
Records: TypeAlias = files.PathLike | Record | Iterable[files.PathLike | Record]
Params: TypeAlias = Mapping[str, Given]
Shapes = Mapping[str, Sequence[int | str]]


def import_model(
    model: Source,
    shapes: Shapes | None = None,
    *,
    example_inputs: object = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    prototxt: files.PathLike | None = None,
) -> tvm.IRModule:
    """An ONNX, TFLite, PyTorch, TensorFlow, Keras or Caffe model, or a built-in one, as Relax.

    `shapes` gives or overrides the shapes of inputs. A name in place of a size, such as "h" or
    "h=224<=1080", leaves it open until run time. An `nn.Module` needs `example_inputs`.
    `output_names` chooses other outputs than the model's own. `signature` is a SavedModel's, and
    `prototxt` a Caffe model's, if it does not lie beside the weights.
    """
    from tvm_ext import frontends  # It loads ONNX, which an `IRModule` has no need of.

    progress.report("Importing the model")
    reading = frontends.Reading.of(model, output_names, signature, prototxt)
    return frontends.import_model(model, shapes, example_inputs=example_inputs, reading=reading)


def compile(
    model: "Source | tvm.IRModule",
    target: targets.TargetSpec = "host",
    shapes: Shapes | None = None,
    records: Records | None = None,
    *,
    params: Params | None = None,
    example_inputs: object = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    prototxt: files.PathLike | None = None,
) -> Model:
    """Compile whatever `import_model` takes, or an `IRModule` with a function "main".

    `records` is a tuning log, or several. `params` binds parameters of "main" as constants: by
    name, or as the {"main": [...]} that `relax.frontend.detach_params` returns.
    """
    chosen = supported_target(target)
    if any(each is not None for each in (output_names, signature, prototxt)):
        model = import_model(
            model,
            shapes,
            example_inputs=example_inputs,
            output_names=output_names,
            signature=signature,
            prototxt=prototxt,
        )
        shapes = example_inputs = None
    with applying(records):
        scheduled = schedule(prepare(model, shapes, params, example_inputs), chosen)
    return Model(building.build(scheduled), scheduled.layers, targets.placement(chosen).device)


def applying(records: Records | None) -> contextlib.AbstractContextManager[None]:
    """A block in which the `records` of `compile` are in force."""
    return contextlib.nullcontext() if records is None else store.applying(store.load(records))


def supported_target(spec: targets.TargetSpec) -> Target:
    """The target for `spec`, which must be a CPU or a GPU."""
    target = targets.target(spec)
    if target.kind.name != "llvm" and not targets.is_gpu(target):
        raise Error(
            f"tvm_ext has no schedules for the target {target.kind.name!r}.",
            'Choose a CPU, "opencl" or "cuda", or give the imported module to tvm.compile.',
        )
    return target


def prepare(
    model: "Source | tvm.IRModule",
    shapes: Shapes | None = None,
    params: Params | None = None,
    example_inputs: object = None,
) -> tvm.IRModule:
    """The module to compile, with its weights bound."""
    if not isinstance(model, tvm.IRModule):
        model = import_model(model, shapes, example_inputs=example_inputs)
    elif shapes or example_inputs is not None:
        raise Error("An IRModule already has its shapes.", "Give them to import_model instead.")
    if "main" not in model or not isinstance(model["main"], relax.Function):
        raise Error('The module has no Relax function called "main".')
    return _bind(model, params) if params else model


def _bind(mod: tvm.IRModule, params: Params) -> tvm.IRModule:
    main = mod["main"]
    ports = dict(zip(main.params, Signature.of(main).inputs, strict=True))
    by_name = {port.name: var for var, port in ports.items()}
    if isinstance(detached := params.get("main"), Sequence) and "main" not in by_name:
        if len(detached) > len(by_name):
            raise Error(f"params has {len(detached)} values for {len(by_name)} parameters.")
        params = dict(zip(list(by_name)[len(by_name) - len(detached) :], detached, strict=True))
    values = {}
    for name, value in params.items():
        if name not in by_name:
            raise Error(f"main has no parameter {name!r}.", suggest(str(name), by_name))
        port = ports[by_name[name]]
        values[by_name[name]] = relax.const(port.accept(value), port.dtype)
    left = [name for name in by_name if name not in params]
    mod = mod.clone()
    mod["main"] = main.bind_params(values).without_attr("num_input").with_attr(INPUT_NAMES, left)
    return mod
