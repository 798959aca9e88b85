"""The vendor libraries that a target's `libs` can name, and where they are on this machine."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.support.errors import Error, notice, suggest

#: A strategy that is registered under this and a name applies where `libs` has that name.
KEY_PREFIX = "lib:"

Version = tuple[int, ...]


@dataclass(frozen=True)
class Library:
    """`files` are its sonames, the newest first. `route` is the source of our calls into it."""

    name: str
    title: str
    kind: str
    files: tuple[str, ...]
    route: str
    install: str
    version: Callable[[ctypes.CDLL], Version]
    oldest: Version = ()
    #: Where a wheel puts it, below a folder of `sys.path`.
    wheel_folder: str = ""
    #: False if our calls have only ever met a stand-in.
    proven: bool = True

    @property
    def variable(self) -> str:
        """The environment variable that names its file."""
        return f"TVM_EXT_{self.name.upper()}_LIBRARY"


@dataclass(frozen=True)
class Found:
    """A library that is loaded."""

    file: str
    version: Version


def _dnnl_version(library: ctypes.CDLL) -> Version:
    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int)
    return tuple(library.dnnl_version()[:3])


def _nvidia_version(function: str, library: ctypes.CDLL) -> Version:
    parts = [ctypes.c_int() for _ in range(3)]
    for position, part in enumerate(parts):
        library[function](position, ctypes.byref(part))
    return tuple(part.value for part in parts)


def _three_numbers(function: str, kind: type, library: ctypes.CDLL) -> Version:
    parts = [kind() for _ in range(3)]
    library[function](*map(ctypes.byref, parts))
    return tuple(part.value for part in parts)


def _unnumbered(function: str, library: ctypes.CDLL) -> Version:
    library[function]
    return ()


LIBRARIES = {
    library.name: library
    for library in (
        Library(
            name="cudnn",
            title="cuDNN",
            kind="cuda",
            files=("libcudnn.so.9", "libcudnn.so.8", "libcudnn.so.7"),
            route="cudnn",
            install="pip install nvidia-cudnn-cu13",
            version=functools.partial(_nvidia_version, "cudnnGetProperty"),
            oldest=(8,),
            wheel_folder="nvidia/cudnn/lib",
        ),
        Library(
            name="cublas",
            title="cuBLAS",
            kind="cuda",
            files=("libcublasLt.so.13", "libcublasLt.so.12"),
            route="cublas",
            install="pip install nvidia-cublas",
            version=functools.partial(_nvidia_version, "cublasLtGetProperty"),
            oldest=(12,),
            wheel_folder="nvidia/cu13/lib",
        ),
        Library(
            name="dnnl",
            title="oneDNN",
            kind="llvm",
            # Debian adds the minor version to the name.
            files=(
                "libdnnl.so.3",
                *(f"libdnnl.so.3.{minor}" for minor in range(30, -1, -1)),
                *("libdnnl.so.2", "libdnnl.so.1"),
            ),
            route="dnnl",
            install="pip install onednn-cpu-gomp",
            version=_dnnl_version,
            oldest=(3,),
        ),
        Library(
            name="miopen",
            title="MIOpen",
            kind="rocm",
            files=("libMIOpen.so.1", "/opt/rocm/lib/libMIOpen.so.1"),
            route="miopen",
            install="apt install miopen-hip, from AMD's ROCm repository",
            version=functools.partial(_three_numbers, "miopenGetVersion", ctypes.c_size_t),
            oldest=(2,),
            proven=False,
        ),
        Library(
            name="clblas",
            title="clBLAS",
            kind="opencl",
            files=("libclBLAS.so.2",),
            route="opencl_blas",
            install="apt install libclblast1, for its successor CLBlast",
            version=functools.partial(_three_numbers, "clblasGetVersion", ctypes.c_uint),
            oldest=(2,),
        ),
        Library(
            name="clblast",
            title="CLBlast",
            kind="opencl",
            files=("libclblast.so.1",),
            route="opencl_blas",
            install="apt install libclblast1",
            version=functools.partial(_unnumbered, "CLBlastSgemm"),
        ),
    )
}
_TARGETS = {"llvm": "host"}

#: The names that users' own strategies are registered under.
declared: set[str] = set()


def checked_names(libs: str | Iterable[str]) -> list[str]:
    """`libs` as a list of known names, each once."""
    given = libs.split(",") if isinstance(libs, str) else libs
    if not isinstance(given, Iterable):
        raise Error(f"libs is {libs!r}.", 'Give a list of names, such as ["dnnl"].')
    names = [name for name in (str(each).strip().lower() for each in given) if name]
    for name in names:
        if name not in LIBRARIES and name not in declared:
            raise Error(f"There is no library {name!r}.", suggest(name, {*LIBRARIES, *declared}))
    return list(dict.fromkeys(names))


def check_suits(name: str, kind: str) -> None:
    """Refuse a library for another kind of target."""
    if (library := LIBRARIES.get(name)) and library.kind != kind:
        others = " or ".join(each.name for each in LIBRARIES.values() if each.kind == kind)
        raise Error(
            f"{library.title} is not for a target of the kind {kind!r}.",
            f'Use it with the target "{_TARGETS.get(library.kind, library.kind)}"'
            + (f", or use {others} here." if others else "."),
        )


def require(name: str) -> str:
    """Load the library, and return its name: that of CLBlast if it stands in for clBLAS."""
    if name not in LIBRARIES:
        return name
    library = LIBRARIES[name]
    if name == "clblas" and not find(library) and find(LIBRARIES["clblast"]):
        notice("clBLAS is not installed, so CLBlast, its successor, takes its place.", once=True)
        return "clblast"
    found = find(library)
    remedy = f"Run: {library.install}. Or name its file in {library.variable}."
    if found is None:
        raise Error(f"{library.title} ({library.files[0]}) is not installed.", remedy)
    if found.version < library.oldest:
        numbers = (".".join(map(str, each)) for each in (found.version, library.oldest))
        raise Error("{} is {}, but {} or later is needed.".format(library.title, *numbers), remedy)
    return name


def find(library: Library) -> Found | None:
    """Load it into this process, where a route's own search by soname then finds it."""
    return _found(library, os.environ.get(library.variable, ""))


@functools.cache
def _found(library: Library, named: str) -> Found | None:
    folders = [Path(each, library.wheel_folder) for each in sys.path if library.wheel_folder]
    folders += [Path(sys.prefix, "lib"), Path.home() / ".local/lib"]
    beside = {
        file: [str(folder / file) for folder in folders if folder.is_absolute()]
        for file in library.files
    }
    candidates = [path for file in library.files for path in (*beside[file], file)]
    for file in [named] if named else candidates:
        try:
            return Found(file, library.version(ctypes.CDLL(file)))
        except (OSError, AttributeError) as error:
            if named:
                raise Error(
                    f"{library.variable} names no usable {library.title}: {error}.",
                    "Correct it, or unset it.",
                ) from None
    return None
