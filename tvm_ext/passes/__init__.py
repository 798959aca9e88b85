"""A Relax module's way from operators to scheduled kernels. docs/internals.md gives the outline."""

from collections import Counter
from dataclasses import replace

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.kernels import overrides
from tvm_ext.kernels.layer import Layer
from tvm_ext.ops import origin
from tvm_ext.passes import assertions, copies, fallback, graph, placement, walk, widening
from tvm_ext.passes.emit import Emitter
from tvm_ext.passes.kernels import Kernels
from tvm_ext.passes.lift import Graph
from tvm_ext.support import progress


def optimize(
    mod: tvm.IRModule, target: Target, *, open_ends: bool = False
) -> tuple[tvm.IRModule, list[Layer]]:
    """`mod` with every operator a call of a scheduled PrimFunc, and what became of each layer.

    `open_ends` lets the inputs and outputs of a GPU's layers on the host stay in its memory.
    """
    progress.report("Simplifying the graph")
    target = widening.target_for(mod, target)
    builder = walk.builder_for(mod if targets.is_gpu(target) else assertions.enforce(mod), target)
    kernels = Kernels(builder, target)

    def emit(_function: str, block: Graph) -> None:
        kernels.expected += len(graph.layers(block.roots))
        Emitter(builder, kernels).emit(block)

    walk.rewrite(builder, target, emit)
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
        mod = fallback.legalize(fallback.substitute(mod, target), on_gpu=True)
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
        name = layer._details.function
        details = replace(layer._details, copies=tuple(made.get((name, calls[name]), ())))
        layers[position] = replace(layer, _details=details)
        calls[name] += 1
    return mod, layers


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
