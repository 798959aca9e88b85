"""Links an executable into one shared library, and loads one."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm_ffi

from tvm_ext.hardware import probe
from tvm_ext.support import files
from tvm_ext.support.errors import Error, MissingToolError, gist

_CROSS_PREFIXES = {
    "x86_64": "x86_64-linux-gnu",
    "aarch64": "aarch64-linux-gnu",
    "armv7": "arm-linux-gnueabihf",
}


def save(executable: Any, arch: str, path: files.PathLike, objects: Sequence[bytes] = ()) -> None:
    """Link `executable`, and the code of further object files, into one shared library."""
    command = _linker(arch)
    module = executable if isinstance(executable, tvm_ffi.Module) else executable.mod

    def link(output: str, own: list[str]) -> None:
        _link(command, Path(output), own, objects, _has_objects(module), str(path))

    with files.atomic_path(path) as staged:
        executable.export_library(str(staged), fcompile=link)


def load_objects(objects: Sequence[bytes], routes: Sequence[Any], arch: str) -> Any:
    """A runtime module of the functions in these object files, which may call `routes`."""
    if not objects:
        return None
    with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
        library, own = Path(folder, "kernels.so"), [f"{folder}/{n}.o" for n in range(len(routes))]
        for route, path in zip(routes, own, strict=True):
            route.write_to_file(path)
        _link(_linker(arch), library, own, objects, bool(routes), "the kernels")
        return load_module(library)


def can_link(arch: str) -> bool:
    try:
        _linker(arch)
    except Error:
        return False
    return True


def _link(
    command: list[str],
    output: Path,
    paths: list[str],
    objects: Sequence[bytes],
    has_routes: bool,
    what: str,
) -> None:
    with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
        for number, code in enumerate(objects):
            Path(folder, f"{number}.o").write_bytes(code)
        more = [f"{folder}/{number}.o" for number in range(len(objects))]
        extra = ["-lstdc++", "-ldl"] if has_routes else []  # A library's route is C++.
        words = [*command, "-o", str(output), *paths, *more, *extra]
        result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        reason = (result.stderr.strip().splitlines() or ["no message"])[0]
        raise Error(f"Linking {what} failed: {reason}")


def _has_objects(module: Any) -> bool:
    return module.kind == "static_library" or any(map(_has_objects, module.imports))


def _linker(arch: str) -> list[str]:
    prefix = _CROSS_PREFIXES.get(arch, arch)
    native = arch == probe.host_arch()
    compilers = ["cc", "gcc", "clang"] if native else [f"{prefix}-gcc", f"{prefix}-g++"]
    for compiler in filter(None, map(shutil.which, compilers)):
        return [compiler, "-shared", "-Wl,--no-as-needed", "-lm", "-Wl,--as-needed"]
    for linker in filter(None, map(shutil.which, ["ld", "ld.lld"] if native else ["ld.lld"])):
        return [linker, "-shared"]
    package = "gcc" if native else f"gcc-{prefix.replace('_', '-')}"
    raise MissingToolError(
        f"Saving a model for {arch} needs a linker.", f"Run: apt install {package}"
    )


def load_module(path: files.PathLike) -> Any:
    """The runtime module of a saved model whose manifest has been checked."""
    # dlopen would hand back an earlier library of the same name, and TVM goes by the extension.
    # `tvm.runtime.load_module` would resolve the link.
    with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
        alias = Path(folder) / "model.so"
        alias.symlink_to(os.path.realpath(path))
        try:
            return tvm_ffi.load_module(str(alias))
        except (RuntimeError, ValueError) as error:
            raise Error(f"Cannot load {path}: {gist(error)}") from None
