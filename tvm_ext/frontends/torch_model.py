"""Exports a PyTorch module, and hands the program to TVM's frontend."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import OutputKind
from tvm.relax.frontend import torch as frontend

from tvm_ext.errors import Error, suggest
from tvm_ext.frontends import limits
from tvm_ext.frontends.importing import Imported
from tvm_ext.frontends.shapes import Shapes, resolve


def convert(model: Any, shapes: Shapes, example_inputs: Any) -> Imported:
    """`model` is an `nn.Module` or an `ExportedProgram`."""
    with warnings.catch_warnings():
        # PyTorch's exporter trips its own deprecation warnings.
        warnings.simplefilter("ignore", FutureWarning)
        if isinstance(model, torch.nn.Module):
            program = _export(model, *_examples(model, shapes, example_inputs))
        else:
            program = _with_static_shapes(model, shapes)
        weights = program.state_dict.values()
        limits.check_model(sum(weight.numel() * weight.element_size() for weight in weights))
        module = frontend.from_exported_program(program, unwrap_unit_return_tuple=True)
    return Imported(module, list(_inputs(program)), _output_names(program))


def _export(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return torch.export.export(module, args, kwargs)
    except Exception as error:  # The module's own code runs here.
        reason = str(error).strip().partition("\n")[0][:300]
        raise Error(
            f"PyTorch cannot export the model: {reason}",
            "Check that torch.export.export(model, example_inputs) works on inputs of this shape.",
        ) from error


def _examples(module: Any, shapes: Shapes, given: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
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

    def tensor(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(given, dict):
        return (), {name: tensor(value) for name, value in given.items()}
    return tuple(map(tensor, given if isinstance(given, tuple | list) else [given])), {}


def _with_static_shapes(program: Any, shapes: Shapes) -> Any:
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
    examples = [torch.zeros(static[name], dtype=value.dtype) for name, value in inputs.items()]
    return _export(program.module(), *program.call_spec.in_spec.unflatten(examples))


def _inputs(program: Any) -> dict[str, Any]:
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


def _output_names(program: Any) -> list[str]:
    """The keys of a returned dict or named tuple; else output_0, output_1 and so on."""
    specs = program.graph_signature.output_specs
    count = sum(spec.kind == OutputKind.USER_OUTPUT for spec in specs)
    numbers = list(range(count))
    returned = program.call_spec.out_spec.unflatten(numbers)
    named = returned._asdict() if hasattr(returned, "_asdict") else returned
    if isinstance(named, dict) and list(named.values()) == numbers:
        return [str(key) for key in named]
    return [f"output_{number}" for number in numbers]
