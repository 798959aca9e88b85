"""Rebuilding a function block by block, which `BlockBuilder` offers only under private names."""

from collections.abc import Callable
from typing import Any

from tvm import relax


def rebuild_dataflow(
    builder: relax.BlockBuilder, func: relax.Function, emit: Callable[[relax.DataflowBlock], None]
) -> relax.Function:
    """`func` with each dataflow block replaced by what `emit(block)` gives the builder.

    `emit` must bind the block's output variables themselves, so that nothing else has to change.
    """

    def block(old: Any) -> Any:
        if not isinstance(old, relax.DataflowBlock):
            return relax.BindingBlock([binding(each) for each in old.bindings])
        builder._begin_dataflow_block()
        try:
            emit(old)
        finally:
            new = builder._end_block()
        return new

    def binding(old: Any) -> Any:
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
