"""The C and C++ libraries that the board server is built with."""

import subprocess
from pathlib import Path

from tvm_ext.native.toolchain import cxx
from tvm_ext.support.errors import Error

LOADERS = {"x86_64": "ld-linux-x86-64.so.2", "aarch64": "ld-linux-aarch64.so.1"}
_SYSTEM_LIBRARIES = (
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "libstdc++.so.6",
)


def system_libraries(arch: str) -> dict[str, Path]:
    """The compiler's own loader and C and C++ libraries, by the names that programs ask for."""
    return {name: _located(cxx(arch), name) for name in (LOADERS[arch], *_SYSTEM_LIBRARIES)}


def _located(program: str, name: str) -> Path:
    remedy = "Use a compiler that targets the GNU C library."
    try:
        done = subprocess.run([program, f"-print-file-name={name}"], capture_output=True, text=True)
    except OSError as error:
        raise Error(f"Cannot run {program}: {error.strerror}.", remedy) from error
    path = Path(done.stdout.strip())
    if not path.is_absolute():
        raise Error(f"{program} has no {name}.", remedy)
    return path.resolve()
