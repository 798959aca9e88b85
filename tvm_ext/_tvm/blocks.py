"""Rebuilding a function block by block, which `BlockBuilder` offers only under private names."""

from collections.abc import Callable, Sequence

import tvm
from tvm import relax


def rebuild_dataflow(
    builder: relax.BlockBuilder, func: relax.Function, emit: Callable[[relax.DataflowBlock], None]
) -> relax.Function:
    """`func` with each dataflow block replaced by what `emit(block)` gives the builder.

    `emit` must bind the block's output variables themselves, so that nothing else has to change.
    """

    def block(old: relax.BindingBlock) -> relax.BindingBlock:
        if not isinstance(old, relax.DataflowBlock):
            return relax.BindingBlock([binding(each) for each in old.bindings])
        builder._begin_dataflow_block()
        try:
            emit(old)
        finally:
            new = builder._end_block()
        return new

    def binding(old: relax.Binding) -> relax.Binding:
        if not isinstance(old, relax.VarBinding) or not isinstance(old.value, relax.If):
            return old
        branches = (sequence(old.value.true_branch), sequence(old.value.false_branch))
        return relax.VarBinding(old.var, relax.If(old.value.cond, *branches))

    def sequence(old: relax.SeqExpr) -> relax.SeqExpr:
        return relax.SeqExpr([block(each) for each in old.blocks], old.body)

    builder.begin_scope(list(func.params))
    try:
        body = builder.normalize(sequence(func.body))
    finally:
        builder.end_scope()
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)


def scoped(builder: relax.BlockBuilder, emit: Callable[[], relax.Expr]) -> relax.SeqExpr:
    """What `emit` gives the builder, and its result, as a branch that runs only when taken."""
    builder._begin_binding_block()
    try:
        result = builder.emit(emit())
    finally:
        block = builder._end_block()
    return relax.SeqExpr([block], result)


def declare(
    builder: relax.BlockBuilder, name: str, params: Sequence[relax.Var], result: relax.Type
) -> relax.GlobalVar:
    """A new function of the module, which its own body may call once `define` gives it one."""
    # The builder would take an equal function for the same one.
    attrs = tvm.ir.make_node("ir.DictAttrs", tvm_ext_name=builder.get_unique_name(name))
    placeholder = relax.Function.create_empty(list(params), result, True, attrs)
    return builder.add_func(placeholder, name)


def define(
    builder: relax.BlockBuilder,
    var: relax.GlobalVar,
    params: Sequence[relax.Var],
    result: relax.Type,
    emit: Callable[[], relax.Expr],
) -> None:
    """Give a declared function the body that `emit` builds."""
    builder.begin_scope(list(params))
    try:
        body = builder.normalize(scoped(builder, emit))
    finally:
        builder.end_scope()
    builder.update_func(var, relax.Function(list(params), body, result))
