"""Chooses how a scheduled module becomes code, and has the two ways that use TVM's machine."""

import tvm
from tvm import tirx
from tvm_ffi import structural_map

from tvm_ext import targets
from tvm_ext._tvm import linking
from tvm_ext.codegen import call_list, objects, shared_library
from tvm_ext.codegen.any_size import AnySize
from tvm_ext.codegen.flat import Flat
from tvm_ext.codegen.scheduled import Scheduled, blaming_tvm
from tvm_ext.hardware.systems import System, system_of, triple_of
from tvm_ext.kernels.lowering.tir import find
from tvm_ext.native import pool
from tvm_ext.runtime import vm
from tvm_ext.runtime.deploy import STANDALONE_REMEDY
from tvm_ext.runtime.model import Code, Run
from tvm_ext.support import files, progress, size_rules
from tvm_ext.support.errors import Error


def build(scheduled: Scheduled) -> Code:
    """A flat list of calls where that can be, else kernel by kernel, and else as one module."""
    system = system_of(triple_of(scheduled.manifest.target["tvm"]))
    if system not in (System.LINUX, System.MUSL, System.OTHER):
        return Foreign(scheduled, system)
    if scheduled.rules and targets.is_gpu(scheduled.target):
        return AnySize(scheduled, scheduled.rules)
    if not _can_be_apart(scheduled):
        return Whole(scheduled)
    if not scheduled.is_stock:
        with size_rules.within(scheduled.rules):
            with blaming_tvm(), scheduled.target:
                listed = call_list.of(scheduled.module, scheduled.manifest.target["shared_inputs"])
            if listed:
                return Flat(scheduled, listed)
    return Apart(scheduled)


def _can_be_apart(scheduled: Scheduled) -> bool:
    """It needs a C compiler. The user's own settings of TVM's passes hold only on this thread."""
    mod, target, context = scheduled.module, scheduled.target, tvm.transform.PassContext.current()
    if context.config or context.instruments or context.disabled_pass or targets.is_gpu(target):
        return False
    kernels = (func for func in mod.functions.values() if isinstance(func, tirx.PrimFunc))
    if "external_mods" in mod.attrs or any(find(func.body, tvm.ir.GlobalVar) for func in kernels):
        return False
    return pool.library(targets.host_arch(target)) is not None


class Foreign:
    """For a system that could not load a saved model. Its layers can still be explained."""

    def __init__(self, scheduled: Scheduled, system: System) -> None:
        self.manifest = scheduled.manifest
        self._cause = f"The model is for {system}, but models are saved and run as Linux libraries."

    def start(self, device: int | str | None) -> Run:
        raise Error(self._cause, STANDALONE_REMEDY)

    def save(self, path: files.PathLike) -> None:
        raise Error(self._cause, STANDALONE_REMEDY)


class Whole:
    """TVM's own build. On this machine's CPU it runs without any compiler."""

    def __init__(self, scheduled: Scheduled) -> None:
        progress.report("Generating code")
        self.manifest, self.executable = scheduled.manifest, scheduled.executable()
        self._unused = linking.twin(self.executable, scheduled.lowered, scheduled.target)

    def start(self, device: int | str | None) -> Run:
        return vm.Machines(self.executable, None, self.manifest, device)

    def save(self, path: files.PathLike) -> None:
        shared_library.save_model(self._unused, self.manifest.arch, path)


class Apart:
    """TVM's machine, with an object file for each distinct kernel."""

    def __init__(self, scheduled: Scheduled) -> None:
        self.manifest, self._target, lowered = (
            scheduled.manifest,
            scheduled.target,
            scheduled.lowered,
        )
        self._routes = list(lowered.attrs.get("external_mods", []))
        variables: dict[str, tvm.ir.GlobalVar] = {}
        kernels, renamed = {}, {}
        for var, func in sorted(lowered.functions.items(), key=lambda item: item[0].name_hint):
            if isinstance(func, tirx.PrimFunc):
                name = objects.symbol(func, self._target)
                kernels[name] = func.with_attr("global_symbol", name)
                renamed[var] = variables.setdefault(name, tvm.ir.GlobalVar(name))
        functions = {
            var: structural_map(func, (tvm.ir.GlobalVar, lambda each: renamed.get(each, each)))
            for var, func in lowered.functions.items()
            if var not in renamed
        }
        functions |= {variables[name]: func for name, func in kernels.items()}
        self._lowered = tvm.IRModule(functions, lowered.attrs, lowered.global_infos)
        with blaming_tvm():
            linking.executable(self._lowered, self._target, None)  # Fail now, not in a run.
            code = objects.compiled(kernels, self._target)
        self._parts = {f"{number}.o": each for number, each in enumerate(code)}

    def start(self, device: int | str | None) -> Run:
        library = shared_library.in_memory(self._parts, self._routes, self.manifest.arch)
        executable = linking.executable(self._lowered, self._target, vm.module_of(library))
        return vm.Machines(executable, library, self.manifest, device)

    def save(self, path: files.PathLike) -> None:
        # TVM writes the weights as an object file only for a module that has code of LLVM's.
        empty = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
        with self._target:
            nothing = tirx.build(empty)
        executable = linking.executable(self._lowered, self._target, nothing, self._routes)
        shared_library.save_model(executable, self.manifest.arch, path, self._parts)
