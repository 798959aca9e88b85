"""Finishes a list of calls as native code, which runs without TVM's virtual machine."""

from collections.abc import Iterator, Mapping

import tvm
from tvm import relax, tirx

from tvm_ext import targets
from tvm_ext.codegen import objects, shared_library
from tvm_ext.codegen.call_list import CallList
from tvm_ext.codegen.scheduled import Scheduled, blaming_tvm, with_manifest
from tvm_ext.native import pool
from tvm_ext.passes import routes, vm
from tvm_ext.runtime import calls
from tvm_ext.runtime.model import Run
from tvm_ext.support import files
from tvm_ext.support.relax_utils import static_shape, tensor_types

_SPREAD_ENTRY = "tvm_ext_calls_spread"


class Flat:
    """The kernels, and a C function that calls them in turn."""

    def __init__(self, scheduled: Scheduled, listed: CallList) -> None:
        self.manifest, self._target = scheduled.manifest, scheduled.target
        self._arch = targets.host_arch(self._target)
        main = scheduled.module["main"]
        self._input_types, self._result_type = [each.ty for each in main.params], main.ret_ty
        self._arena_bytes = listed.arena_bytes
        kernels = {name: objects.taking_pointers(func) for name, func in listed.kernels.items()}
        symbols = {name: objects.symbol(func, self._target) for name, func in kernels.items()}
        with blaming_tvm():
            code = objects.compiled(
                {symbols[name]: kernels[name] for name in kernels}, self._target
            )
        ends = len(main.params) + len(tensor_types(main.ret_ty))
        self._parts = {f"{number}.o": each for number, each in enumerate(code)}
        self._parts["calls.c"] = "\n".join([*_source(listed, symbols, ends), ""]).encode()
        self._weights = listed.joined_weights()

    def start(self, device: int | str | None) -> Run:
        library = shared_library.in_memory(self._parts, routes.modules(self._target), self._arch)
        return calls.Calls(library, self.manifest.signature, self._weights)

    def save(self, path: files.PathLike) -> None:
        data: shared_library.Parts = {
            calls.WEIGHTS: self._weights.data,
            pool.EMBEDDED: pool.library(self._arch) or b"",
        }
        parts = {**self._parts, **data, "data.s": objects.embedding(data).encode()}
        with blaming_tvm(), self._target:
            shell = with_manifest(vm.finish(self._shell(), self._target), self.manifest)
            executable = relax.build(shell, self._target, relax_pipeline=None)
        shared_library.save_model(executable, self._arch, path, parts)

    def _shell(self) -> tvm.IRModule:
        """A "main" that makes one call, for boards and for programs that use TVM's own loader."""
        arena = relax.TensorType([self._arena_bytes], "uint8")
        results = [*tensor_types(self._result_type), arena]
        buffers = [
            tirx.decl_buffer(static_shape(ty), str(ty.dtype), data_alignment=1, layout=None)
            for ty in (*self._input_types, *results)
        ]
        call = tirx.call_extern("int32", _SPREAD_ENTRY, *map(tirx.buffer_data, buffers))
        status = tirx.Var("status", "int32")
        failure = tirx.IfThenElse(status != 0, tirx.Evaluate(tirx.tvm_throw_last_error()), None)
        func = tirx.PrimFunc(buffers, tirx.SeqStmt([tirx.Bind(status, call), failure]))

        builder = relax.BlockBuilder()
        ports = zip(self.manifest.signature.inputs, self._input_types, strict=True)
        params = [relax.Var(port.name, ty) for port, ty in ports]
        with builder.function("main", params):
            made = builder.emit(relax.call_tir(builder.add_func(func, "calls"), params, results))
            fields = (made[at] for at in range(len(results) - 1))
            builder.emit_func_output(_nested(self._result_type, fields))
        return builder.get()


def _nested(ty: relax.Type, leaves: Iterator[relax.Expr]) -> relax.Expr:
    if isinstance(ty, relax.TupleType):
        return relax.Tuple([_nested(field, leaves) for field in ty.fields])
    return next(leaves)


def _source(listed: CallList, symbols: Mapping[str, str], ends: int) -> Iterator[str]:
    """Only numbers and hashes are written, so nothing from the model can become code."""
    for symbol, count in {symbols[x]: len(f.params) for x, f in listed.kernels.items()}.items():
        yield f"int {symbol}({', '.join(['char*'] * count) or 'void'});"
    yield f"const __SIZE_TYPE__ {calls.ARENA_BYTES} = {listed.arena_bytes};"
    yield f"int {calls.ENTRY}(char* const* ends, char* arena, char* weights) {{"
    yield from listed.statements(lambda x, at: f"if ({symbols[x]}({', '.join(at)})) return -1;")
    yield "  return 0;\n}"
    names = [f"end{position}" for position in range(ends)]
    yield f"extern char {calls.WEIGHTS}[] __attribute__((weak));"
    yield f"int {_SPREAD_ENTRY}({', '.join(f'char* {name}' for name in (*names, 'arena'))}) {{"
    yield f"  char* ends[] = {{{', '.join([*names, '0'])}}};"
    yield f"  return {calls.ENTRY}(ends, arena, {calls.WEIGHTS});\n}}"
