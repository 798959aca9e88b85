"""Finishes a list of calls as native code, which runs without TVM's virtual machine."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import tvm
from tvm import relax, tirx

from tvm_ext import targets
from tvm_ext.codegen import objects, shared_library
from tvm_ext.codegen.call_list import CallList
from tvm_ext.codegen.plan import Plan
from tvm_ext.codegen.scheduled import Scheduled, blaming_tvm, with_manifest
from tvm_ext.codegen.stored_weights import StoredWeights
from tvm_ext.hardware.cpus import ALIGNMENT
from tvm_ext.kernels.lowering.tir import substitute
from tvm_ext.native import pool
from tvm_ext.passes import routes, vm
from tvm_ext.runtime import calls
from tvm_ext.runtime.model import Run
from tvm_ext.support import files, size_rules
from tvm_ext.support.relax_utils import tensor_types

_SPREAD_ENTRY = "tvm_ext_calls_spread"


class Flat:
    """The kernels, and a C function that calls them in turn."""

    def __init__(self, scheduled: Scheduled, listed: CallList) -> None:
        self.manifest, self._target = scheduled.manifest, scheduled.target
        self._arch = targets.host_arch(self._target)
        main = scheduled.module["main"]
        self._input_types, self._result_type = [each.ty for each in main.params], main.ret_ty
        self._arena_bytes, self._rules = listed.arena_bytes, scheduled.rules
        kernels = {name: objects.taking_pointers(func) for name, func in listed.kernels.items()}
        symbols = {name: objects.symbol(func, self._target) for name, func in kernels.items()}
        with blaming_tvm():
            code = objects.compiled(
                {symbols[name]: kernels[name] for name in kernels}, self._target
            )
        ends = len(main.params) + len(tensor_types(main.ret_ty))
        self._parts = {f"{number}.o": each for number, each in enumerate(code)}
        if self._rules:
            self.manifest = replace(self.manifest, target=self.manifest.target | {calls.PLAN: True})
        self._weights = listed.joined_weights()
        self._stored = StoredWeights(listed, self._weights, scheduled.sources)

        def source(made: CallList, before: Iterable[str] = (), check: str = "") -> bytes:
            if self._rules:
                plan = Plan(self._rules, made, scheduled.output_shapes)
                lines = _open_source(made, symbols, ends, plan, self._rules, check)
            else:
                lines = _source(made, symbols, ends, check)
            return "\n".join([*_declarations(made, symbols), *before, *lines, ""]).encode()

        self._parts["calls.c"] = source(listed)
        stored = self._stored
        self._saved_source = source(stored.relocated(listed), stored.source(), stored.check)

    def start(self, device: int | str | None) -> Run:
        library = shared_library.in_memory(self._parts, routes.modules(self._target), self._arch)
        return calls.Calls(library, self.manifest.signature, self._weights)

    def save(self, path: files.PathLike) -> None:
        data: shared_library.Parts = {
            calls.WEIGHTS: self._stored.data().data,
            pool.EMBEDDED: pool.library(self._arch) or b"",
        }
        parts = {**self._parts, **data, "data.s": objects.embedding(data).encode()}
        parts["calls.c"] = self._saved_source
        with blaming_tvm(), self._target, size_rules.within(self._rules):
            shell = with_manifest(vm.finish(self._shell(), self._target), self.manifest)
            executable = relax.build(shell, self._target, relax_pipeline=None)
        shared_library.save_model(executable, self._arch, path, parts)

    def _shell(self) -> tvm.IRModule:
        """A "main" that makes one call, for boards and for programs that use TVM's own loader."""
        # With open sizes that call finds its own arena.
        arena = relax.TensorType([1 if self._rules else self._arena_bytes], "uint8")
        results = [*tensor_types(self._result_type), arena]
        numbers = list(self._rules.variables["int64"].values()) if self._rules else []
        own = {each: tirx.Var(each.name, "int64") for each in numbers}
        buffers = [
            tirx.decl_buffer(
                [substitute(size, own) for size in ty.shape.values],
                str(ty.dtype),
                data_alignment=1,
                layout=None,
            )
            for ty in (*self._input_types, *results)
        ]
        addresses = map(tirx.buffer_data, buffers)
        call = tirx.call_extern("int32", _SPREAD_ENTRY, *addresses, *own.values())
        status = tirx.Var("status", "int32")
        failure = tirx.IfThenElse(status != 0, tirx.Evaluate(tirx.tvm_throw_last_error()), None)
        count = len(self._input_types)
        taken = [*buffers[:count], *own.values(), *buffers[count:]]
        func = tirx.PrimFunc(taken, tirx.SeqStmt([tirx.Bind(status, call), failure]))

        builder = relax.BlockBuilder()
        ports = zip(self.manifest.signature.inputs, self._input_types, strict=True)
        params = [relax.Var(port.name, ty) for port, ty in ports]
        with builder.function("main", params):
            callee = builder.add_func(func, "calls")
            made = builder.emit(relax.call_tir(callee, [*params, *numbers], results))
            fields = (made[at] for at in range(len(results) - 1))
            builder.emit_func_output(_nested(self._result_type, fields))
        return builder.get()


def _nested(ty: relax.Type, leaves: Iterator[relax.Expr]) -> relax.Expr:
    if isinstance(ty, relax.TupleType):
        return relax.Tuple([_nested(field, leaves) for field in ty.fields])
    return next(leaves)


def _declarations(listed: CallList, symbols: Mapping[str, str]) -> Iterator[str]:
    """Only numbers and hashes are written, so nothing from the model can become code."""
    for symbol, func in {symbols[name]: func for name, func in listed.kernels.items()}.items():
        yield f"int {symbol}({', '.join(objects.parameter_types(func)) or 'void'});"
    yield f"extern char {calls.WEIGHTS}[] __attribute__((weak));"


def _calling(symbols: Mapping[str, str]) -> Callable[[str, list[str]], str]:
    return lambda name, arguments: f"if ({symbols[name]}({', '.join(arguments)})) return -1;"


def _spread_entry(ends: int, numbers: Sequence[str] = ()) -> str:
    """Its start, which gathers the ends."""
    names = [f"end{position}" for position in range(ends)]
    params = [f"char* {name}" for name in (*names, "arena")] + [f"long long {x}" for x in numbers]
    gathered = ", ".join([*names, "0"])
    return f"int {_SPREAD_ENTRY}({', '.join(params)}) {{\n  char* ends[] = {{{gathered}}};"


def _source(listed: CallList, symbols: Mapping[str, str], ends: int, check: str) -> Iterator[str]:
    yield f"const __SIZE_TYPE__ {calls.ARENA_BYTES} = {listed.arena_bytes};"
    yield f"int {calls.ENTRY}(char* const* ends, char* arena, char* weights) {{\n{check}"
    yield from listed.statements(_calling(symbols))
    yield "  return 0;\n}"
    yield _spread_entry(ends)
    yield f"  return {calls.ENTRY}(ends, arena, {calls.WEIGHTS});\n}}"


def _open_source(
    listed: CallList,
    symbols: Mapping[str, str],
    ends: int,
    plan: Plan,
    rules: size_rules.Rules,
    check: str,
) -> Iterator[str]:
    params = "char* const* ends, char* arena, char* weights, const long long* plan"
    yield f"int {calls.OPEN_ENTRY}({params}) {{\n{check}"
    yield from listed.statements(_calling(symbols), plan.number)
    yield "  return 0;\n}"
    yield from plan.exported()
    numbers = [f"size{at}" for at in range(len(rules.names))]
    yield "void TVMFFIErrorSetRaisedFromCStr(const char*, const char*);"
    yield "void* aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__);\nvoid free(void*);"
    yield _spread_entry(ends, numbers)
    yield f"""\
  long long sizes[] = {{{", ".join(numbers)}}}, plan[{plan.length}];
  if ({calls.PLAN}(sizes, plan) || !(arena = aligned_alloc({ALIGNMENT}, plan[0] + {ALIGNMENT}))) {{
    TVMFFIErrorSetRaisedFromCStr("ValueError", "the model or the memory does not take these sizes");
    return -1;
  }}
  int status = {calls.OPEN_ENTRY}(ends, arena, {calls.WEIGHTS}, plan);
  free(arena);
  return status;
}}"""
