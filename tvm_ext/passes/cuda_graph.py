"""Has a model's CUDA kernels replayed as one graph, which saves launching each.

A graph holds addresses, so all memory must be planned. Only the kernels that read an input or
write an output, whose addresses change from run to run, are launched apart.
"""

from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target
from tvm_ffi import structural_map

from tvm_ext.support.relax_utils import bindings, is_static


def applies(mod: tvm.IRModule, target: Target) -> bool:
    """Whether the shapes are fixed, and every kernel is one that we lowered for the device."""
    if target.kind.name != "cuda":
        return False
    functions = list(mod.functions.values())
    static = all(is_static(each.var.ty) for func in functions for each in bindings(func))
    return static and all(_is_ours(func) for func in functions if isinstance(func, tirx.PrimFunc))


def _is_ours(func: tirx.PrimFunc) -> bool:
    has_root = isinstance(func.body, s_tir.SBlockRealize)
    return has_root and not func.body.block.alloc_buffers and "target" not in func.attrs


@tvm.transform.module_pass(opt_level=0)
def lift_scratch(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
    """Makes arguments of the tensors between a function's kernels.

    TVM's pool would lend them, and may free one that a graph still names.
    """
    builder, wider = relax.BlockBuilder(mod), {}
    for var, func in mod.functions.items():
        if isinstance(func, tirx.PrimFunc) and (lifted := _with_scratch_arguments(func)):
            scratch = lifted.params[len(func.params) :]
            wider[var] = builder.add_func(lifted, f"{var.name_hint}_planned"), scratch
    mod = builder.get()
    mutator = _Callers(mod, wider)
    for var, func in list(mod.functions.items()):
        if isinstance(func, relax.Function):
            mutator.builder_.update_func(var, mutator.visit_expr(func))
    mod = mutator.builder_.get()
    kept = {
        var: func
        for var, func in mod.functions.items()
        if var not in wider or "global_symbol" in func.attrs
    }
    return tvm.IRModule(kept, attrs=mod.attrs, global_infos=mod.global_infos)


def _with_scratch_arguments(func: tirx.PrimFunc) -> tirx.PrimFunc | None:
    scratch = []

    def take(allocation: Any) -> Any:
        if allocation.buffer.scope() != "global":
            return allocation
        scratch.append(allocation.buffer)
        return tirx.Evaluate(0)

    body = structural_map(func.body, (tirx.AllocBuffer, take))
    lifted = tirx.PrimFunc([*func.params, *scratch], body, attrs=func.attrs)
    return lifted.without_attr("global_symbol") if scratch else None


@relax.expr_functor.mutator
class _Callers(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, wider: dict[Any, Any]) -> None:
        super().__init__(mod)
        self._wider = wider

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if call.op not in self._wider:
            return call
        callee, buffers = self._wider[call.op]
        shapes = (relax.ShapeExpr(list(map(int, each.ty.shape))) for each in buffers)
        scratch = [
            self.builder_.emit(relax.op.builtin.alloc_tensor(shape, str(each.ty.dtype), 0))
            for shape, each in zip(shapes, buffers, strict=True)
        ]
        return relax.Call(callee, [*call.args, *scratch])


@tvm.transform.module_pass(opt_level=0)
def capture(mod: tvm.IRModule, context: Any) -> tvm.IRModule:
    """TVM's own rewrite, unless the user's `PassContext` has switched it off."""
    setting = "relax.backend.use_cuda_graph"
    with tvm.transform.PassContext(config={setting: bool(context.config.get(setting, True))}):
        return relax.transform.RewriteCUDAGraph()(mod)
