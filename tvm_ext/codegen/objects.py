"""Compiles kernels apart: on all cores, and only those that the cache lacks."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
from tvm import tirx
from tvm.ir.transform import Pass, PassContext
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.codegen import shares
from tvm_ext.hardware import probe
from tvm_ext.hardware.cpus import ALIGNMENT
from tvm_ext.hardware.systems import System
from tvm_ext.kernels.lowering import neon
from tvm_ext.kernels.lowering.open_loops import NEEDLESS
from tvm_ext.native import kernel_cache
from tvm_ext.support import progress
from tvm_ext.support.versions import SUPPORTED

#: None of TVM's own, so its passes leave the function's arguments as they are.
_PLAIN_C = 3
#: The name of the TIR pipeline for such functions.
PIPELINE = __name__
#: Raise it when that pipeline changes, so that the cache does not answer with older code.
_REVISION = 2
_READ_ONLY = {
    System.WINDOWS: '.section .rdata,"dr"',
    System.MACOS: ".section __TEXT,__const",
    System.WASM: '.section .rodata.weights,"",@',
}


def taking_pointers(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """`func` as a C function of its tensors' addresses and then its sizes. 0 means success."""
    buffers = list(filter(tirx.is_buffer_var, func.params))
    pointers = [tirx.Var(each.name, tirx.buffer_data_pointer_type(each)) for each in buffers]
    pairs = list(zip(buffers, pointers, strict=True))
    offsets = [each.ty.elem_offset for each in buffers]
    start = [tirx.Bind(x, tirx.const(0, x.ty.dtype)) for x in offsets if isinstance(x, tirx.Var)]
    start += [tirx.DeclBuffer(buffer, data=at) for buffer, at in pairs]
    body = tirx.SeqStmt([*start, func.body])
    for buffer, at in pairs:
        body = _noting(at, "storage_alignment", buffer.ty.data_alignment, body)
    body = tirx.SeqStmt([body, tirx.Return(tirx.const(0, "int32"))])
    numbers = [each for each in func.params if not tirx.is_buffer_var(each)]
    plain = tirx.PrimFunc(pointers + numbers, body, tvm.ir.PrimType("int32"), attrs=func.attrs)
    return plain.with_attr("calling_conv", _PLAIN_C)


def parameter_types(func: tirx.PrimFunc) -> list[str]:
    """In C, those of `taking_pointers(func)`."""
    numbers = [str(each.ty.dtype) for each in func.params if not tirx.is_buffer_var(each)]
    types = [{"int32": "int", "int64": "long long"}[each] for each in numbers]
    return ["char*"] * (len(func.params) - len(numbers)) + types


def _noting(node: tirx.Var | str, key: str, value: int, body: tirx.Stmt) -> tirx.Stmt:
    return tirx.AttrStmt(node, key, tirx.const(int(value), "int32"), body)


@tirx.transform.prim_func_pass(opt_level=0)
def _name_the_device(
    func: tirx.PrimFunc, _mod: tvm.IRModule, _context: PassContext
) -> tirx.PrimFunc:
    """Scratch memory needs one. It comes last, since TVM's passes move allocations to the top."""
    if func.attrs.get("calling_conv") != _PLAIN_C:
        return func
    body = _noting("default", "device_id", 0, func.body)
    # As a module's entry it would get a second copy, under TVM's name for that.
    func = func.without_attr("tirx.is_entry_func")
    return func.with_body(_noting("default", "device_type", tvm.cpu().dlpack_device_type(), body))


def _pipeline() -> tuple[Pass, ...]:
    lowering, *finishing = tirx.get_tir_pipeline("default")
    steps = [lowering, neon.finish, _name_the_device, shares.even_out]
    return tvm.transform.Sequential(steps), *finishing


tirx.register_tir_pipeline(PIPELINE, _pipeline)


def symbol(func: tirx.PrimFunc, target: Target) -> str:
    """A name that only the same code, for the same target and compiler, has."""
    context = json.dumps([targets.as_json(target), SUPPORTED, _REVISION], sort_keys=True)
    text = context + tvm.ir.save_json(func.without_attr("global_symbol"))
    return f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def compiled(kernels: Mapping[str, tirx.PrimFunc], target: Target) -> list[bytes]:
    """An object file for each of the kernels, which are given by their symbols."""

    def compile_one(name: str) -> bytes:
        mod = tvm.IRModule({name: kernels[name].with_attr("global_symbol", name)})
        needless = str(kernels[name].attrs.get(NEEDLESS, "")).split()
        context = PassContext(disabled_pass=needless) if needless else contextlib.nullcontext()
        with target, context, tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
            tirx.build(mod, target, PIPELINE).write_to_file(path := f"{folder}/kernel.o")
            return Path(path).read_bytes()

    def compile_all(names: list[str]) -> Iterator[tuple[str, bytes]]:
        # TVM's passes and LLVM run without Python's lock, so threads fill the cores.
        pool = ThreadPoolExecutor(len(probe.physical_cores()))
        try:
            yield from zip(names, pool.map(compile_one, names), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    return through_cache(list(kernels), compile_all)


def through_cache(
    names: Sequence[str], compile_all: Callable[[list[str]], Iterable[tuple[str, bytes]]]
) -> list[bytes]:
    """What the cache has for each name. `compile_all` makes the others, in any order."""
    found = {name: code for name in names if (code := kernel_cache.get(name))}
    progress.report("Compiling kernels", len(found), len(names))
    for name, code in compile_all([name for name in names if name not in found]):
        kernel_cache.put(name, code)
        found[name] = code
        progress.report("Compiling kernels", len(found), len(names))
    return [found[name] for name in names]


def embedding(names: Iterable[str], system: System = System.LINUX, hidden: bool = False) -> str:
    """Assembly for read-only data, from the files that have the symbols' names."""
    lines = [_READ_ONLY.get(system, '.section .note.GNU-stack,"",%progbits\n.section .rodata')]
    for name in names:
        label = f"_{name}" if system is System.MACOS else name
        lines += [f".balign {ALIGNMENT}", f".globl {label}", f'{label}: .incbin "{name}"']
        if system is System.WASM:
            lines.append(f".size {label}, . - {label}")
        if not hidden:
            lines += [f".globl {label}_end", f"{label}_end:"]
        elif system is not System.WINDOWS:
            lines.append(f".{'private_extern' if system is System.MACOS else 'hidden'} {label}")
    return "\n".join([*lines, ""])
