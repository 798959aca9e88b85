"""Standalone libraries for tests: a model with some of everything, and ways to run one."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from onnx.helper import make_node

from support import onnx_models, references, small_model
from support.onnx_models import ints, normal
from tvm_ext import deploy
from tvm_ext.native import toolchain
from tvm_ext.native.build import SOURCES

HARNESSES = Path(__file__).parents[1] / "standalone"
QEMU_ARM = ("qemu-arm", "-L", "/usr/arm-linux-gnueabihf", "-cpu")
STRICT_C = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
#: The wide integers take the compiler's helpers on a 32-bit CPU.
FEED = {"image": normal(1, 16, 14, 13), "picks": ints(2, -1, 0, 6), "wide": ints(-(2**40) - 7, 99)}


def model():
    """A Winograd convolution, which has scratch for each task, other layers, and a guard."""
    nodes = [
        make_node("Conv", ["image", "w0"], ["conv"], pads=[1, 1, 1, 1]),
        make_node("Relu", ["conv"], ["features"]),
        make_node("Conv", ["features", "w1"], ["deep"], group=32, strides=[2, 2]),
        make_node("GlobalAveragePool", ["deep"], ["pooled"]),
        make_node("Flatten", ["pooled"], ["flat"]),
        make_node("Gemm", ["flat", "w2"], ["logits"]),
        make_node("Softmax", ["logits"], ["scores"]),
        make_node("Gather", ["scores", "picks"], ["picked"], axis=1),
        make_node("Div", ["wide", "odd"], ["quotient"]),
    ]
    weights = {"w0": normal(32, 16, 3, 3) / 8, "w1": normal(32, 1, 3, 3), "w2": normal(32, 7) / 8}
    weights["odd"] = ints(1001, -7)
    return onnx_models.model(nodes, FEED, ("features", "picked", "quotient"), weights)


@functools.cache
def expected():
    return references.onnx_runtime(model(), *FEED.values())


@functools.cache
def folder_for(target, **options):
    """The export of `model`, which tests must leave as it is."""
    folder = Path(tempfile.mkdtemp(dir=small_model.temporary_folder()))
    deploy.export_standalone(model(), folder, target=target, **options)
    return folder


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def llvm(name, *arguments, **options):
    return run(toolchain.llvm(name), *arguments, **options)


def macro(folder, name):
    return re.search(rf"#define NET_{name} (.*)", (folder / "net.h").read_text())[1]


def through_files(command, work, feed, like):
    """The outputs of `command`, which is given the inputs' and outputs' files, and its text."""
    names = [f"in{at}" for at in range(len(feed))] + [f"out{at}" for at in range(len(like))]
    for name, array in zip(names, feed, strict=False):
        array.tofile(work / name)
    for stale in work.glob("out*"):
        stale.unlink()
    text = run(*command(names), cwd=work)
    read = (np.fromfile(work / f"out{at}", each.dtype) for at, each in enumerate(like))
    return [array.reshape(each.shape) for array, each in zip(read, like, strict=True)], text


def check(command, work):
    """Assert that `command` gives the right answers of `model`, and return its text."""
    outputs, text = through_files(command, work, FEED.values(), expected())
    references.assert_match(outputs, expected(), references.WHOLE_MODEL)
    return text


def guarded(folder, work, compiler="gcc", *flags):
    """The program of guarded.c."""
    sources = [HARNESSES / "guarded.c", folder / "libnet.a"]
    run(compiler, f"-I{folder}", *sources, *flags, "-pthread", "-lm", "-o", work / "guarded")
    return work / "guarded"


_BOARD_SCRIPT = """
MEMORY {{ FLASH (rx) : ORIGIN = 0, LENGTH = {}K  RAM (rw) : ORIGIN = 0x20000000, LENGTH = {}K }}
SECTIONS {{
  .text : {{ KEEP(*(.vectors)) *(.text* .rodata*) }} > FLASH
  .bss : {{ *(.bss.stack) *(.bss*) }} > RAM
  /DISCARD/ : {{ *(.ARM.exidx*) }}
}}
"""


def bare(folder, work, arrays, *flags, board_kib=None):
    """The program of bare.c, with room for `arrays`. `board_kib` is its flash and its RAM."""
    room = sum(each.nbytes + 8 for each in arrays)
    sources = [HARNESSES / "bare.c", SOURCES / "armv7_helpers.c"]
    flags = [*flags, "-O1", "-ffreestanding", "-ffunction-sections", f"-DTENSOR_BYTES={room}"]
    llvm("clang", *flags, f"-I{folder}", "-c", *sources, cwd=work)
    link = ["--gc-sections", "bare.o", "armv7_helpers.o", folder / "libnet.a", "-o", "bare"]
    if board_kib:
        (work / "board.ld").write_text(_BOARD_SCRIPT.format(*board_kib))
        link += ["-T", "board.ld"]
    llvm("ld.lld", *link, cwd=work)
    return work / "bare"


def firmware(cpu, folder, work, arrays, board_kib=(512, 256)):
    """The command that runs bare.c on an emulated Cortex-M board."""
    flags = ["--target=thumbv7em-none-eabihf", f"-mcpu={cpu}"]
    llvm("clang", *flags, "-ffreestanding", "-Werror", "-fsyntax-only", folder / "example.c")
    program = bare(folder, work, arrays, *flags, board_kib=board_kib)
    machine = {"cortex-m4": "mps2-an386", "cortex-m7": "mps2-an500"}[cpu]
    quiet = ["-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"]
    return ["qemu-system-arm", "-M", machine, *quiet, "-semihosting", "-kernel", program]


def aligned(size, past=0):
    """Bytes that start `past` a multiple of 64."""
    room = np.full(size + 128, 0xFF, np.uint8)
    start = -room.ctypes.data % 64 + past
    return room[start : start + size]


def addresses(arrays):
    return (ctypes.c_void_p * len(arrays))(*(each.ctypes.data for each in arrays))


def call(folder, feed, like, name="net"):
    """The status and the outputs of the shared library, in this process."""
    library = ctypes.CDLL(str(folder / f"lib{name}.so"))
    workspace = aligned(library[f"{name}_workspace_bytes"](1))
    outputs = [aligned(x.nbytes, x.itemsize).view(x.dtype).reshape(x.shape) for x in like]
    arguments = addresses(list(feed)), addresses(outputs), ctypes.c_void_p(workspace.ctypes.data)
    return library[f"{name}_run"](*arguments), outputs
