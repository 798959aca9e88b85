"""The C and C++ libraries that the board server is built with."""

from pathlib import Path

from tvm_ext.native import toolchain
from tvm_ext.support.errors import Error

LOADERS = {"x86_64": "ld-linux-x86-64.so.2", "aarch64": "ld-linux-aarch64.so.1"}
_NEEDED = (
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "libstdc++.so.6",
)
# A driver on the board may load these. The parts of glibc share private symbols, so the board's
# own would not load beside our libc. Which of them exist depends on the release and architecture.
_REST_OF_GLIBC = (
    "libBrokenLocale.so.1",
    "libanl.so.1",
    "libmvec.so.1",
    "libnsl.so.1",
    "libnss_compat.so.2",
    "libnss_dns.so.2",
    "libnss_files.so.2",
    "libnss_hesiod.so.2",
    "libresolv.so.2",
    "librt.so.1",
    "libutil.so.1",
)


def system_libraries(arch: str) -> dict[str, Path]:
    """The compiler's own loader and C and C++ libraries, by the names that programs ask for."""
    needed = {name: _required(arch, name) for name in (LOADERS[arch], *_NEEDED)}
    return needed | {name: path for name in _REST_OF_GLIBC if (path := _located(arch, name))}


def loader(arch: str) -> Path:
    """The compiler's own loader."""
    return _required(arch, LOADERS[arch])


def _required(arch: str, name: str) -> Path:
    if path := _located(arch, name):
        return path
    raise Error(
        f"{toolchain.cxx(arch)} has no {name}.", "Use a compiler that targets the GNU C library."
    )


def _located(arch: str, name: str) -> Path | None:
    path = Path(toolchain.run([toolchain.cxx(arch), f"-print-file-name={name}"]).strip())
    return path.resolve() if path.is_absolute() else None
