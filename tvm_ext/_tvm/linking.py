"""Calls of functions that are linked in, and executables around code already built."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import _ffi_api
from tvm.target import Target
from tvm_ffi import Module


def direct_call(name: str, *arguments: Any) -> Any:
    """A statement that calls the symbol `__tvm_ffi_<name>`, by TVM's calling convention.

    Unless that symbol is declared, `call_cpacked` declares `name` anew for every call, and LLVM
    renames all but the first. A call without arguments, which must do nothing, declares it.
    """
    null = tirx.reinterpret("handle", tirx.const(0, "uint64"))
    declaration = tirx.call_extern("int32", f"__tvm_ffi_{name}", null, null, 0, null)
    calls = (declaration, tirx.call_cpacked(name, *arguments))
    return tirx.SeqStmt(list(map(tirx.Evaluate, calls)))


def executable(
    lowered: tvm.IRModule, target: Target, kernels: Module | None, others: Sequence[Module] = ()
) -> relax.VMExecutable:
    """The virtual machine's code and constants for `lowered`, whose kernels are already built."""
    builder = relax.ExecBuilder()
    _ffi_api.VMCodeGen(builder, lowered)
    return relax.VMExecutable(_ffi_api.VMLink(builder, target, kernels, list(others), {}))


def twin(built: relax.VMExecutable, lowered: tvm.IRModule, target: Target) -> relax.VMExecutable:
    """An executable that shares the kernels and the weights of one built from `lowered`.

    Running an executable adds an empty memory scope for each constant, and TVM then logs a
    warning for every one of them whenever it is saved or loaded. So a twin is kept for saving.
    """
    imports = list(built.mod.imports)
    if len(imports) != 1:
        return built  # One with a library's route is linked to run, and so stays as it is.
    return executable(lowered, target, imports[0])
