"""TVM's headers and runtime libraries, for this machine's architecture or another."""

import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

from tvm_ext.native.cache import cached
from tvm_ext.support.errors import Error
from tvm_ext.support.versions import SUPPORTED

ARCHITECTURES = ("x86_64", "aarch64")
LIBRARIES = ("libtvm_ffi.so", "libtvm_runtime.so")
#: It needs NVIDIA's driver and CUDA 13, so it is loaded only for a model that uses it.
CUDA_LIBRARY = "libtvm_runtime_cuda.so"
LICENCES = {
    "tvm-LICENSE": "tvm/LICENSE",
    "tvm-NOTICE": "tvm/NOTICE",
    "libbacktrace-LICENSE": "tvm_ffi/3rdparty/libbacktrace/LICENSE",
}
_MEMBERS = {
    "libtvm_ffi.so": "tvm_ffi/lib/libtvm_ffi.so",
    "libtvm_runtime.so": "tvm/lib/libtvm_runtime.so",
    CUDA_LIBRARY: f"tvm/lib/{CUDA_LIBRARY}",
    **LICENCES,
}
_DOWNLOAD_SECONDS = 600


def include_folders() -> list[Path]:
    """TVM's headers, which are the same for every architecture."""
    return [_installed("tvm/include"), _installed("tvm_ffi/include")]


def installed_library(name: str) -> str:
    """The path of one of `LIBRARIES` that TVM's Python loads too."""
    return str(_installed(_MEMBERS[name]))


def runtime_folder(arch: str) -> Path:
    """A folder with the libraries and `LICENCES`. Another architecture's come from its wheels."""
    if arch not in ARCHITECTURES:
        raise Error(
            f"TVM publishes no runtime for {arch}.",
            "Use x86-64 or AArch64. On a 64-bit ARM board, install a 64-bit system.",
        )
    pins = [f"{name}=={version}" for name, version in SUPPORTED.items()]

    def fill(folder: Path) -> None:
        if sys.platform == "linux" and arch == platform.machine():
            for name, member in _MEMBERS.items():
                shutil.copy(_installed(member), folder / name)
        else:
            with tempfile.TemporaryDirectory(dir=folder) as wheels:
                _download(arch, pins, Path(wheels))
                _extract(Path(wheels), folder)

    return cached(f"runtime-{arch}", [*pins, *_MEMBERS], fill)


def _installed(member: str) -> Path:
    package, *rest = PurePosixPath(member).parts
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent.joinpath(*rest)


def _download(arch: str, pins: list[str], wheels: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-input", "--no-deps"]
    command += ["--disable-pip-version-check", "--only-binary=:all:", "--python-version=3.11"]
    command += [f"--platform=manylinux_2_28_{arch}", f"--dest={wheels}", *pins]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_DOWNLOAD_SECONDS)
        if done.returncode == 0:
            return
        reason = (done.stderr.strip().splitlines() or ["pip failed"])[-1]
    except subprocess.TimeoutExpired:
        reason = f"pip did not finish in {_DOWNLOAD_SECONDS} s"
    raise Error(
        f"Cannot download TVM's runtime for {arch}: {reason}",
        "This needs pip (python -m ensurepip) and, once, a package index. Offline, set "
        f"PIP_NO_INDEX=1 and PIP_FIND_LINKS to a folder with the {arch} wheels of "
        f"{' and '.join(pins)}.",
    )


def _extract(wheels: Path, folder: Path) -> None:
    missing = {member: name for name, member in _MEMBERS.items()}
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in missing.keys() & set(archive.namelist()):
                (folder / missing.pop(member)).write_bytes(archive.read(member))
    if missing:
        raise Error(
            f"TVM's wheels lack {', '.join(missing)}.", "Check which package index pip uses."
        )
