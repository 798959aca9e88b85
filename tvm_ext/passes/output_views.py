"""Spares the copy of an output that is a reshape.

TVM makes a view of a reshape only within a block, since an output could alias an input or another
output. It cannot where the reshape alone reads the result of a kernel.
"""

import math
from collections import Counter

import tvm
from tvm import relax

from tvm_ext.support.relax_utils import bindings, op_name, static_shape


@tvm.transform.module_pass(opt_level=0)
def rewrite(mod: tvm.IRModule, _context: tvm.transform.PassContext) -> tvm.IRModule:
    mod = mod.clone()
    for var, func in mod.functions.items():
        if isinstance(func, relax.Function) and (views := _views(mod, func)):
            mod[var] = _with(func, views)
    return mod


def _views(mod: tvm.IRModule, func: relax.Function) -> dict[relax.Var, relax.Expr]:
    calls = {x.var: x.value for x in bindings(func) if op_name(x.value) == "relax.call_tir"}
    uses = Counter(var for each in bindings(func) for var in relax.analysis.free_vars(each.value))
    views = {}
    for var, call in calls.items():
        if isinstance(var, relax.DataflowVar) or len(call.args[1].fields) != 1:
            continue
        (source,) = call.args[1].fields
        before, after = static_shape(source.ty), static_shape(var.ty)
        if before is None or after is None or math.prod(before) != math.prod(after):
            continue
        is_own = isinstance(source, relax.DataflowVar) and source in calls and uses[source] == 1
        if is_own and relax.analysis.has_reshape_pattern(mod[call.args[0]]):
            views[var] = relax.op.reshape(source, after)
    return views


def _with(func: relax.Function, views: dict[relax.Var, relax.Expr]) -> relax.Function:
    builder = relax.BlockBuilder()

    def viewed(each: relax.Binding) -> relax.Binding:
        if each.var not in views:
            return each
        return relax.VarBinding(each.var, builder.normalize(views[each.var]))

    blocks = [type(block)(list(map(viewed, block.bindings))) for block in func.body.blocks]
    body = builder.normalize(relax.SeqExpr(blocks, func.body.body))
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
