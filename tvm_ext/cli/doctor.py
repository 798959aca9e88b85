"""`tvm-ext doctor`: what works on this machine, and the command that mends the rest."""

import importlib.util
import shutil
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import numpy as np
import tvm
import typer
from tvm import relax

from tvm_ext import api, targets
from tvm_ext.hardware import libraries, probe
from tvm_ext.runtime.model import Model, load
from tvm_ext.support.errors import Error
from tvm_ext.support.versions import SUPPORTED
from tvm_ext.targets import gpu_targets
from tvm_ext.targets import opencl_devices as opencl

#: What each optional part needs, and how to get it.
_PACKAGES = {
    "bench against ONNX Runtime": ("onnxruntime", "pip install onnxruntime"),
    "bench against LiteRT": ("ai_edge_litert", "pip install ai-edge-litert"),
    "pretrained ResNets": (
        "huggingface_hub safetensors",
        "pip install huggingface_hub safetensors",
    ),
    "PyTorch models": ("torch", "pip install torch"),
}
_PROGRAMS = {
    "boards and export for x86-64": ("g++", "apt install g++"),
    "AArch64 libraries": ("aarch64-linux-gnu-g++", "apt install g++-aarch64-linux-gnu"),
    "ARMv7 libraries": ("arm-linux-gnueabihf-gcc", "apt install gcc-arm-linux-gnueabihf"),
    "board ssh": ("ssh", "apt install openssh-client"),
    "board emulate": ("qemu-aarch64", "apt install qemu-user"),
}


def _small_model(target: str = "host") -> Model:
    """A 3x3 box filter."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((1, 1, 8, 8), "float32"))
    with builder.function("main", [x]):
        ones = relax.const(np.ones((1, 1, 3, 3), "float32"))
        builder.emit_func_output(relax.op.nn.conv2d(x, ones))
    return api.compile(builder.get(), target)


def _check(model: Model) -> None:
    (out,) = model.run(np.ones((1, 1, 8, 8), "float32"))
    if not np.allclose(out, 9):
        raise Error("A small convolution gave a wrong result.", "Please report this.")


def _compiles() -> str:
    _check(_small_model())
    return f"{tvm.runtime.num_threads()} threads on {len(probe.physical_cores())} physical cores"


def _saves() -> str:
    with tempfile.TemporaryDirectory() as folder:
        _small_model().save(path := Path(folder) / "model.so")
        _check(load(path))
    return "a small model ran again"


def _opencl() -> None:
    """OpenCL is optional, so nothing here fails the command."""
    try:
        first, *others = opencl.devices()
        _check(_small_model("opencl"))
    except Error as error:
        _line("missing", "OpenCL", str(error))
        return
    _line("ok", "OpenCL", f"device 0, {first}")
    for number, gpu in enumerate(others, 1):
        _line("", "", f"device {number}, {gpu}")


def _cuda() -> None:
    try:
        gpu = gpu_targets.local("cuda", 0)
        _check(_small_model("cuda"))
    except Error as error:
        _line("missing", "CUDA", str(error))
        return
    _line("ok", "CUDA", f"device 0, {gpu}")


def _library(library: libraries.Library) -> None:
    caveat = "" if library.proven else " Our calls have never run against the real library."
    try:
        if found := libraries.find(library):
            libraries.require(library.name)
    except Error as error:
        _line("missing", library.title, f"{error}{caveat}")
        return
    if found:
        version = ".".join(map(str, found.version))
        _line("ok", library.title, f"{version} {found.file}.{caveat}".strip())
    else:
        _line("missing", library.title, f"Run: {library.install}.{caveat}")


def _line(state: str, subject: str, detail: str = "") -> None:
    print(f"{state:<8} {subject:<29} {' '.join(detail.splitlines())}".rstrip())


def doctor() -> None:
    """Check what works on this machine, and say how to mend the rest."""
    _line("ok", "TVM", ", ".join(f"{name} {metadata.version(name)}" for name in SUPPORTED))
    essentials: dict[str, Callable[[], str]] = {
        "CPU": lambda: str(targets.hardware(targets.target("host"))),
        "compile and run": _compiles,
        "save and load": _saves,
    }
    failed = False
    for subject, check in essentials.items():
        try:
            _line("ok", subject, check())
        except Error as error:
            failed = True
            _line("FAILED", subject, str(error))
    _opencl()
    _cuda()
    for library in libraries.LIBRARIES.values():
        _library(library)
    for table, find in ((_PACKAGES, importlib.util.find_spec), (_PROGRAMS, shutil.which)):
        for subject, (needs, remedy) in table.items():
            found = all(map(find, needs.split()))
            _line("ok" if found else "missing", subject, "" if found else f"Run: {remedy}")
    if failed:
        raise typer.Exit(1)
