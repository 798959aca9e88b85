"""Compiles the sources in src/ against TVM's runtime."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tvm_ext.native.cache import cached
from tvm_ext.native.runtime import LIBRARIES, include_folders, runtime_folder
from tvm_ext.support.errors import Error

SOURCES = Path(__file__).parent / "src"


def compiler(arch: str) -> str:
    """The C++ compiler for Linux on `arch`. `TVM_EXT_CXX_AARCH64` and its like override it."""
    variable = f"TVM_EXT_CXX_{arch.upper()}"
    native = sys.platform == "linux" and arch == platform.machine()
    name = os.environ.get(variable) or ("g++" if native else f"{arch}-linux-gnu-g++")
    found = shutil.which(name)
    if found is None:
        package = "g++" if native else f"g++-{arch.replace('_', '-')}-linux-gnu"
        raise Error(
            f"Building for {arch} needs the C++ compiler {name}, which was not found.",
            f"Run: sudo apt-get install {package} (or name another compiler in {variable}).",
        )
    return found


def build(output: str, sources: Sequence[Path], arch: str, flags: Sequence[str] = ()) -> Path:
    """The program, or the library if `output` ends in .so, that `sources` give for `arch`.

    It looks for TVM's runtime libraries beside itself, and the cache has them there.
    """
    runtime = runtime_folder(arch)
    command = [compiler(arch), "-std=c++17", "-O2", "-s", "-fPIC", "-fvisibility=hidden"]
    if output.endswith(".so"):
        command += ["-shared", f"-Wl,-soname,{output}"]
    # Nothing names a symbol of libtvm_runtime: it registers its functions as it is loaded.
    link = ["-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed", "-ltvm_runtime", "-ltvm_ffi"]
    link += ["-Wl,--as-needed", "-ldl", *flags]

    def fill(folder: Path) -> None:
        search = [f"-isystem{include}" for include in include_folders()]
        search += [f"-I{SOURCES}", f"-L{runtime}"]
        _run([*command, *search, *map(str, sources), "-o", str(folder / output), *link])
        for name in LIBRARIES:
            (folder / name).symlink_to(Path("..", runtime.name, name))

    folders = {SOURCES, *(source.parent for source in sources)}
    headers = sorted(header for folder in folders for header in folder.glob("*.h"))
    texts = [path.read_bytes() for path in [*sources, *headers]]
    version = _run([command[0], "--version"])
    inputs: list[str | bytes] = [version, runtime.name, *command, *link, *texts]
    return cached(f"{Path(output).stem}-{arch}", inputs, fill) / output


def compile_object(source: Path, arch: str) -> Path:
    """The object file of `source`, to link into a model. It may use TVM's C interface alone."""
    command = [compiler(arch), "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-c"]
    output = f"{source.stem}.o"

    def fill(folder: Path) -> None:
        search = [f"-isystem{include}" for include in include_folders()]
        _run([*command, *search, str(source), "-o", str(folder / output)])

    texts = [path.read_bytes() for path in [source, *sorted(source.parent.glob("*.h"))]]
    inputs: list[str | bytes] = [_run([command[0], "--version"]), *command, *texts]
    return cached(f"{source.stem}-{arch}", inputs, fill) / output


def _run(command: list[str]) -> str:
    remedy = "It must be a working GCC 9 or later."
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Error(f"Cannot run {command[0]}: {error.strerror}.", remedy) from error
    if done.returncode != 0:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        first = next((line for line in lines if "error" in line), lines[-1])
        raise Error(f"{command[0]} failed: {first.strip()[:300]}", remedy)
    return done.stdout
