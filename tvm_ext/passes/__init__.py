"""A Relax module's way from operators to scheduled kernels. docs/internals.md gives the outline."""

from collections import Counter
from dataclasses import replace

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import targets
from tvm_ext._tvm import blocks
from tvm_ext.kernels import overrides
from tvm_ext.kernels.layer import Layer
from tvm_ext.ops import origin
from tvm_ext.passes import assertions, copies, fallback, fuse, graph, placement
from tvm_ext.passes.anchors import Anchors
from tvm_ext.passes.emit import Emitter
from tvm_ext.passes.kernels import Kernels
from tvm_ext.passes.lift import lift
from tvm_ext.support import progress
from tvm_ext.support.relax_utils import bindings, op_name


def optimize(
    mod: tvm.IRModule, target: Target, *, open_ends: bool = False
) -> tuple[tvm.IRModule, list[Layer]]:
    """`mod` with every operator a call of a scheduled PrimFunc, and what became of each layer.

    `open_ends` lets the inputs and outputs of a GPU's layers on the host stay in its memory.
    """
    progress.report("Simplifying the graph")
    mod = _prepared(mod if targets.is_gpu(target) else assertions.enforce(mod))
    builder = relax.BlockBuilder(mod)
    anchors, kernels = Anchors(), Kernels(builder, target)

    def rewrite(block: relax.DataflowBlock) -> None:
        lifted = lift(block, builder, anchors)
        with placement.selecting(lifted.roots, target):
            fuse.run(lifted.roots, target)
        kernels.expected += sum(value.op == "layer" for value in graph.in_order(lifted.roots))
        Emitter(builder, kernels).emit(lifted)

    for var, func in sorted(mod.functions.items(), key=lambda item: item[0].name_hint):
        if _may_rewrite(func):
            builder.update_func(var, blocks.rebuild_dataflow(builder, func, rewrite))
    mod = relax.transform.CanonicalizeBindings()(builder.get())
    if targets.is_gpu(target):
        mod, layers = _across_devices(mod, target, kernels, open_ends)
    else:
        mod, layers = fallback.schedule(fallback.legalize(mod), target, kernels.by_function, {})
    overrides.check_all_found(layer.name for layer in layers)
    return _without_unused_kernels(mod), layers


def _across_devices(
    mod: tvm.IRModule, target: Target, kernels: Kernels, open_ends: bool
) -> tuple[tvm.IRModule, list[Layer]]:
    """Legalize and schedule the other operators, on the GPU or else on the host."""
    host = targets.host_of(target)
    # Under a GPU's target, TVM would pick sorts and scans that assume CUDA.
    with host:
        mod = fallback.legalize(fallback.substitute(mod, target))
    on_host = placement.host_functions(mod, target, kernels.by_function, open_ends)
    placement.check_buffers(mod, target, on_host)
    mod, layers = fallback.schedule(mod, target, kernels.by_function, on_host)
    placement.check_wishes(target, layers)
    if not on_host:
        return mod, layers
    for name in on_host:
        mod[name] = mod[name].with_attr("target", host.with_host(host))
    mod, made = copies.insert(mod, on_host, open_ends)
    calls: Counter[str] = Counter()
    for position, layer in enumerate(layers):
        name = layer._details["function"]
        if notes := made.get((name, calls[name])):
            layers[position] = replace(layer, _details=layer._details | {"copies": notes})
        calls[name] += 1
    return mod, layers


def _marks(mod: tvm.IRModule) -> set[str]:
    functions = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    return {str(key) for func in functions for key in func.attrs.keys()}  # noqa: SIM118


def _prepared(mod: tvm.IRModule) -> tvm.IRModule:
    """Groups that `FuseOps` made are opened again, and pure calls gathered in dataflow blocks."""
    marks = _marks(mod)
    if "Primitive" in marks and not marks & {"Codegen", "Composite"}:
        mod = relax.transform.InlinePrivateFunctions()(mod)
    return relax.transform.ConvertToDataflow(min_size=1)(mod)


def _may_rewrite(func: tvm.ir.BaseFunc) -> bool:
    """Reordering is unsafe around an in-place call, and other code generators keep their own."""
    if not isinstance(func, relax.Function) or "Codegen" in func.attrs or "Composite" in func.attrs:
        return False
    return not any("inplace" in op_name(binding.value) for binding in bindings(func))


def _without_unused_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    """Drops the legalized functions that were raised again. Unlike TVM's pass, drops no binding."""
    callers = [func for func in mod.functions.values() if isinstance(func, relax.Function)]
    used = {var.name_hint for func in callers for var in relax.analysis.all_global_vars(func)}
    kept = {
        var: func
        for var, func in mod.functions.items()
        if var.name_hint in used or origin.ATTR not in func.attrs
    }
    return tvm.IRModule(kept, attrs=mod.attrs, global_infos=mod.global_infos)
