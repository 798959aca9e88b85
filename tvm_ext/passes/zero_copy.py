"""Finds the inputs and outputs of `main` that can share their memory with the caller's arrays."""

from collections import defaultdict
from typing import Any

import tvm
from tvm import relax, tirx
from tvm_ffi import structural_map

from tvm_ext.kernels.lowering.tir import find, substitute, uses
from tvm_ext.support.relax_utils import bindings, op_name


def accept_unaligned_inputs(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[int]]:
    """`mod` with inputs that need no more alignment than their elements', and their positions.

    Kernels otherwise assume 64 bytes, which NumPy's arrays seldom have.
    """
    mod, main, positions = mod.clone(), mod["main"], []
    users: dict[relax.Var, list[Any]] = defaultdict(list)
    for value in (*(binding.value for binding in bindings(main)), main.body.body):
        for var in relax.analysis.free_vars(value):
            users[var].append(value)
    for position, param in enumerate(main.params):
        if any(op_name(each) != "relax.call_tir" for each in users[param]):
            continue
        readers = [
            (call.args[0], at)
            for call in users[param]
            for at, argument in enumerate(call.args[1].fields)
            if argument.same_as(param)
        ]
        if all(_only_loads(mod[callee], at) for callee, at in readers):
            for callee, at in readers:
                mod[callee] = _unaligned(mod[callee], at)
            positions.append(position)
    return mod, positions


def _only_loads(func: tirx.PrimFunc, at: int) -> bool:
    """Whether the argument's address never reaches a view or code that we did not generate."""
    buffer = func.params[at]
    calls = (call for call in find(func.body, tvm.ir.Call) if op_name(call) == "tirx.address_of")
    if any(uses(call, buffer) for call in calls):
        return False

    def detach(load: Any) -> Any:
        return tirx.Var("element", load.ty) if load.source.same_as(buffer) else load

    return not uses(structural_map(func.body, (tvm.ir.TensorLoad, detach)), buffer)


def _unaligned(func: tirx.PrimFunc, at: int) -> tirx.PrimFunc:
    params, old = list(func.params), func.params[at]
    size = tvm.DataType(old.ty.dtype.dtype).itemsize
    params[at] = tirx.decl_buffer(
        old.ty.shape, old.ty.dtype, old.name, data_alignment=size, layout=old.ty.layout
    )
    return tirx.PrimFunc(params, substitute(func.body, {old: params[at]}), attrs=func.attrs)


def fresh_outputs(mod: tvm.IRModule) -> list[int]:
    """The positions of the outputs that get new memory in each run, which no other one shares."""
    main = mod["main"]
    values = {binding.var: binding.value for binding in bindings(main)}

    def origin(expr: Any) -> Any:
        if op_name(expr) == "relax.reshape":
            return origin(expr.args[0])
        return origin(values[expr]) if expr in values else expr

    result = origin(main.body.body)
    origins = list(map(origin, result.fields if isinstance(result, relax.Tuple) else [result]))
    if not all(isinstance(each.ty, relax.TensorType) for each in origins):
        return []
    return [
        position
        for position, each in enumerate(origins)
        if op_name(each) == "relax.call_tir" and not any(map(each.same_as, origins[:position]))
    ]
