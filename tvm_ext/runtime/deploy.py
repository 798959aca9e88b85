"""Exports a model as a folder that a C program can use without Python."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm_ext.hardware.systems import System, system_of, triple_of
from tvm_ext.native import opencl
from tvm_ext.native.build import SOURCES, build
from tvm_ext.native.runtime import ARCHITECTURES, CUDA_LIBRARY, LIBRARIES, LICENCES, runtime_folder
from tvm_ext.runtime import calls
from tvm_ext.runtime.saved import Manifest, read_manifest
from tvm_ext.support.errors import Error
from tvm_ext.support.files import PathLike
from tvm_ext.support.versions import SUPPORTED

if TYPE_CHECKING:
    from tvm_ext.runtime.model import Model

STANDALONE_REMEDY = (
    "For a CPU, make a library that needs no runtime: tvm-ext export MODEL --standalone, or "
    "tvm_ext.deploy.export_standalone."
)

_MAKEFILE = """\
# Builds the example. The program finds lib/ beside itself, wherever this folder is copied.
ifeq ($(origin CC),default)
ifneq ($(shell uname -m),{arch})
CC = {arch}-linux-gnu-gcc
endif
endif
CFLAGS ?= -O2 -Wall

example: example.c include/tvm_ext.h
\t$(CC) $(CFLAGS) -Iinclude $< -o $@ -Llib -ltvm_ext -Wl,-rpath,'$$ORIGIN/lib' -Wl,-rpath-link,lib
"""

_README = """\
# A compiled model for Linux on {arch}

    make                  # builds example.c
    ./example model.so    # lists the inputs and outputs

`include/tvm_ext.h` documents the interface. Ship `model.so` and `lib/` with your program.
`libtvm_runtime*.so` and `libtvm_ffi.so` are Apache TVM's; their licences are in `licenses/`.
"""


def export(model: "Model | PathLike", folder: PathLike) -> None:
    """Write a compiled or saved model, the C interface, its libraries and an example to `folder`.

    The folder must be new or empty. It appears whole or not at all.
    """
    with new_folder(folder) as staged:
        if hasattr(model, "save"):
            model.save(staged / "model.so")
            manifest = read_manifest(staged / "model.so")
        else:
            manifest = read_manifest(model)
            shutil.copyfile(model, staged / "model.so")
        check_served(manifest.target["tvm"], manifest.arch)
        is_planned = manifest.target.get(calls.PLAN)
        for tensor in (*manifest.signature.inputs, *manifest.signature.outputs):
            if not tensor.is_fixed and not is_planned:
                raise Error(
                    f"The C interface plans memory ahead, but the shape of {tensor.name} can vary.",
                    "Compile the model with fixed --input-shapes.",
                )
        for name, source in _support_files(manifest).items():
            (staged / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, staged / name)
        (staged / "Makefile").write_text(_MAKEFILE.format(arch=manifest.arch))
        (staged / "README.md").write_text(_README.format(arch=manifest.arch))


def check_destination(folder: PathLike) -> None:
    """Fail now, before long work, if `export` could not write to `folder`."""
    with _staging(Path(folder)):
        pass


def check_served(target: Mapping[str, Any], arch: str) -> None:
    """Refuse a target, given as its JSON, on which TVM's libraries would not load."""
    system = system_of(triple_of(target))
    if system is not System.LINUX or arch not in ARCHITECTURES:
        raise Error(
            f"TVM publishes no runtime for {arch if system is System.LINUX else system}, only for "
            "x86-64 and AArch64 Linux with glibc.",
            STANDALONE_REMEDY,
        )
    if (kind := target["kind"]) not in ("llvm", "opencl", "cuda"):
        raise Error(f"The C interface has no {kind} runtime.", "Compile for a CPU, OpenCL or CUDA.")


def _support_files(manifest: Manifest) -> dict[str, Path]:
    arch, runtime = manifest.arch, runtime_folder(manifest.arch)
    sources = [SOURCES / "model_api.cc", SOURCES / "pool.c"]
    # The pool's threads run its code, so it must never be unloaded.
    flags = [f'-DTVM_EXT_TVM_VERSION="{SUPPORTED["apache-tvm"]}"', "-pthread", "-Wl,-z,nodelete"]
    # OpenCL's runtime also has the copies between any GPU and the host.
    has_copies = manifest.on_gpu and any(layer["device"] == "host" for layer in manifest.layers)
    needs_opencl = manifest.kind == "opencl" or has_copies
    libraries = [*LIBRARIES, *([CUDA_LIBRARY] if manifest.kind == "cuda" else [])]
    return {
        "example.c": SOURCES / "example.c",
        "include/tvm_ext.h": SOURCES / "tvm_ext.h",
        "lib/libtvm_ext.so": build("libtvm_ext.so", sources, arch, flags),
        **({f"lib/{opencl.LIBRARY}": opencl.library(arch)} if needs_opencl else {}),
        **{f"lib/{name}": runtime / name for name in libraries},
        **{f"licenses/{name}": runtime / name for name in LICENCES},
    }


@contextlib.contextmanager
def new_folder(folder: PathLike) -> Iterator[Path]:
    """A folder to fill, which becomes `folder` only if the block finishes."""
    with _staging(Path(folder)) as staging:
        staged = staging / "new"
        staged.mkdir()
        yield staged
        staged.rename(Path(folder).resolve())


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    try:
        # An earlier export may hold the user's own program by now, so nothing is replaced.
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Error(
                f"{folder} already exists and is not an empty folder.",
                "Name a new folder. To update an export, replace its model.so, or its header and "
                "libraries.",
            )
        if folder.resolve() == Path.cwd():
            raise Error("Cannot export over the current folder.", "Name a new folder inside it.")
        with tempfile.TemporaryDirectory(prefix=".tvm_ext-", dir=folder.resolve().parent) as name:
            yield Path(name)
    except OSError as error:
        raise Error(
            f"Cannot write {folder}: {error.strerror or error}.",
            "Name a new folder in one that exists and that you may write to.",
        ) from error
