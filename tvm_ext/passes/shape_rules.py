"""The rules on named sizes that a function's types and calls imply, whoever made it."""

import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tvm_ext import targets
from tvm_ext._tvm import patching
from tvm_ext.kernels.lowering import open_launches
from tvm_ext.passes import scratch
from tvm_ext.passes.kernels import sealed
from tvm_ext.support import size_rules
from tvm_ext.support.errors import Error, notice
from tvm_ext.support.relax_utils import (
    bindings,
    bound_variables,
    op_name,
    static_shape,
    tensor_types,
)
from tvm_ext.support.size_rules import Condition, Rules
from tvm_ext.support.sizes import NotStatic, in_tir, is_open, whole

_Result = TypeVar("_Result")
#: Of a launch on CUDA, along y and z.
_MOST_BLOCKS = 65535


def opening(mod: tvm.IRModule, target: Target, work: Callable[[tvm.IRModule], _Result]) -> _Result:
    """`work(mod)`, with the named sizes of "main" in force.

    Symbolic sizes of its parameters count as named, unless the passes then fail.
    """
    if not (main := _main(mod)):
        return work(mod)
    if rules := Rules.of(main):
        if not patching.enabled():
            raise _refusal(rules, "only this package's own kernels take such sizes")
        return _within(mod, target, rules, work)
    if patching.enabled() and (rules := Rules.of_variables(main)):
        try:
            return _within(mod, target, rules, work)
        except (Error, RuntimeError, ValueError):
            notice("The module's symbolic sizes are left to TVM's own, slow kernels.")
    return work(mod)


def of(mod: tvm.IRModule) -> Rules | None:
    """Those that "main" carries."""
    return Rules.of(main) if (main := _main(mod)) else None


def _main(mod: tvm.IRModule) -> relax.Function | None:
    return mod["main"] if "main" in mod and isinstance(mod["main"], relax.Function) else None


def _within(
    mod: tvm.IRModule, target: Target, rules: Rules, work: Callable[[tvm.IRModule], _Result]
) -> _Result:
    with size_rules.within(rules):
        try:
            return work(completed(mod, target))
        except NotStatic as error:
            raise _refusal(rules, str(error)) from error


def _refusal(rules: Rules, cause: str) -> Error:
    return Error(
        f"The model cannot be compiled with {', '.join(rules.names)} left open: {cause}.",
        "Give numbers in place of the names.",
    )


def completed(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """`mod` with the rules in force, and those of its own tensors, in the attribute of "main"."""
    if not (rules := size_rules.active()):
        return mod
    _note(mod["main"], rules)
    if targets.is_gpu(target):
        _note_launches(mod, rules, target)
    mod = mod.clone()
    mod["main"] = rules.attached(mod["main"])
    return mod


def checking(mod: tvm.IRModule) -> tvm.IRModule:
    """For TVM's machine: "main", which has no dataflow blocks, first calls a check of its rules."""
    if not (main := _main(mod)) or not (rules := Rules.of(main)):
        return mod
    given = rules.variables["int64"]
    own = {name: tirx.Var(name, "int64") for name in given}
    tests = [tirx.all(own[name] >= 1, own[name] <= it.limit) for name, it in rules.names.items()]
    for each in rules.conditions:
        left, right = (
            tirx.convert(in_tir(side, own)).astype("int64") for side in (each.left, each.right)
        )
        tests.append(left == right if each.is_equation else left >= right)
    kind = tvm.ir.StringImm("ValueError")
    body = [
        tirx.AssertStmt(test, kind, [tvm.ir.StringImm(rule.text)])
        for test, rule in zip(tests, rules.stated, strict=False)
    ]
    builder = relax.BlockBuilder(mod)
    func = sealed(tirx.PrimFunc(list(own.values()), tirx.stmt_seq(*body)))
    func = func.with_attr("tirx.is_host_func", True)
    call = builder.normalize(
        relax.Call(builder.add_func(func, "check_sizes"), list(given.values()))
    )
    first = relax.BindingBlock([relax.VarBinding(relax.Var("checked", call.ty), call)])
    checked = builder.normalize(relax.SeqExpr([first, *main.body.blocks], main.body.body))
    mod = builder.get()
    mod["main"] = relax.Function(main.params, checked, main.ret_ty, main.is_pure, main.attrs)
    return mod


def _note(main: relax.Function, rules: Rules) -> None:
    """Add them to `rules`. Relax takes the equations on trust."""
    for param in main.params:
        rules.hold(f"the input {param.name!r}", static_shape(param.ty) or ())
    for binding in bindings(main):
        what, call = f"the tensor {binding.var.name!r}", binding.value
        shapes = [static_shape(arg.ty) or () for arg in call.args] if op_name(call) else []
        result = static_shape(binding.var.ty)
        if op_name(call) == "relax.reshape" and result is not None and is_open([result, *shapes]):
            size_rules.require_equal(what, math.prod(shapes[0]), math.prod(result))
        elif op_name(call) == "relax.matmul" and all(shapes) and is_open(shapes):
            size_rules.require_equal(what, shapes[0][-1], shapes[1][-min(len(shapes[1]), 2)])
        for ty in tensor_types(binding.var.ty):
            rules.hold(what, static_shape(ty) or ())


def _note_launches(mod: tvm.IRModule, rules: Rules, target: Target) -> None:
    """Add those on the tensors between a function's kernels, and on their grids."""
    for binding in bindings(mod["main"]):
        if op_name(call := binding.value) != "relax.call_tir":
            continue
        func, what = mod[call.args[0]], f"the layer {call.args[0].name_hint!r}"
        results = [relax.Var("result", ty) for ty in tensor_types(binding.var.ty)]
        given = [*call.args[1].fields, *results]
        with contextlib.suppress(NotStatic):
            for shape in scratch.shapes(func, given):
                rules.hold(f"a buffer of {what}", [math.prod(shape)])
            for extent in open_launches.narrow_extents(func) if target.kind.name == "cuda" else ():
                if is_open(count := whole(extent, bound_variables(func, given))):
                    text = f"{what} needs {count} <= {_MOST_BLOCKS:,}, which is CUDA's limit"
                    rules.add(Condition(_MOST_BLOCKS, count, False, text))
