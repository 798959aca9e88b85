"""Mends the vector loads and stores in TVM's OpenCL code.

TVM writes `vload4` and `vstore4`, which promise only a scalar's alignment, so NVIDIA's compiler
makes four accesses of each. Where every vector of a kernel is provably aligned, those on its
buffers are rewritten in the generated source.
"""

import re
from collections.abc import Callable, Collection, Mapping

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hooks import opencl_halves, opencl_images, vector_selects
from tvm_ext.targets.options import Options

_HOOK = "tvm_callback_opencl_postproc"
_ACCESS = re.compile(r"\bv(load|store)(2|4|8|16)\(")


def build(
    stock_build: Callable[[tvm.IRModule, Target], tvm_ffi.Module],
    kernels: tvm.IRModule,
    target: Target,
) -> tvm_ffi.Module:
    """TVM's module for `kernels`. A user's own hook sees the rewritten source."""
    names = {var.name_hint for var, func in kernels.functions.items() if _is_aligned(func)}
    kernels = vector_selects.mended(kernels)
    in_words = opencl_halves.as_words(kernels)
    theirs = tvm_ffi.get_global_func(_HOOK, allow_missing=True)

    def hook(source: str, target: Target) -> str:
        source = rewritten(str(source), names)
        if Options.of(target).gpu and targets.gpu(target).family == "adreno":
            source = opencl_images.rewritten(source, has_halves=not in_words)
        source = opencl_halves.source_with_words(source) if in_words else source
        return theirs(source, target) if theirs else source

    tvm_ffi.register_global_func(_HOOK, hook, override=True)
    try:
        return stock_build(in_words or kernels, target)
    finally:
        if theirs:
            tvm_ffi.register_global_func(_HOOK, theirs, override=True)
        else:
            tvm_ffi.remove_global_func(_HOOK)


def _is_aligned(func: tirx.PrimFunc) -> bool:
    analyzer, proofs = tvm.sym.Analyzer(), []

    def note(access: tvm.ir.TensorLoad | tirx.BufferStore) -> None:
        index = access.indices[-1]
        if isinstance(index, tirx.Ramp):
            known = analyzer.modular_set(index.base)
            proofs.append(known.coeff % int(index.lanes) == 0 == known.base % int(index.lanes))

    tvm_ffi.structural_walk(func.body, [(tvm.ir.TensorLoad, note), (tirx.BufferStore, note)])
    return all(proofs)


def rewritten(source: str, aligned: Collection[str]) -> str:
    """`source`, with vector pointers in the kernels that are named in `aligned`."""
    lines, buffers = [], dict[str, str]()
    for line in source.split("\n"):
        if heading := opencl_images.HEADING.match(line):
            found = re.findall(r"__global (float|half)\* (?:restrict )?(\w+)", heading[2])
            buffers = {name: kind for kind, name in found if heading[1] in aligned}
        lines.append(_line(line, buffers) if buffers else line)
    return "\n".join(lines)


def _line(line: str, buffers: Mapping[str, str]) -> str:
    # From the right, so that the places of the accesses still to come do not move.
    for access in reversed(list(_ACCESS.finditer(line))):
        depth, cuts = 0, [access.end() - 1]
        for mark in re.compile(r"[(),]").finditer(line, access.end()):
            depth += {"(": 1, ")": -1, ",": 0}[mark[0]]
            if depth < 0 or (depth == 0 and mark[0] == ","):
                cuts.append(mark.start())
            if depth < 0:
                break
        offset, address = line[cuts[-3] + 1 : cuts[-2]], line[cuts[-2] + 1 : cuts[-1]].strip()
        if offset.strip() == "0" and (kind := buffers.get(address.partition(" + ")[0])):
            new = f"(*(__global {kind}{access[2]}*)({address}))"
            if access[1] == "store":
                new += f" = {line[access.end() : cuts[1]]}"
            line = line[: access.start()] + new + line[cuts[-1] + 1 :]
    return line
