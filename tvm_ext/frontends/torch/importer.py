"""Has TVM's importer of exported programs walk the graph with our converters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import torch
import tvm
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from tvm import relax

from tvm_ext._tvm import patching
from tvm_ext._tvm.builders import close_on_failure
from tvm_ext.frontends.torch import ops as torch_ops
from tvm_ext.frontends.torch import symbols, walk
from tvm_ext.ops.tensors import NotStatic
from tvm_ext.support import size_rules

if TYPE_CHECKING:
    from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter


def patch(package: ModuleType) -> None:
    translator = package.exported_program_translator
    importer = translator.ExportedProgramImporter
    # The class's patches keep a `from_exported_program` that was imported earlier right. Only the
    # function can keep operators whole, which makes them fast.
    patching.wrap(importer, "from_exported_program", _import)
    patching.wrap(importer, "_check_unsupported_func_type", lambda *_: None)
    patching.wrap(importer, "create_input_vars", _input_vars)
    patching.wrap(importer, "_translate_fx_graph", _translate)
    patching.wrap(translator, "from_exported_program", _from_exported_program)
    package.from_exported_program = translator.from_exported_program  # type: ignore[attr-defined]


def _from_exported_program(
    stock: Callable[..., tvm.IRModule], exported_program: ExportedProgram, **options: object
) -> tvm.IRModule:
    return stock(exported_program, **options | {"run_ep_decomposition": False})


def _import(
    stock: Callable[..., tvm.IRModule],
    importer: "ExportedProgramImporter",
    exported_program: ExportedProgram,
    keep_params_as_input: bool,
    unwrap_unit_return_tuple: bool,
    no_bind_return_tuple: bool,
    custom_convert_map: Mapping[str, Callable[..., relax.Expr]] | None = None,
) -> tvm.IRModule:
    custom = set(custom_convert_map or ())
    program = torch_ops.decomposed(exported_program, custom)
    stored = {**program.state_dict, **program.constants}
    free = {InputKind.USER_INPUT, InputKind.TOKEN, *[InputKind.PARAMETER] * keep_params_as_input}
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind not in free]
    weights = {spec.arg.name: stored[spec.target] for spec in specs}
    walk.refuse_unsupported(program.graph_module, weights, custom)
    importer._tvm_ext = program.graph_module, weights, custom
    options = keep_params_as_input, unwrap_unit_return_tuple, no_bind_return_tuple
    return stock(importer, program, *options, custom_convert_map)


_Inputs = tuple[dict[str, relax.Var], dict[str, relax.Var], Mapping[str, object]]


def _input_vars(
    stock: Callable[..., _Inputs], importer: "ExportedProgramImporter", program: ExportedProgram
) -> _Inputs:
    """With named sizes, the inputs have those in place of TVM's own variables."""
    weights, inputs, ranges = stock(importer, program)
    if not size_rules.active():
        return weights, inputs, ranges
    for name, var in inputs.items():
        shape = symbols.input_shapes.get()[name]
        inputs[name] = relax.Var(name, relax.TensorType(shape, var.ty.dtype))
    return weights, inputs, {}


def _translate(
    stock: object,
    importer: "ExportedProgramImporter",
    module: torch.fx.GraphModule,
    nodes: Iterable[torch.fx.Node],
    inputs: Mapping[str, relax.Var],
    *_: object,
) -> Sequence[relax.Expr]:
    """Also called for each branch of a `cond`, whose inputs are already in `env`."""
    main, weights, custom = importer._tvm_ext
    close_on_failure(importer.block_builder)
    weights = weights if module is main else {}
    given = (node for node in nodes if node.op == "placeholder" and node.name not in weights)
    importer.env.update({node: inputs[node.name] for node in given if node.name in inputs})

    def convert(node: torch.fx.Node) -> relax.Expr:
        name = node.target.__name__
        if name not in importer.convert_map:
            raise NotStatic
        return importer.convert_map[name](node, *[importer] * (name in custom))

    outputs = walk.Walk(importer.block_builder, importer.env, convert, custom).run(module, weights)
    return importer._flatten_output_args(outputs)
