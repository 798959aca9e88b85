"""Concatenation in place: the kernels that make the parts write them straight into the whole.

A join starts as a kernel that copies every part. Once allocations are explicit, `share_memory`
moves those of the parts into the whole's, and takes their copies out of the kernel.
"""

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_ext.hardware.cpus import ALIGNMENT, FLOAT_BYTES
from tvm_ext.passes.kernels import OWN_KERNEL, sealed
from tvm_ext.support.relax_utils import op_name

_NAME = "concat.in_place"


def call(builder: relax.BlockBuilder, parts: Sequence[relax.Expr]) -> relax.Expr:
    """The channels of `parts`, which are single blocked images, one after the other."""
    func = _kernel(parts, in_place=())
    # Joins of equal shapes may differ in which parts can move, so each keeps a kernel of its own.
    numbered = func.with_attr("tvm_ext.number", len(builder.get().functions))
    batch, _, *rest = parts[0].ty.shape.values
    whole = relax.TensorType([batch, int(func.params[-1].ty.shape[1]), *rest], "float32")
    return relax.call_tir(builder.add_func(numbered, "concat"), list(parts), whole)


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


def _kernel(parts: Sequence[Any], in_place: Container[int]) -> tirx.PrimFunc:
    blocks = [int(part.ty.shape.values[1]) for part in parts]
    plane = [
        int(size) if isinstance(size, tirx.IntImm) else tirx.Var("side", "int64")
        for size in list(parts[0].ty.shape.values)[2:]
    ]
    *sources, whole = (
        tirx.decl_buffer((1, count, *plane), "float32", "tensor", layout=None)
        for count in (*blocks, sum(blocks))
    )
    copies = [
        _copy(source, whole, first)
        for position, (source, first) in enumerate(zip(sources, _starts(blocks), strict=True))
        if position not in in_place
    ]
    body = tirx.SeqStmt(copies) if len(copies) > 1 else copies[0] if copies else tirx.Evaluate(0)
    return sealed(tirx.PrimFunc([*sources, whole], body)).with_attr(OWN_KERNEL, _NAME)


def _copy(part: Any, whole: Any, first_block: int) -> Any:
    block, row, col, lane = (tirx.Var(name, "int32") for name in ("block", "row", "col", "lane"))
    _, blocks, height, width, lanes = (size.astype("int32") for size in part.ty.shape)
    value = tirx.BufferLoad(part, [0, block, row, col, lane])
    nest = tirx.BufferStore(whole, value, [0, first_block + block, row, col, lane])
    nest = tirx.For(lane, 0, lanes, tirx.ForKind.VECTORIZED, nest)
    nest = tirx.For(col, 0, width, tirx.ForKind.SERIAL, nest)
    nest = tirx.For(block, 0, blocks, tirx.ForKind.SERIAL, nest)
    # Convolutions give each core a stretch of rows; keeping to it finds them in its L2.
    return tirx.For(row, 0, height, tirx.ForKind.PARALLEL, nest)


@tvm.transform.module_pass(opt_level=0)
def share_memory(mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
    """Turns the allocation of each part into a view of its whole's, where it can."""
    joins = {var for var, func in mod.functions.items() if func.attrs.get(OWN_KERNEL) == _NAME}
    if not joins:
        return mod
    mod = mod.clone()
    for var, func in list(mod.functions.items()):
        if isinstance(func, relax.Function):
            blocks = [_with_views(block, _settle(mod, block, joins)) for block in func.body.blocks]
            body = relax.SeqExpr(blocks, func.body.body)
            mod[var] = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
    return relax.transform.Normalize()(mod)


def _settle(mod: tvm.IRModule, block: Any, joins: Container[Any]) -> dict[Any, tuple[Any, int]]:
    """For each allocation that moves: the outermost whole's, and its offset there in bytes.

    The joins' kernels in `mod` lose the copies of those.
    """
    allocations: dict[Any, Any] = {}
    for binding in block.bindings:
        if op_name(binding.value) == "relax.builtin.alloc_tensor":
            allocations[binding.var] = binding.var
        elif binding.value in allocations:
            allocations[binding.var] = allocations[binding.value]

    homes: dict[Any, tuple[Any, int]] = {}
    for join in reversed([binding.value for binding in block.bindings]):
        if not isinstance(join, relax.Call) or join.op not in joins:
            continue
        *parts, whole = join.args
        outermost, base = homes.get(whole, (whole, 0))
        # Every part is a multiple of the open sides, if there are any.
        shapes = [list(part.ty.shape.values) for part in parts]
        sides = math.prod(size for size in shapes[0] if not isinstance(size, tirx.IntImm))
        sizes = [
            FLOAT_BYTES * math.prod(int(size) for size in shape if isinstance(size, tirx.IntImm))
            for shape in shapes
        ]
        in_place = []
        for position, (part, start) in enumerate(zip(parts, _starts(sizes), strict=True)):
            if part in allocations and allocations[part] not in homes and start % ALIGNMENT == 0:
                homes[allocations[part]] = outermost, base + start * sides
                in_place.append(position)
        mod[join.op] = _kernel(parts, in_place)
    return homes


def _with_views(block: Any, homes: dict[Any, tuple[Any, int]]) -> relax.BindingBlock:
    """Each whole is now allocated just before its first part."""
    by_var = {binding.var: binding for binding in block.bindings}
    result: dict[Any, relax.Binding] = {}
    for var, binding in by_var.items():
        if var in homes:
            whole, offset = homes[var]
            result.setdefault(whole, by_var[whole])
            view = relax.op.memory.view(whole, var.ty.shape, "float32", offset)
            result[var] = relax.VarBinding(var, relax.op.memory.ensure_zero_offset(view))
        else:
            result.setdefault(var, binding)
    return relax.BindingBlock(list(result.values()))
