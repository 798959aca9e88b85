"""Makes arguments of the tensors between the kernels of a GPU's function.

TVM's pool would lend them, and may free one that a CUDA graph still names.
"""

from collections.abc import Mapping, Sequence

import tvm
from tvm import relax, tirx
from tvm_ffi import structural_map

from tvm_ext.kernels.lowering.tir import find
from tvm_ext.support import sizes
from tvm_ext.support.relax_utils import bound_variables


def buffers(func: tirx.PrimFunc) -> list[tirx.Var]:
    """Those of a function that launches kernels."""
    is_launched = any(x.attr_key == "thread_extent" for x in find(func.body, tirx.AttrStmt))
    found = find(func.body, tirx.AllocBuffer) if is_launched else []
    return [each.buffer for each in found if each.buffer.scope() == "global"]


def as_arguments(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """They come after all the others."""
    own = buffers(func)

    def taken(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.Evaluate(0) if allocation.buffer in set(own) else allocation

    body = structural_map(func.body, (tirx.AllocBuffer, taken))
    return tirx.PrimFunc([*func.params, *own], body, attrs=func.attrs).without_attr("global_symbol")


def shapes(func: tirx.PrimFunc, given: Sequence[relax.Expr]) -> list[list[sizes.Size]]:
    """Their shapes in a call. It raises `NotStatic` if they depend on the data."""
    bound = bound_variables(func, given)
    return [[sizes.whole(size, bound) for size in each.ty.shape] for each in buffers(func)]


def lifted(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod`, whose memory is explicit, with callers that allocate them."""
    builder, wider = relax.BlockBuilder(mod), {}
    for var, func in mod.functions.items():
        if isinstance(func, tirx.PrimFunc) and buffers(func):
            wider[var] = builder.add_func(as_arguments(func), f"{var.name_hint}_planned"), func
    mod = builder.get()
    mutator = _Callers(mod, wider)
    for var, func in list(mod.functions.items()):
        if isinstance(func, relax.Function):
            mutator.builder_.update_func(var, mutator.visit_expr(func))
    mod = mutator.builder_.get()
    callers = (func for func in mod.functions.values() if isinstance(func, relax.Function))
    used = {var for func in callers for var in relax.analysis.all_global_vars(func)}
    twins = {*wider, *(new for new, _ in wider.values())}
    kept = {
        var: func
        for var, func in mod.functions.items()
        if var in used or var not in twins or "global_symbol" in func.attrs
    }
    return tvm.IRModule(kept, attrs=mod.attrs, global_infos=mod.global_infos)


@relax.expr_functor.mutator
class _Callers(relax.PyExprMutator):
    def __init__(
        self,
        mod: tvm.IRModule,
        wider: Mapping[tvm.ir.GlobalVar, tuple[tvm.ir.GlobalVar, tirx.PrimFunc]],
    ) -> None:
        super().__init__(mod)
        self._wider = wider

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        if call.op not in self._wider:
            return call
        callee, func = self._wider[call.op]
        try:
            wanted = [relax.ShapeExpr(sizes.expressions(x)) for x in shapes(func, call.args)]
        except sizes.NotStatic:
            return call
        scratch = [
            self.builder_.emit(relax.op.builtin.alloc_tensor(shape, str(each.ty.dtype), 0))
            for shape, each in zip(wanted, buffers(func), strict=True)
        ]
        return relax.Call(callee, [*call.args, *scratch])
