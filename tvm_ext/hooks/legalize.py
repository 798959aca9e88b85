"""Has `LegalizeOps` and `FuseTIR` note on each PrimFunc what it came from; see `origin`.

Both are patched where their Python wrappers enter C++, which also covers a name that was imported
before `tvm_ext`. The operators in `ops.legalizers` get those definitions.
"""

import contextlib
from collections.abc import Callable, Mapping

import tvm
from tvm import relax, tirx
from tvm.ir.transform import Pass, PassContext
from tvm.relax.transform import _ffi_api

from tvm_ext._tvm import patching
from tvm_ext.ops import origin
from tvm_ext.ops.legalizers import LEGALIZERS, Legalizer
from tvm_ext.support.relax_utils import bindings, op_name


def install() -> None:
    """Patch the two passes."""
    patching.wrap(_ffi_api, "LegalizeOps", _legalize_ops)
    patching.wrap(_ffi_api, "FuseTIR", _fuse_tir)


def _legalize_ops(
    stock: Callable[..., Pass], custom: Mapping[str, Legalizer] | None, *options: object
) -> Pass:
    def transform(mod: tvm.IRModule, _context: PassContext) -> tvm.IRModule:
        notes: dict[str, dict[str, object]] = {}

        def recording(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
            ours = LEGALIZERS.get(call.op.name)
            result = ours(builder, call) if ours else None
            if result is None:
                result = call.op.get_attr("FLegalize")(builder, call)
            if op_name(result) == "relax.call_tir":
                with contextlib.suppress(origin.UnrecordableError):
                    notes[result.args[0].name_hint] = _note_of_call(call, result)
            return result

        used = {op_name(each.value) for func in mod.functions.values() for each in bindings(func)}
        legal = [name for name in used if name and tvm.ir.Op.get(name).get_attr("FLegalize")]
        legalizers = dict.fromkeys(legal, recording) | dict(custom or {})
        return _with_notes(stock(legalizers, *options)(mod), notes)

    return tvm.transform.module_pass(transform, opt_level=0, name="LegalizeOps")


def _position_in(known: list[relax.Expr]) -> Callable[[relax.Expr], int | None]:
    return lambda expr: next((at for at, each in enumerate(known) if each.same_as(expr)), None)


def _note_of_call(call: relax.Call, legalized: relax.Call) -> dict[str, object]:
    inputs = list(legalized.args[1].fields)
    # `add(x, x)` and `add(x, y)` share a PrimFunc, so each use must claim an input of its own.
    unclaimed: list[relax.Expr | None] = list(inputs)

    def claim(expr: relax.Expr) -> int | None:
        for at, each in enumerate(unclaimed):
            if each is not None and each.same_as(expr):
                unclaimed[at] = None
                return at
        return None

    step = origin.encode_call(call, claim)
    if any(each is not None for each in unclaimed):
        raise origin.UnrecordableError
    return {"steps": [step], "results": [len(inputs)]}


def _fuse_tir(stock: Callable[[], Pass]) -> Pass:
    def transform(mod: tvm.IRModule, _context: PassContext) -> tvm.IRModule:
        notes = {}
        for var, func in mod.functions.items():
            if isinstance(func, relax.Function) and "Primitive" in func.attrs:
                with contextlib.suppress(origin.UnrecordableError):
                    notes[var.name_hint] = _note_of_group(mod, func)
        return _with_notes(stock()(mod), notes)

    return tvm.transform.module_pass(transform, opt_level=0, name="FuseTIR")


def _note_of_group(mod: tvm.IRModule, group: relax.Function) -> dict[str, object]:
    """The notes of a group's members, joined."""
    if not all(isinstance(param.ty, relax.TensorType) for param in group.params):
        raise origin.UnrecordableError
    known, steps = list(group.params), []
    position = _position_in(known)
    meaning: dict[relax.Var, relax.Expr | list[relax.Expr]] = {}

    def emit(call: relax.Call) -> relax.Var:
        steps.append(origin.encode_call(call, position))
        known.append(relax.Var("step"))
        return known[-1]

    def resolve(expr: relax.Expr) -> relax.Expr | list[relax.Expr]:
        if isinstance(expr, relax.Tuple):
            return [resolve(field) for field in expr.fields]
        return meaning.get(expr, expr)

    for binding in bindings(group):
        value = binding.value
        if op_name(value) == "relax.call_tir":
            note = origin.read(mod[value.args[0]])
            if "steps" not in note or note.get("tuple"):
                raise origin.UnrecordableError
            meaning[binding.var] = origin.replay(note, resolve(value.args[1]), emit)
        else:
            meaning[binding.var] = resolve(value)
    result = resolve(group.body.body)
    numbers = [position(each) for each in (result if isinstance(result, list) else [result])]
    if None in numbers:
        raise origin.UnrecordableError
    return {"steps": steps, "results": numbers, "tuple": isinstance(result, list)}


def _with_notes(mod: tvm.IRModule, notes: dict[str, dict[str, object]]) -> tvm.IRModule:
    mod = mod.clone()
    for var, func in list(mod.functions.items()):
        if var.name_hint in notes and isinstance(func, tirx.PrimFunc):
            mod[var] = origin.noted(func, **notes[var.name_hint])
    return mod
