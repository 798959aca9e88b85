"""Exports a PyTorch module, and hands the program to TVM's frontend."""

import contextlib
import functools
import inspect
import io
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import tvm
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from tvm import relax
from tvm.relax.frontend import torch as frontend

from tvm_ext._tvm import patching
from tvm_ext.frontends import limits
from tvm_ext.frontends.importing import Imported
from tvm_ext.frontends.shapes import Shapes, has_names, resolve_open
from tvm_ext.frontends.torch import ops as torch_ops
from tvm_ext.frontends.torch import symbols
from tvm_ext.frontends.torch.ops import stand_ins
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.relax_utils import outputs_of, returning
from tvm_ext.support.sizes import Size, is_open, typical


def exported(
    model: torch.nn.Module | ExportedProgram, shapes: Shapes, example_inputs: object
) -> ExportedProgram:
    """An `nn.Module` or an `ExportedProgram`, with only its named sizes symbolic."""
    if not isinstance(model, torch.nn.Module):
        return _with_shapes(model, _with_dims(model, shapes))
    if not has_names(shapes):
        return _export(model, *examples(model, shapes, example_inputs))
    settled, _ = resolve_open(dict.fromkeys(shapes), shapes)
    traced = {name: _traced(shape) for name, shape in settled.items()}
    args, kwargs = examples(model, {} if example_inputs is not None else traced, example_inputs)
    given = inspect.signature(model.forward).bind(*args, **kwargs).arguments
    for name in settled.keys() - given.keys():
        raise Error(f"The model has no input named {name!r}.", suggest(name, given))
    return _export(model, args, kwargs, [(given[name], settled[name]) for name in settled])


def _traced(shape: Sequence[Size]) -> list[int]:
    """PyTorch takes an example of size 1 for a fixed size."""
    return [max(typical(size), 2) if is_open(size) else size for size in shape]


def _with_dims(program: ExportedProgram, shapes: Shapes) -> Shapes:
    """Without shapes, its `Dim`s are named sizes; but a batch that is the only one becomes 1."""
    inputs = _inputs(program)
    is_free = any(isinstance(size, torch.SymInt) for x in inputs.values() for size in x.shape[1:])
    return symbols.named(program, inputs) if is_free and not shapes else shapes


def convert(
    model: torch.nn.Module | ExportedProgram, shapes: Shapes, example_inputs: object
) -> Imported:
    with warnings.catch_warnings():
        # PyTorch's exporter trips its own deprecation warnings.
        warnings.simplefilter("ignore", FutureWarning)
        program = exported(model, shapes, example_inputs)
        weights = program.state_dict.values()
        limits.check_model(sum(weight.numel() * weight.element_size() for weight in weights))
        module = _imported(
            program, shapes if isinstance(model, torch.nn.Module) else _with_dims(model, shapes)
        )
    names = output_names(program)
    results = outputs_of(module["main"])
    if not all(isinstance(each.ty, relax.TensorType) for each in results):
        kept = [at for at, each in enumerate(results) if isinstance(each.ty, relax.TensorType)]
        if not kept:
            raise Error("The model returns no tensor.")
        module = returning(module, lambda main: [outputs_of(main)[at] for at in kept])
        names = [names[at] for at in kept]
    return Imported(module, list(_inputs(program)), names)


def _imported(program: ExportedProgram, shapes: Shapes) -> tvm.IRModule:
    convert = functools.partial(frontend.from_exported_program, unwrap_unit_return_tuple=True)
    if not has_names(shapes):
        return convert(program)
    program = torch_ops.decomposed(program)
    settled, rules = resolve_open(_declared(program), shapes)
    assert rules
    with size_rules.within(rules), symbols.standing_for(program, _inputs(program), settled):
        module = convert(program)
    module["main"] = rules.attached(module["main"])
    return module


def _export(
    module: torch.nn.Module,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    shapes: Iterable[tuple[torch.Tensor, Sequence[Size]]] = (),
) -> ExportedProgram:
    """`shapes` has some of the examples, each with a shape whose open sizes stay symbolic."""
    dynamic = torch.export.ShapesCollection()
    for tensor, shape in shapes:
        if is_open(shape):
            dynamic[tensor] = {
                at: torch.export.Dim.DYNAMIC for at, x in enumerate(shape) if is_open(x)
            }
    try:
        twins = stand_ins.Substituting() if patching.enabled() else contextlib.nullcontext()
        # On some failures it prints its graph.
        with contextlib.redirect_stderr(io.StringIO()), twins:
            return torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic if len(dynamic) else None
            )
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


def _declared(program: ExportedProgram) -> dict[str, list[int | str]]:
    return {
        name: [size if isinstance(size, int) else str(size) for size in value.shape]
        for name, value in _inputs(program).items()
    }


def _with_shapes(program: ExportedProgram, shapes: Shapes) -> ExportedProgram:
    """The program, exported again if some of its symbolic sizes are to be fixed."""
    inputs, declared = _inputs(program), _declared(program)
    static, _ = resolve_open(declared, shapes)
    for name, axes in declared.items():
        if any(isinstance(a, int) and a != b for a, b in zip(axes, static[name], strict=True)):
            raise Error(
                f"Input {name!r} was exported with shape {axes}, not {list(static[name])}.",
                "Export the model again with that shape.",
            )
    pairs = (pair for name in inputs for pair in zip(declared[name], static[name], strict=True))
    if all(isinstance(old, int) or is_open(new) for old, new in pairs):
        return program
    zeros = [torch.zeros(_traced(static[name]), dtype=it.dtype) for name, it in inputs.items()]
    args, kwargs = program.call_spec.in_spec.unflatten(zeros)
    return _export(program.module(), args, kwargs, zip(zeros, static.values(), strict=True))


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
