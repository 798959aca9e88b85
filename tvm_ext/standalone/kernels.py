"""Compiles a kernel into an object file that needs nothing, and tells what memory it takes."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.codegen import objects
from tvm_ext.codegen.call_list import NeedsVmError
from tvm_ext.hardware import probe
from tvm_ext.standalone import llvm_ir, lowering, vmla
from tvm_ext.support import workers
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import Size


class Kernel(NamedTuple):
    symbol: str
    #: As `lowering.Lowered` has them.
    scratch_bytes: Size
    share_bytes: Size
    stack_bytes: int
    code: bytes


def compiled(funcs: Mapping[str, tirx.PrimFunc], target: Target, prefix: str) -> dict[str, Kernel]:
    """The kernel for each function's name. Their symbols begin with `prefix`."""
    symbols = {
        name: f"{prefix}_{objects.symbol(func.with_attr('edits', _edits()), target)}"
        for name, func in funcs.items()
    }
    names = {symbol: name for name, symbol in symbols.items()}

    def compile_all(missing: list[str]) -> Iterator[tuple[str, bytes]]:
        # LLVM tells a frame's size only on standard error, so each kernel has a process.
        jobs = [functools.partial(_entry, each, funcs[names[each]], target) for each in missing]
        for at, entry, _ in workers.run_all(jobs, len(probe.physical_cores()), timeout=0):
            name = names[missing[at]]
            if isinstance(entry, workers.Died):
                raise Error(f"TVM could not compile the kernel {name}: {entry.reason}")
            if entry is None:
                raise NeedsVmError(name, "calls TVM's runtime")
            yield missing[at], entry

    entries = dict(zip(names, objects.through_cache(list(names), compile_all), strict=True))
    return {
        name: _unpacked(symbol, entries[symbol], funcs[name]) for name, symbol in symbols.items()
    }


@functools.cache
def _edits() -> str:
    """A hash of the code that changes a kernel after its function, so part of the cache's key."""
    paths = (lowering.__file__, llvm_ir.__file__, vmla.__file__, __file__)
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in paths)).hexdigest()


def _unpacked(symbol: str, entry: bytes, func: tirx.PrimFunc) -> Kernel:
    """An entry of the cache begins with a line of the three sizes."""
    line, _, code = entry.partition(b"\n")
    scratch, share, stack = map(lowering.numbers_of(func).parsed, line.decode().split())
    return Kernel(symbol, scratch, share, stack, code)


def _entry(symbol: str, func: tirx.PrimFunc, target: Target) -> bytes | None:
    """For a worker, whose standard error it takes. None if the kernel cannot stand alone."""
    with target, tempfile.TemporaryDirectory(prefix="tvm_ext-") as name:
        lowered = lowering.lower(symbol, func, target)
        built = tvm.get_global_func("target.build.llvm")(lowered.module, target)
        text = llvm_ir.freestanding(built.inspect_source("ll"))
        if llvm_ir.calls_runtime(text):
            return None
        if targets.host_arch(target) == "armv7" and "neon" in targets.required_features(target):
            text = vmla.selected(text)
        source, output, log = (Path(name, f"kernel.{kind}") for kind in ("ll", "o", "log"))
        source.write_text(text)
        with log.open("wb") as file:
            os.dup2(file.fileno(), 2)
        tvm.runtime.load_module(str(source)).write_to_file(str(output))
        stack = llvm_ir.stack_bytes(log.read_text())
        line = f"{lowered.scratch_bytes} {lowered.share_bytes} {stack}\n"
        return line.encode() + output.read_bytes()
