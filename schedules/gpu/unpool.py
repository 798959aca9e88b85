"""Unpooling, which reaches the compiler as a scatter along the last axis.

Items that stored to one place would race. So each first claims its place with an atomic maximum
of its own position, which makes the last one win as on a CPU; then every output fetches its winner.
"""

import math
from collections.abc import Callable

from tvm import relax, s_tir, te, tirx
from tvm.tirx import Expr

from tvm_ext.kernels.config import Config
from tvm_ext.schedules.gpu import work_items
from tvm_ext.support.relax_utils import static_shape
from tvm_ext.support.sizes import is_open

#: Where OpenCL's name does not hold. ROCm's kernels go through LLVM, which has no such function.
_ATOMIC_MAX = {"cuda": "atomicMax", "rocm": ""}


def scatter(cfg: Config, call: relax.Call) -> tirx.PrimFunc | None:
    """The scheduled function of a `scatter_elements`, unless it is of another form."""
    shapes = [static_shape(arg.ty) or () for arg in call.args]
    if (
        not all(shapes)
        or is_open(shapes)
        or not all(0 < math.prod(shape) < 2**31 for shape in shapes)
    ):
        return None
    whole_rows = shapes[0][:-1] == shapes[1][:-1] and shapes[1] == shapes[2]
    last_axis = int(call.attrs.axis) in (-1, len(shapes[0]) - 1)
    atomic_max = _ATOMIC_MAX.get(work_items.gpu_of(cfg).family, "atomic_max")
    if not atomic_max or not whole_rows or not last_axis or str(call.attrs.reduction) != "update":
        return None
    base, indices, updates = (
        te.placeholder(shape, str(arg.ty.dtype), name)
        for shape, arg, name in zip(shapes, call.args, ("base", "indices", "updates"), strict=True)
    )
    threads = work_items.group_size(cfg, math.prod(shapes[0]))
    winners = te.extern(
        shapes[0],
        [indices],
        lambda inputs, outputs: _claims(inputs[0], outputs[0], threads, atomic_max),
        name="winners",
        dtype="int32",
    )

    def fetch(*at: Expr) -> Expr:
        return tirx.if_then_else(winners[at] >= 0, updates(*at[:-1], winners[at]), base[at])

    out = te.compute(shapes[0], fetch, "out")
    sch = s_tir.Schedule(te.create_prim_func([base, indices, updates, out]))
    work_items.spread(cfg, sch, sch.get_loops("out"))
    return sch.mod["main"]


def _claims(indices: tirx.Buffer, winners: tirx.Buffer, threads: int, atomic_max: str) -> tirx.Stmt:
    length = int(winners.ty.shape[-1])

    def clear(*at: Expr) -> tirx.Stmt:
        return tirx.BufferStore(winners, tirx.const(-1, "int32"), list(at))

    def claim(*at: Expr) -> tirx.Stmt:
        index = tirx.BufferLoad(indices, list(at))
        place = tirx.Select(index < 0, index + length, index)
        address = tirx.address_of(tirx.BufferLoad(winners, [*at[:-1], place.astype("int32")]))
        atomic = tirx.Evaluate(tirx.call_extern("int32", atomic_max, address, at[-1]))
        return tirx.IfThenElse(work_items.within(place, length), atomic, None)

    return tirx.SeqStmt([_launch(winners, threads, clear), _launch(indices, threads, claim)])


def _launch(buffer: tirx.Buffer, threads: int, body: Callable[..., tirx.Stmt]) -> tirx.Stmt:
    """A kernel that runs `body` at each index of `buffer`."""
    shape = [int(size) for size in buffer.ty.shape]
    group, item = tirx.Var("group", "int32"), tirx.Var("item", "int32")
    flat, count = group * threads + item, math.prod(shape)
    at = [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    nest = tirx.IfThenElse(flat < count, body(*at), None)
    axes = (
        (item, threads, "threadIdx.x"),
        (group, work_items.ceil_div(count, threads), "blockIdx.x"),
    )
    for var, size, tag in axes:
        binding = te.thread_axis(tag)
        nest = tirx.For(var, 0, size, tirx.ForKind.THREAD_BINDING, nest, thread_binding=binding)
    return nest
