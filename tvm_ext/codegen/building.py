"""Turns a lowered module into code that can run and be saved."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target
from tvm_ffi import structural_map

from tvm_ext import targets
from tvm_ext._tvm import linking
from tvm_ext.codegen import kernel_cache, shared_library
from tvm_ext.hardware import probe
from tvm_ext.kernels.lowering.tir import find
from tvm_ext.support import files, progress
from tvm_ext.support.errors import Error, gist
from tvm_ext.support.versions import SUPPORTED


class Code(Protocol):
    """What a `Model` runs and saves."""

    def runnable(self) -> "relax.VMExecutable | tvm_ffi.Module":
        """For a virtual machine of this process."""

    def save(self, path: files.PathLike) -> None:
        """Write one shared library."""


@contextlib.contextmanager
def blaming_tvm() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        raise Error(f"TVM could not compile the model: {gist(error)}") from error


def build(lowered: tvm.IRModule, target: Target) -> Code:
    """Kernel by kernel where that can be done, and otherwise as one module."""
    return Apart(lowered, target) if _can_be_apart(lowered, target) else Whole(lowered, target)


def _can_be_apart(lowered: tvm.IRModule, target: Target) -> bool:
    """It needs a linker. The user's own settings of TVM's passes hold only on this thread."""
    context = tvm.transform.PassContext.current()
    if context.config or context.instruments or context.disabled_pass or targets.is_gpu(target):
        return False
    if any(each.kind != "static_library" for each in lowered.attrs.get("external_mods", [])):
        return False
    kernels = (func for func in lowered.functions.values() if isinstance(func, tirx.PrimFunc))
    calls_another = any(find(func.body, tvm.ir.GlobalVar) for func in kernels)
    return not calls_another and shared_library.can_link(targets.host_arch(target))


class Whole:
    """TVM's own build. On this machine's CPU it runs without any compiler."""

    def __init__(self, lowered: tvm.IRModule, target: Target) -> None:
        progress.report("Generating code")
        self._arch = targets.host_arch(target)
        with blaming_tvm(), target:
            self._executable = relax.build(lowered, target, relax_pipeline=None)
        self._unused = linking.twin(self._executable, lowered, target)

    def runnable(self) -> relax.VMExecutable:
        return self._executable

    def save(self, path: files.PathLike) -> None:
        shared_library.save(self._unused, self._arch, path)


class Apart:
    """An object file for each distinct kernel, from the cache or compiled on all cores."""

    def __init__(self, lowered: tvm.IRModule, target: Target) -> None:
        self._target, self._arch = target, targets.host_arch(target)
        self._routes = list(lowered.attrs.get("external_mods", []))
        self._lowered, kernels = _named_by_content(lowered, target)
        with blaming_tvm():
            self._objects = _objects(kernels, target)

    def runnable(self) -> relax.VMExecutable:
        try:
            kernels = shared_library.load_objects(self._objects, self._routes, self._arch)
        except Error:  # The linker is incomplete, or no code may run from the temporary folder.
            return Whole(self._lowered, self._target).runnable()
        return linking.executable(self._lowered, self._target, kernels)

    def save(self, path: files.PathLike) -> None:
        # TVM writes the weights as an object file only for a module that has code of LLVM's.
        with self._target:
            nothing = tirx.build(
                tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "nothing")
            )
        executable = linking.executable(self._lowered, self._target, nothing, self._routes)
        shared_library.save(executable, self._arch, path, self._objects)


def _named_by_content(
    lowered: tvm.IRModule, target: Target
) -> tuple[tvm.IRModule, dict[str, tirx.PrimFunc]]:
    """The module with each kernel named by its hash, and the kernels by those names."""
    context = json.dumps([targets.as_json(target), SUPPORTED], sort_keys=True)
    variables: dict[str, tvm.ir.GlobalVar] = {}
    kernels, renamed = {}, {}
    for var, func in sorted(lowered.functions.items(), key=lambda item: item[0].name_hint):
        if isinstance(func, tirx.PrimFunc):
            text = context + tvm.ir.save_json(func.without_attr("global_symbol"))
            name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"
            kernels[name] = func.with_attr("global_symbol", name)
            renamed[var] = variables.setdefault(name, tvm.ir.GlobalVar(name))
    functions = {
        var: structural_map(func, (tvm.ir.GlobalVar, lambda each: renamed.get(each, each)))
        for var, func in lowered.functions.items()
        if var not in renamed
    }
    functions |= {variables[name]: func for name, func in kernels.items()}
    return tvm.IRModule(functions, lowered.attrs, lowered.global_infos), kernels


def _objects(kernels: Mapping[str, tirx.PrimFunc], target: Target) -> list[bytes]:
    def compiled(symbol: str) -> bytes:
        with target, tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
            path = Path(folder, "kernel.o")
            tirx.build(tvm.IRModule({symbol: kernels[symbol]}), target).write_to_file(str(path))
            code = path.read_bytes()
        kernel_cache.put(symbol, code)
        return code

    found = {symbol: code for symbol in kernels if (code := kernel_cache.get(symbol))}
    missing = [symbol for symbol in kernels if symbol not in found]
    # TVM's passes and LLVM run without Python's lock, so threads fill the cores.
    pool = ThreadPoolExecutor(len(probe.physical_cores()))
    try:
        progress.report("Compiling kernels", len(found), len(kernels))
        for symbol, code in zip(missing, pool.map(compiled, missing), strict=True):
            found[symbol] = code
            progress.report("Compiling kernels", len(found), len(kernels))
    finally:
        pool.shutdown(cancel_futures=True)
    if missing and kernel_cache.limit():
        kernel_cache.trim(kernel_cache.limit())
    return [found[symbol] for symbol in kernels]
