"""Finds and runs the compilers and linkers for an architecture."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tvm_ext.hardware import probe
from tvm_ext.support.errors import Error, MissingToolError

_PREFIXES = {"armv7": "arm-linux-gnueabihf"}


def _prefix(arch: str) -> str:
    """What the GNU tools for `arch` are called after; nothing for this machine's own."""
    if sys.platform == "linux" and arch == probe.host_arch():
        return ""
    return _PREFIXES.get(arch, f"{arch}-linux-gnu") + "-"


def _first(*names: str) -> str | None:
    return next(filter(None, map(shutil.which, names)), None)


def _install(tool: str, arch: str) -> str:
    package = f"{tool}-{_prefix(arch).replace('_', '-')}".rstrip("-")
    return f"Run: sudo apt-get install {package}"


def cxx(arch: str) -> str:
    """The C++ compiler. `TVM_EXT_CXX_AARCH64` and its like override it."""
    variable = f"TVM_EXT_CXX_{arch.upper()}"
    name = os.environ.get(variable) or f"{_prefix(arch)}g++"
    if found := _first(name):
        return found
    raise MissingToolError(
        f"Building for {arch} needs the C++ compiler {name}, which was not found.",
        f"{_install('g++', arch)} (or name another compiler in {variable}).",
    )


def cc(arch: str) -> str | None:
    """The C compiler, if there is one."""
    return _first(f"{prefix}gcc") if (prefix := _prefix(arch)) else _first("cc", "gcc", "clang")


def linker(arch: str) -> list[str]:
    """The start of a command that links a shared library, whose symbols bind within itself."""
    if compiler := cc(arch):
        return [compiler, "-shared", "-Wl,-Bsymbolic", "-Wl,--no-as-needed,-lm,--as-needed"]
    if bare := _first(f"{_prefix(arch)}ld", "ld.lld"):
        return [bare, "-shared", "-Bsymbolic"]
    raise MissingToolError(f"Saving a model for {arch} needs a linker.", _install("gcc", arch))


def llvm(name: str) -> str | None:
    """One of LLVM's programs, such as "clang". Debian adds the version to their names."""
    return _first(name, *(f"{name}-{version}" for version in range(30, 13, -1)))


def gnu(name: str, arch: str) -> str | None:
    """One of the GNU programs, such as "ar", for Linux on `arch`."""
    return _first(f"{_prefix(arch)}{name}")


def run(command: Sequence[str | Path], folder: Path | None = None, kind: str = "GCC 9") -> str:
    """What a tool prints. `kind` names the oldest release of its family that works."""
    remedy = f"It must be a working {kind} or later, with room in the temporary folder."
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=folder)
    except OSError as error:
        raise Error(f"Cannot run {command[0]}: {error.strerror}.", remedy) from error
    if done.returncode != 0:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        told = [line for line in lines if "error" in line.lower() and "collect2" not in line]
        raise Error(f"{command[0]} failed: {(told or lines)[0].strip()[:300]}", remedy)
    return done.stdout
