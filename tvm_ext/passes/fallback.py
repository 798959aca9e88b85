"""Whatever no strategy took: legalized and fused by TVM, then given the generic schedule."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, s_tir, te, tirx
from tvm.target import Target
from tvm_ffi import structural_map

from tvm_ext import targets
from tvm_ext.kernels import overrides, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.layer import Details, Layer
from tvm_ext.passes import open_reshapes, output_views
from tvm_ext.passes.kernels import OWN_KERNEL, finished, sealed
from tvm_ext.support import progress, sizes
from tvm_ext.support.errors import Error, gist
from tvm_ext.support.relax_utils import bindings, is_static, op_name, static_shape, tensor_types
from tvm_ext.workloads.base import text

#: Scheduling a kernel takes time quadratic in the number of its operators.
_MAX_FUSED = 32


def substitute(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Calls of the kernels that the target's fallback has in place of TVM's own."""
    makers, hardware = registry.fallback(target).operators, targets.hardware(target)
    present = {op_name(each.value) for func in mod.functions.values() for each in bindings(func)}
    if not present & set(makers):
        return mod

    def call_of(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        name = op_name(call).removeprefix("relax.")
        func = makers[op_name(call)](Config(hardware), call)
        if func is None or name in targets.placement(target).on_host:
            return call
        kernel = finished(func, hardware).with_attr(OWN_KERNEL, f"{name}.atomic")
        return relax.call_tir(builder.add_func(kernel, name), list(call.args), call.ty)

    kept = sorted(present - set(makers) - {""})
    return relax.transform.LegalizeOps(dict.fromkeys(makers, call_of), skip_ops=kept)(mod)


def legalize(mod: tvm.IRModule, on_gpu: bool = False) -> tvm.IRModule:
    """Every operator as a call of a PrimFunc, fused where that is safe."""
    transform = relax.transform
    steps = [relax.backend.DispatchSampling(), relax.backend.DispatchSortScan()]
    # Fused, a reshape of open sizes would cost a division for each element. Alone it is a view.
    if sizes.current.get() and on_gpu:  # There a launch costs more than a division by a constant.
        steps.append(transform.LegalizeOps({"relax.reshape": open_reshapes.legalized}))
    steps.append(transform.LegalizeOps(skip_ops=["relax.reshape"] if sizes.current.get() else None))
    if _may_fuse(mod):
        steps += [transform.AnnotateTIROpPattern(), _fuse_ops, transform.FuseTIR()]
    steps += [output_views.rewrite, transform.RewriteDataflowReshape()]
    return tvm.transform.Sequential(steps)(_without_empty_constants(mod))


@tvm.transform.module_pass(opt_level=0)
def _fuse_ops(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    with tvm.transform.PassContext(config={"relax.FuseOps.max_depth": _MAX_FUSED}):
        return relax.transform.FuseOps(2)(mod)


def _without_empty_constants(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM cannot read one back from a saved executable."""

    def made(constant: tvm.ir.GenericConst) -> relax.Expr:
        shape = static_shape(constant.ty)
        return relax.op.zeros(shape, constant.ty.dtype) if shape and 0 in shape else constant

    changed = {
        var: structural_map(func, (tvm.ir.GenericConst, made))
        for var, func in mod.functions.items()
        if isinstance(func, relax.Function)
    }
    if all(func.same_as(mod[var]) for var, func in changed.items()):
        return mod
    mod = mod.clone()
    for var, func in changed.items():
        mod[var] = func
    return relax.transform.Normalize()(mod)


def _may_fuse(mod: tvm.IRModule) -> bool:
    """TVM's fusion drops unused calls, even packed ones that are there for their side effects."""
    return all(
        is_static(binding.var.ty)
        and not isinstance(binding.value, relax.If)
        and not any(word in op_name(binding.value) for word in ("packed", "inplace"))
        for func in mod.functions.values()
        for binding in bindings(func)
    )


def schedule(
    mod: tvm.IRModule, target: Target, anchored: dict[str, list[Layer]], on_host: Mapping[str, str]
) -> tuple[tvm.IRModule, list[Layer]]:
    """Schedule the remaining PrimFuncs. Returns all the layers in the order of their calls.

    `on_host` gives the functions that run on the CPU beside a GPU, and the reasons.
    """
    mod = mod.clone()
    calls = [
        binding
        for _, func in sorted(mod.functions.items(), key=lambda item: item[0].name_hint)
        for binding in bindings(func)
        if op_name(binding.value).startswith("relax.call_tir")
    ]
    by_function: dict[str, Layer] = {}
    waiting = {name: iter(callers) for name, callers in anchored.items()}
    layers = []
    for number, binding in enumerate(calls):
        callee = binding.value.args[0]
        if callee.name_hint in waiting:
            layers.append(next(waiting[callee.name_hint]))
            continue
        if callee.name_hint not in by_function:
            progress.report("Scheduling other operators", number, len(calls))
            why = on_host.get(callee.name_hint)
            own = targets.host_of(target) if why else target
            mod[callee], layer = _generic(binding, mod[callee], own)
            if targets.is_gpu(target):
                details = replace(layer._details, device="host" if why else target.kind.name)
                layer = replace(layer, reason=why or layer.reason, _details=details)
            by_function[callee.name_hint] = layer
        layers.append(by_function[callee.name_hint])
    return mod, layers


def _generic(
    binding: relax.Binding, func: tirx.PrimFunc, target: Target
) -> tuple[tirx.PrimFunc, Layer]:
    name, fallback = binding.value.args[0].name_hint, registry.fallback(target)
    if name in overrides.pins.get():
        raise Error(f"{name} has no strategy, so it cannot be pinned.", "Use replace_schedule.")
    replaced = overrides.schedules.get().get(name)
    inputs = [each for each in binding.value.args[1].fields if not _is_size(each)]
    static = is_static(binding.var.ty) and all(is_static(each.ty) for each in inputs)
    func = func.with_body(structural_map(func.body, (tirx.AttrStmt, _without_scope_mark)))
    result, implementation = func, "tvm"
    if all(0 in (static_shape(ty) or ()) for ty in tensor_types(binding.var.ty)):
        # A GPU would launch one work-item all the same.
        result, reason = sealed(func.with_body(tirx.Evaluate(0))), "its result is empty"
    elif OWN_KERNEL in func.attrs:
        implementation, reason = str(func.attrs[OWN_KERNEL]), "the only one"
    elif replaced or ((static or targets.is_gpu(target)) and fallback.applies(func)):
        sch = s_tir.Schedule(func)
        try:
            (replaced or fallback.schedule)(Config(targets.hardware(target)), None, sch)
        except Exception as error:
            raise Error(f"The schedule of {name} failed: {gist(error)}") from error
        result, implementation = finished(sch.mod["main"], targets.hardware(target)), "generic"
        if "global_symbol" in func.attrs:
            result = result.with_attr("global_symbol", func.attrs["global_symbol"])
        dtypes = {str(param.ty.dtype) for param in func.params if tirx.is_buffer_var(param)}
        others = ", ".join(sorted(dtypes - {"float32"}))
        reason = "no strategy" + (f" for {others}" if others else "")
        reason += "; schedule replaced" if replaced else ""
    else:
        reason = "left as it was written" if static else "dynamic shape: TVM's own code"
    summary = f"{', '.join(_text(each.ty) for each in inputs)} -> {_text(binding.var.ty)}"
    tensors = functools.partial(_tensors, func, len(inputs))
    return result, Layer(name, None, implementation, reason, func, tensors, Details(name, summary))


def _is_size(argument: relax.Expr) -> bool:
    return sizes.current.get() is not None and tvm.ir.is_prim_expr(argument)


def _without_scope_mark(note: tirx.AttrStmt) -> tirx.Stmt:
    """TVM's scans and scatters have a mark that its own code generator warns of."""
    return note.body if note.attr_key == "pragma_scope" else note


def _text(ty: relax.Type) -> str:
    if isinstance(ty, relax.TupleType):
        return ", ".join(map(_text, ty.fields))
    given: Any = getattr(getattr(ty, "shape", None), "values", "?")
    return text(static_shape(ty) or tuple(given))


def _tensors(func: tirx.PrimFunc, inputs: int) -> list[te.Tensor]:
    """Placeholders for the inputs, and the function's outputs as extern tensors of them."""
    buffers = [param for param in func.params if tirx.is_buffer_var(param)]
    sources = [te.placeholder(each.ty.shape, each.ty.dtype, each.name) for each in buffers[:inputs]]
    results = te.extern(
        [each.ty.shape for each in buffers[inputs:]],
        sources,
        lambda *_: func.body,
        in_buffers=buffers[:inputs],
        out_buffers=buffers[inputs:],
    )
    return [*sources, *(results if isinstance(results, list) else [results])]
