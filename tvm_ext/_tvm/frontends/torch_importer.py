"""Puts our converters before those of TVM's importer of exported programs."""

import functools
from collections import defaultdict
from types import ModuleType
from typing import Any

import torch
from tvm import relax

from tvm_ext._tvm import patching
from tvm_ext._tvm.frontends.builders import close_on_failure
from tvm_ext.frontends import refusals, torch_ops
from tvm_ext.ops.tensors import NotStatic


def patch(package: ModuleType) -> None:
    translator = package.exported_program_translator
    importer = translator.ExportedProgramImporter
    # The class's patches keep a `from_exported_program` that was imported earlier right. Only the
    # function can keep operators whole, which makes them fast.
    patching.wrap(importer, "create_convert_map", _create_convert_map)
    patching.wrap(importer, "_check_unsupported_func_type", _check)
    patching.wrap(translator, "from_exported_program", _from_exported_program)
    package.from_exported_program = translator.from_exported_program  # type: ignore[attr-defined]


def _from_exported_program(stock: Any, exported_program: Any, **options: Any) -> Any:
    tensors = [*exported_program.state_dict.values(), *exported_program.constants.values()]
    # PyTorch cannot decompose a program with sparse weights, and TVM knows to skip it.
    dense = all(getattr(tensor, "layout", torch.strided) == torch.strided for tensor in tensors)
    if dense and options.get("run_ep_decomposition", True):
        table = torch.export.default_decompositions()
        for operator in list(table.keys()):
            if operator.__name__ in torch_ops.KEPT_WHOLE:
                table.pop(operator)
        exported_program = exported_program.run_decompositions(table)
        options["run_ep_decomposition"] = False
    return stock(exported_program, **options)


def _create_convert_map(stock: Any, importer: Any) -> dict[str, Any]:
    theirs = stock(importer)
    return {
        name: functools.partial(_convert, importer, name, theirs.get(name))
        for name in {*theirs, *torch_ops.CONVERTERS}
    }


def _check(stock: Any, importer: Any, nodes: Any) -> None:
    close_on_failure(importer.block_builder)
    missing = defaultdict(list)
    for node in nodes:
        if node.op == "call_function" and node.target.__name__ not in importer.convert_map:
            missing[node.target.__name__].append(repr(node.name))
    refusals.refuse_unsupported(missing)


def _convert(importer: Any, name: str, theirs: Any, node: Any) -> Any:
    with refusals.blaming(name, repr(node.name)):
        builder, result = importer.block_builder, None
        if name in torch_ops.CONVERTERS:
            try:
                result = torch_ops.CONVERTERS[name](builder, _arguments(importer, node))
            except NotStatic:
                if theirs is None:
                    raise
        if result is None:
            result = theirs(node)
        elif isinstance(result, list):
            return relax.Tuple([builder.emit(part) for part in result])
        else:
            result = builder.emit(result)
        refusals.check_result(result)
        return result


def _arguments(importer: Any, node: Any) -> dict[str, Any]:
    """The arguments by name, the first always as "self", and which of several outputs are used."""
    arguments = {}
    for at, parameter in enumerate(node.target._schema.arguments):
        fallback = node.kwargs.get(parameter.name, parameter.default_value)
        given = node.args[at] if at < len(node.args) else fallback
        arguments[parameter.name if at else "self"] = importer._retrieve_args(given)
    picks = [user for user in node.users if getattr(user.target, "__name__", "") == "getitem"]
    arguments["outputs_used"] = {pick.args[1] for pick in picks}
    return arguments
