"""Notes on a PrimFunc the Relax operators that it came from, so that they can be had back.

A module may reach the pipeline already legalized, even fused. The note is a short JSON text among
the PrimFunc's attributes, so it survives copying and saving. It holds a hash of the body: once
anyone schedules or edits the function, the note no longer counts.

A note's "steps" are calls, each [operator, attribute type, attributes, arguments]. An argument
{"ref": n} is the function's nth input or, counting on, the result of an earlier step.
"""

import json
from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relax, tirx
from tvm_ffi import Array, structural_hash

from tvm_ext import workloads
from tvm_ext._tvm import attributes
from tvm_ext.support.sizes import is_open
from tvm_ext.workloads.serial import Data

ATTR = "tvm_ext.origin"
_FORMAT = 1
#: TVM's `OpPatternKind` for a function that must not be fused with others.
OPAQUE_PATTERN = 8


class UnrecordableError(Exception):
    """A call has an argument or an attribute that a note cannot hold."""


def _fingerprint(func: tirx.PrimFunc) -> str:
    return f"{structural_hash(tirx.PrimFunc(func.params, func.body)) % 2**64:016x}"


def noted(func: tirx.PrimFunc, **content: Data) -> tirx.PrimFunc:
    """`func` with a note."""
    note = {"format": _FORMAT, "body": _fingerprint(func), **content}
    return func.with_attr(ATTR, json.dumps(note, separators=(",", ":")))


def read(func: tvm.ir.BaseFunc) -> dict[str, Data]:
    """The note of `func`, or nothing if it has none that still holds."""
    if not isinstance(func, tirx.PrimFunc) or ATTR not in func.attrs:
        return {}
    note = json.loads(str(func.attrs[ATTR]))
    return note if note["format"] == _FORMAT and note["body"] == _fingerprint(func) else {}


def record_workload(
    builder: relax.BlockBuilder, call: relax.Call, workload: workloads.Workload
) -> None:
    """Note that the `call_tir` computes `workload` of its first arguments."""
    callee = call.args[0]
    func = builder.get()[callee].with_attr("op_pattern", OPAQUE_PATTERN)
    note: dict[str, Data] = {"workload": workloads.to_json(workload)}
    if is_open(workload):  # Its shapes are then the call's.
        note["scales"] = list(getattr(workload, "scales", ()))
    builder.update_func(callee, noted(func, **note))


def encode_call(call: relax.Call, position: Callable[[relax.Expr], int | None]) -> list[Data]:
    """One step. `position` gives the number of an expression, if it has one."""

    def encode(item: Data) -> Data:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, tvm.DataType):
            return str(item)
        if isinstance(item, Array):
            return list(map(encode, item))
        if isinstance(item, tirx.IntImm | tirx.FloatImm):
            return {"number": item.value, "dtype": str(item.ty.dtype)}
        if isinstance(item, relax.Expr) and (number := position(item)) is not None:
            return {"ref": number}
        if isinstance(item, relax.Tuple):
            return {"tuple": encode(item.fields)}
        if isinstance(item, relax.ShapeExpr):
            return {"shape": encode(item.values)}
        if isinstance(item, tvm.ir.GenericConst) and item.ty.ndim == 0:
            return {"scalar": item.value.numpy().item(), "dtype": str(item.value.dtype)}
        raise UnrecordableError

    kind, fields = attributes.fields_of(call.attrs)
    plain = {name: encode(value) for name, value in fields.items()}
    return [call.op.name, kind, plain, encode(call.args)]


def decode_call(step: Sequence[Data], known: Sequence[relax.Expr]) -> relax.Call:
    """The call that `encode_call` recorded; `known` holds the numbered expressions."""

    def decode(item: Data) -> Data:
        match item:
            case list():
                return list(map(decode, item))
            case {"ref": number}:
                return known[number]
            case {"number": value, "dtype": dtype}:
                return tirx.const(value, dtype)
            case {"scalar": value, "dtype": dtype}:
                return relax.const(np.array(value, dtype), dtype)
            case {"tuple": fields}:
                return relax.Tuple(decode(fields))
            case {"shape": values}:
                return relax.ShapeExpr(decode(values))
        return item

    name, kind, fields, args = step
    attrs = attributes.make(kind, {key: decode(value) for key, value in fields.items()})
    return relax.Call(tvm.ir.Op.get(name), decode(args), attrs)


def replay(
    note: dict[str, Data], inputs: Sequence[relax.Expr], emit: Callable[[relax.Call], relax.Expr]
) -> relax.Expr:
    """Emit a note's steps on `inputs`, and return the result."""
    known = list(inputs)
    for step in note["steps"]:
        known.append(emit(decode_call(step, known)))
    results = [known[number] for number in note["results"]]
    return relax.Tuple(results) if note.get("tuple") else results[0]
