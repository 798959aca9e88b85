"""Links modules and files into one shared library."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TypeAlias

import tvm_ffi
from tvm import relax

from tvm_ext.native import toolchain
from tvm_ext.runtime import saved
from tvm_ext.runtime.library import Library
from tvm_ext.support import files
from tvm_ext.support.errors import Error

#: Files by name. Those with an extension are compiled and linked; they may include the others.
Parts = Mapping[str, bytes | memoryview]
Exportable: TypeAlias = relax.VMExecutable | tvm_ffi.Module

#: The name of a part that is a route.
ROUTE = "route.o"
_NO_PARTS: Parts = MappingProxyType({})


def save(
    executable: Exportable,
    arch: str,
    path: files.PathLike,
    parts: Parts = _NO_PARTS,
    finish: Callable[[Path], None] = lambda staged: None,
) -> None:
    """Write `executable` and `parts` as one library."""
    toolchain.linker(arch)
    module = executable if isinstance(executable, tvm_ffi.Module) else executable.mod

    def link(output: str, own: list[str]) -> None:
        _link(arch, Path(output), own, parts, _has_routes(module) or ROUTE in parts)

    with files.atomic_path(path) as staged:
        executable.export_library(str(staged), fcompile=link)
        finish(staged)


def save_model(
    executable: Exportable, arch: str, path: files.PathLike, parts: Parts = _NO_PARTS
) -> None:
    """The same for one that has a manifest, which gets its checksum."""
    save(executable, arch, path, parts, saved.seal)


def in_memory(parts: Parts, routes: Sequence[tvm_ffi.Module], arch: str) -> Library:
    """A library of `parts`, which may call `routes`."""
    try:
        with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
            own = [f"{folder}/{number}.o" for number in range(len(routes))]
            for route, path in zip(routes, own, strict=True):
                route.write_to_file(path)
            _link(arch, output := Path(folder, "kernels.so"), own, parts, bool(routes))
            with output.open("rb") as file:
                return Library(file, "the kernels")
    except OSError as error:
        raise Error(f"Cannot link the kernels: {error}.", "Check TMPDIR and its space.") from error


def _link(arch: str, output: Path, own: Sequence[str], parts: Parts, has_routes: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
        for name, contents in parts.items():
            Path(folder, name).write_bytes(contents)
        inputs = [*own, *(name for name in parts if Path(name).suffix)]
        flags = ["-O1", "-fPIC"] if any(name.endswith(".c") for name in parts) else []
        flags += ["-lstdc++", "-ldl"] if has_routes else []  # A route is C++.
        toolchain.run([*toolchain.linker(arch), "-o", output, *inputs, *flags], Path(folder))


def _has_routes(module: tvm_ffi.Module) -> bool:
    return module.kind == "static_library" or any(map(_has_routes, module.imports))
