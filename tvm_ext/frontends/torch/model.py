"""Exports a PyTorch module, and hands the program to TVM's frontend."""

import contextlib
import inspect
import io
import warnings

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from tvm import relax
from tvm.relax.frontend import torch as frontend

from tvm_ext._tvm import patching
from tvm_ext.frontends import limits
from tvm_ext.frontends.importing import Imported
from tvm_ext.frontends.shapes import Shapes, resolve
from tvm_ext.frontends.torch.ops import stand_ins
from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.relax_utils import outputs_of, returning


def exported(
    model: torch.nn.Module | ExportedProgram, shapes: Shapes, example_inputs: object
) -> ExportedProgram:
    """An `nn.Module` or an `ExportedProgram`, as a program of static shapes."""
    if isinstance(model, torch.nn.Module):
        return _export(model, *examples(model, shapes, example_inputs))
    return _with_static_shapes(model, shapes)


def convert(
    model: torch.nn.Module | ExportedProgram, shapes: Shapes, example_inputs: object
) -> Imported:
    with warnings.catch_warnings():
        # PyTorch's exporter trips its own deprecation warnings.
        warnings.simplefilter("ignore", FutureWarning)
        program = exported(model, shapes, example_inputs)
        weights = program.state_dict.values()
        limits.check_model(sum(weight.numel() * weight.element_size() for weight in weights))
        module = frontend.from_exported_program(program, unwrap_unit_return_tuple=True)
    names = output_names(program)
    results = outputs_of(module["main"])
    if not all(isinstance(each.ty, relax.TensorType) for each in results):
        kept = [at for at, each in enumerate(results) if isinstance(each.ty, relax.TensorType)]
        if not kept:
            raise Error("The model returns no tensor.")
        module = returning(module, lambda main: [outputs_of(main)[at] for at in kept])
        names = [names[at] for at in kept]
    return Imported(module, list(_inputs(program)), names)


def _export(
    module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> ExportedProgram:
    try:
        twins = stand_ins.Substituting() if patching.enabled() else contextlib.nullcontext()
        # On some failures it prints its graph.
        with contextlib.redirect_stderr(io.StringIO()), twins:
            return torch.export.export(module, args, kwargs)
    except Exception as error:  # The module's own code runs here.
        reason = str(error).strip().partition("\n")[0][:300]
        raise Error(
            f"PyTorch cannot export the model: {reason}",
            "Check that torch.export.export(model, example_inputs) works on inputs of this shape.",
        ) from error


def examples(
    module: torch.nn.Module, shapes: Shapes, given: object
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Positional and named inputs for `forward`: those given, or float32 ones of `shapes`."""
    if (given is None) == (not shapes):
        raise Error(
            "An nn.Module needs either example inputs or input shapes.",
            "Give one of them, such as example_inputs=(torch.zeros(1, 3, 224, 224),).",
        )
    if given is None:
        names = list(inspect.signature(module.forward).parameters)
        for name in shapes:
            if name not in names:
                raise Error(f"The model has no input named {name!r}.", suggest(name, names))
        given = {name: torch.zeros(tuple(shapes[name])) for name in names if name in shapes}

    def tensor(value: object) -> object:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(given, dict):
        return (), {name: tensor(value) for name, value in given.items()}
    return tuple(map(tensor, given if isinstance(given, tuple | list) else [given])), {}


def _with_static_shapes(program: ExportedProgram, shapes: Shapes) -> ExportedProgram:
    """The program, exported again if its shapes are symbolic or not the wanted ones."""
    inputs = _inputs(program)
    declared = {
        name: [size if isinstance(size, int) else str(size) for size in value.shape]
        for name, value in inputs.items()
    }
    static = resolve(declared, shapes)
    for name, axes in declared.items():
        if any(isinstance(a, int) and a != b for a, b in zip(axes, static[name], strict=True)):
            raise Error(
                f"Input {name!r} was exported with shape {axes}, not {list(static[name])}.",
                "Export the model again with that shape.",
            )
    if all(list(static[name]) == axes for name, axes in declared.items()):
        return program
    zeros = [torch.zeros(static[name], dtype=value.dtype) for name, value in inputs.items()]
    return _export(program.module(), *program.call_spec.in_spec.unflatten(zeros))


def _inputs(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The fake tensor of each true input, by name."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    names = program.graph_signature.user_inputs
    for name in names:
        if not isinstance(values.get(name), torch.Tensor):
            raise Error(
                f"The model takes {name!r} as an input, which is not a tensor.",
                "Fix that argument inside a wrapper module, and export the wrapper.",
            )
        if all(isinstance(size, int) for size in values[name].shape):
            limits.check_tensor(f"Input {name!r}", values[name].shape)
    return {name: values[name] for name in names}


def output_names(program: ExportedProgram) -> list[str]:
    """The keys of a returned dict or named tuple; else output_0, output_1 and so on."""
    specs = program.graph_signature.output_specs
    count = sum(spec.kind == OutputKind.USER_OUTPUT for spec in specs)
    numbers = list(range(count))
    returned = program.call_spec.out_spec.unflatten(numbers)
    named = returned._asdict() if hasattr(returned, "_asdict") else returned
    if isinstance(named, dict) and list(named.values()) == numbers:
        return [str(key) for key in named]
    return [f"output_{number}" for number in numbers]
