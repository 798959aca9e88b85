"""Small questions about Relax expressions."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_ext.support import sizes


def op_name(expr: Any) -> str:
    """The name of the operator that `expr` calls, or "" if it is no such call."""
    is_op_call = isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op)
    return str(expr.op.name) if is_op_call else ""


def bindings(expr: Any) -> Iterator[relax.Binding]:
    """Every binding within a function or an expression, those of branches and closures too."""
    if isinstance(expr, relax.Function):
        yield from bindings(expr.body)
    elif isinstance(expr, relax.If):
        yield from bindings(expr.true_branch)
        yield from bindings(expr.false_branch)
    elif isinstance(expr, relax.SeqExpr):
        for block in expr.blocks:
            for binding in block.bindings:
                yield from bindings(binding.value)
                yield binding


def static_shape(ty: Any) -> tuple[int, ...] | None:
    """The shape of a tensor type, if all of it is known, or follows from named sizes."""
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr):
        return None
    try:
        return tuple(map(sizes.whole, ty.shape.values))
    except sizes.NotStatic:
        return None


def byte_count(shape: Sequence[int], dtype: object) -> int:
    """The size of an array."""
    element = tvm.DataType(str(dtype))
    return math.prod(map(sizes.whole, shape)) * -(-element.bits * element.lanes // 8)


def size_in_bytes(ty: relax.Type) -> int | None:
    """The size of a tensor, if it is known."""
    shape = static_shape(ty)
    return None if shape is None else byte_count(shape, ty.dtype)


def is_static(ty: Any) -> bool:
    """Whether `ty` is a tensor of known shape, or a tuple of them."""
    if isinstance(ty, relax.TupleType):
        return all(map(is_static, ty.fields))
    return static_shape(ty) is not None


def tensor_types(ty: Any) -> list[Any]:
    """The fields of a tuple type, however nested; or the type itself."""
    if isinstance(ty, relax.TupleType):
        return [leaf for field in ty.fields for leaf in tensor_types(field)]
    return [ty]


def outputs_of(func: relax.Function) -> list[relax.Expr]:
    """The fields of the tuple that a function returns, or its one result."""
    result, values = func.body.body, {each.var: each.value for each in bindings(func)}
    found = values.get(result, result)
    return list(found.fields) if isinstance(found, relax.Tuple) else [result]


def returning(
    mod: tvm.IRModule, choose: Callable[[relax.Function], Sequence[relax.Expr]]
) -> tvm.IRModule:
    """`mod` with a "main" that returns other values, which `choose` picks from among its own."""
    mod = relax.transform.ToNonDataflow()(mod)
    main = mod["main"]
    results = list(choose(main))
    body = relax.SeqExpr(
        main.body.blocks, results[0] if len(results) == 1 else relax.Tuple(results)
    )
    builder = relax.BlockBuilder()
    mod["main"] = relax.Function(
        main.params, builder.normalize(body), None, main.is_pure, main.attrs
    )
    steps = [relax.transform.DeadCodeElimination(), relax.transform.ConvertToDataflow(1)]
    return tvm.transform.Sequential(steps)(mod)


def bound_variables(func: tirx.PrimFunc, given: Sequence[relax.Expr]) -> dict[tirx.Var, sizes.Size]:
    """The value in this call of each of the kernel's variables, if the model has named sizes."""
    bound: dict[tirx.Var, sizes.Size] = {}
    for param, argument in zip(func.params, given, strict=True) if sizes.current.get() else ():
        if tirx.is_buffer_var(param):
            pairs = zip(param.ty.shape, static_shape(argument.ty) or (), strict=False)
            bound |= {var: size for var, size in pairs if isinstance(var, tirx.Var)}
        else:
            with contextlib.suppress(sizes.NotStatic):
                bound[param] = sizes.whole(argument)
    return bound
