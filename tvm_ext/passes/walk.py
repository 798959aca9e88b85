"""The walk over a module's dataflow blocks that lifts each, fuses it and selects its kernels."""

import functools
from collections.abc import Callable

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import targets
from tvm_ext._tvm import blocks
from tvm_ext.passes import (
    attention,
    fuse,
    norms,
    placement,
    quantized,
    reshapes,
    transposes,
    widening,
)
from tvm_ext.passes.anchors import Anchors
from tvm_ext.passes.lift import Graph, lift
from tvm_ext.support.relax_utils import bindings, op_name


def builder_for(mod: tvm.IRModule, target: Target) -> relax.BlockBuilder:
    """Groups that `FuseOps` made are opened again, and pure calls gathered in dataflow blocks."""
    functions = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    marks = {str(key) for func in functions for key in func.attrs.keys()}  # noqa: SIM118
    if "Primitive" in marks and not marks & {"Codegen", "Composite"}:
        mod = relax.transform.InlinePrivateFunctions()(mod)
    mod = relax.transform.ConvertToDataflow(min_size=1)(mod)
    is_half = targets.precision(target) == "float16"
    return relax.BlockBuilder(widening.widened(mod) if is_half else mod)


def rewrite(
    builder: relax.BlockBuilder,
    target: Target,
    emit: Callable[[str, Graph], None],
    joins_chains: bool = True,
) -> None:
    """Replace each block of the builder's module by what `emit(function name, graph)` gives it."""
    anchors = Anchors(target)

    def visit(name: str, block: relax.DataflowBlock) -> None:
        lifted = lift(block, builder, anchors)
        norms.join(lifted.roots, anchors)
        in_float = quantized.join(lifted.roots, anchors, target)
        attention.join(lifted.roots, anchors, target)
        reshapes.sink(lifted.roots, anchors, target)
        transposes.sink(lifted.roots, target)
        with placement.selecting(lifted.roots, target):
            fuse.run(lifted.roots, target, joins_chains)
        quantized.explain(lifted.roots, in_float)
        emit(name, lifted)

    for var, func in sorted(builder.get().functions.items(), key=lambda item: item[0].name_hint):
        if _may_rewrite(func):
            new = blocks.rebuild_dataflow(builder, func, functools.partial(visit, var.name_hint))
            builder.update_func(var, new)


def _may_rewrite(func: tvm.ir.BaseFunc) -> bool:
    """Reordering is unsafe around an in-place call, and other code generators keep their own."""
    if not isinstance(func, relax.Function) or "Codegen" in func.attrs or "Composite" in func.attrs:
        return False
    return not any("inplace" in op_name(binding.value) for binding in bindings(func))
