"""Restates a float16 model in float32 between its own inputs and outputs.

The passes then know one type, and `precision` decides afresh which tensors are kept as halves.
"""

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target
from tvm_ffi import structural_walk

from tvm_ext import targets
from tvm_ext.kernels.half_storage import HALF
from tvm_ext.support.relax_utils import bindings, op_name
from tvm_ext.targets.options import Options

#: A smaller constant may be one that an importer worked out.
_LEAST_WEIGHTS = 64


def target_for(mod: tvm.IRModule, target: Target) -> Target:
    """A float16 model asks for that precision itself, unless the target names one."""
    functions = (each for each in mod.functions.values() if isinstance(each, relax.Function))
    is_open = not Options.of(target).precision and HALF in targets.precisions(target)
    asks = is_open and any(map(_is_half_throughout, functions))
    return targets.target(target, precision=HALF) if asks else target


def widened(mod: tvm.IRModule) -> tvm.IRModule:
    """Only dataflow blocks change."""
    widener = _Widener(mod)
    for var, func in mod.functions.items():
        if isinstance(func, relax.Function):
            widener.builder_.update_func(var, widener.visit_expr(func))
    return widener.builder_.get()


def _is_tensor_of(expr: relax.Expr, dtype: str) -> bool:
    return isinstance(expr.ty, relax.TensorType) and str(expr.ty.dtype) == dtype


def _is_half_throughout(func: relax.Function) -> bool:
    """Whether it has halves, and rounding to them loses nothing of its inputs or its weights."""
    wide = {each for each in func.params if _is_tensor_of(each, "float32")}
    if not any(
        _is_tensor_of(each, HALF) for each in (*func.params, *(b.var for b in bindings(func)))
    ):
        return False
    for binding in bindings(func):
        narrows = op_name(binding.value) == "relax.astype" and _is_tensor_of(binding.var, HALF)
        if not narrows and wide & set(relax.analysis.free_vars(binding.value)):
            return False
    constants: list[tvm.ir.GenericConst] = []
    structural_walk(func.body, (tvm.ir.GenericConst, constants.append))
    arrays = (each.value.numpy() for each in constants if _is_tensor_of(each, "float32"))
    with np.errstate(over="ignore"):
        weights = (each for each in arrays if each.ndim > 1 and each.size >= _LEAST_WEIGHTS)
        return all((each.astype(HALF) == each).all() for each in weights)


@relax.expr_functor.mutator
class _Widener(relax.PyExprMutator):
    """An operator of halves becomes one of floats, and a cast that often goes unread."""

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        name = op_name(call)
        if not name or "call_" in name or not self.builder_.current_block_is_dataflow():
            return call
        given = [self._wide(each) for each in call.args]
        if name == "relax.astype" or all(
            new.same_as(old) for new, old in zip(given, call.args, strict=True)
        ):
            same = name == "relax.astype" and not _is_tensor_of(call, HALF)
            return relax.op.astype(given[0], call.ty.dtype) if same else call
        wide = relax.Call(call.op, given, call.attrs, call.ty_args)
        return self._like(self.builder_.emit(wide), call.ty)

    def visit_tuple_getitem_(self, item: relax.TupleGetItem) -> relax.Expr:
        item = self.visit_expr_post_order(item)
        whole = self._definition(item.tuple_value)
        return whole.fields[item.index] if isinstance(whole, relax.Tuple) else item

    def _definition(self, expr: relax.Expr) -> relax.Expr:
        while (
            isinstance(expr, relax.DataflowVar) and (bound := self.lookup_binding(expr)) is not None
        ):
            expr = bound
        return expr

    def _wide(self, expr: relax.Expr) -> relax.Expr:
        made = self._definition(expr)
        if isinstance(made, relax.Tuple):
            fields = [self._wide(each) for each in made.fields]
            same = all(new.same_as(old) for new, old in zip(fields, made.fields, strict=True))
            return expr if same else relax.Tuple(fields)
        if not _is_tensor_of(expr, HALF):
            return expr
        if isinstance(made, tvm.ir.GenericConst):
            return relax.const(made.value.numpy().astype("float32"))
        if op_name(made) == "relax.astype" and _is_tensor_of(made.args[0], "float32"):
            return made.args[0]
        return self.builder_.emit(relax.op.astype(expr, "float32"))

    def _like(self, wide: relax.Expr, ty: relax.Type) -> relax.Expr:
        if isinstance(ty, relax.TupleType):
            items = (
                self.builder_.emit(relax.TupleGetItem(wide, at)) for at in range(len(ty.fields))
            )
            pairs = zip(items, ty.fields, strict=True)
            return relax.Tuple([self.builder_.emit(self._like(*each)) for each in pairs])
        is_half = isinstance(ty, relax.TensorType) and str(ty.dtype) == HALF
        return relax.op.astype(wide, HALF) if is_half else wide
