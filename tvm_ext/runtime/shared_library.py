"""Links an executable into one shared library, and loads one."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tvm_ffi

from tvm_ext.support import files
from tvm_ext.support.errors import Error, gist
from tvm_ext.targets import probe

_CROSS_PREFIXES = {
    "x86_64": "x86_64-linux-gnu",
    "aarch64": "aarch64-linux-gnu",
    "armv7": "arm-linux-gnueabihf",
}


def save(executable: Any, arch: str, path: files.PathLike) -> None:
    """Link `executable` into one shared library at `path`."""
    command = _linker(arch)
    module = executable if isinstance(executable, tvm_ffi.Module) else executable.mod
    # A library's route is C++.
    extra = ["-lstdc++", "-ldl"] if _has_objects(module) else []

    def link(output: str, objects: list[str]) -> None:
        words = [*command, "-o", output, *objects, *extra]
        result = subprocess.run(words, capture_output=True, text=True)
        if result.returncode:
            reason = (result.stderr.strip().splitlines() or ["no message"])[0]
            raise Error(f"Linking {path} failed: {reason}")

    with files.atomic_path(path) as staged:
        executable.export_library(str(staged), fcompile=link)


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
    raise Error(f"Saving a model for {arch} needs a linker.", f"Run: apt install {package}")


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
