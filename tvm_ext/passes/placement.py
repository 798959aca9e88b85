"""Decides which kernels of a model for a GPU run on the host's CPU instead."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target
from tvm_ffi import structural_walk

from tvm_ext import targets, workloads
from tvm_ext.kernels import overrides, registry
from tvm_ext.kernels.half_storage import computes_in_halves
from tvm_ext.kernels.layer import Layer
from tvm_ext.passes import graph, select
from tvm_ext.passes.cut import HOST, cheapest_host_side
from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.relax_utils import bindings, op_name, size_in_bytes, tensor_types
from tvm_ext.support.sizes import typical
from tvm_ext.workloads import operands

ASKED = "placed on the host"
_DEVICE = "the device"
#: One copy more outweighs any number of bytes.
_COPY_COST = 2**40


@contextlib.contextmanager
def selecting(roots: list[graph.Value], target: Target) -> Iterator[None]:
    """Around selection for the device: afterwards, select again for the layers on the host."""
    wishes = set(targets.placement(target).on_host)

    def placed() -> list[graph.Anchor]:
        anchors = (value.anchor for value in graph.layers(roots))
        return [anchor for anchor in anchors if wishes & {anchor.name, anchor.workload.op}]

    # Their pins name implementations for the CPU.
    names = {anchor.name for anchor in placed()} if wishes else set()
    pins = {name: pin for name, pin in overrides.pins.get().items() if name not in names}
    token = overrides.pins.set(pins)
    try:
        yield
    finally:
        overrides.pins.reset(token)
    for anchor in placed() if wishes else ():
        anchor.on_host = True
        anchor.choice = select.choose(anchor.name, anchor.workload, targets.host_of(target))
        steps = {step.kind for step in operands.steps(anchor.workload)}
        if not steps <= anchor.choice.implementation.fuses:
            raise Error(
                f"{anchor.choice.implementation.name} cannot fuse what follows {anchor.name}.",
                "Pin another implementation, or leave the layer on the device.",
            )


def host_functions(
    mod: tvm.IRModule, target: Target, anchored: dict[str, list[Layer]], open_ends: bool
) -> dict[str, str]:
    """The PrimFuncs to run on the host, each with the reason.

    With `open_ends`, the inputs come from the host and the outputs go there in any case.
    """
    wishes, found, movable = targets.placement(target), {}, set()
    kernels = {var.name_hint: f for var, f in mod.functions.items() if isinstance(f, tirx.PrimFunc)}
    calls = (each.value for func in mod.functions.values() for each in bindings(func))
    for name in sorted({call.args[0].name_hint for call in calls if _is_kernel_call(call)}):
        if name in anchored:
            if anchored[name][0].device == "host":
                found[name] = ASKED
        elif name in wishes.on_host and not _is_launched(kernels[name]):
            found[name] = ASKED
        elif obstacle := _obstacle(name, kernels[name], target):
            if wishes.strict:
                raise Error(
                    f"{name} cannot run on the device: it {obstacle}.",
                    f'Allow it with on_host=["{name}"], or leave out strict.',
                )
            found[name] = f"on the host: it {obstacle}"
        elif not (wishes.strict or _is_launched(kernels[name]) or overrides.concerns(name)):
            movable.add(name)
    if found:
        saving = cheapest_host_side(_tensors(mod, open_ends), found, movable)
        found |= dict.fromkeys(saving, "on the host to copy less")
    return found


def check_wishes(target: Target, layers: list[Layer]) -> None:
    """Refuse to place what the model does not have."""
    known = [*workloads.ops(), *(layer.name for layer in layers)]
    for name in sorted(set(targets.placement(target).on_host) - set(known)):
        raise Error(f"There is no op or layer {name!r} to place on the host.", suggest(name, known))


def check_buffers(mod: tvm.IRModule, target: Target, on_host: dict[str, str]) -> None:
    """Refuse a tensor that the device could never hold."""
    gpu = targets.hardware(target)
    for binding in (each for func in mod.functions.values() for each in bindings(func)):
        call = binding.value
        if not gpu.max_buffer or not _is_kernel_call(call) or call.args[0].name_hint in on_host:
            continue
        types = [*tensor_types(binding.var.ty), *tensor_types(call.args[1].ty)]
        if (size := max(map(_usual_bytes, types))) > gpu.max_buffer:
            raise Error(
                f"{call.args[0].name_hint} needs a buffer of {size:,} bytes, but the limit of "
                f"{gpu.name} is {gpu.max_buffer:,}.",
                "Use a smaller batch or input, or place the layer on the host.",
            )


def _usual_bytes(ty: relax.Type) -> int:
    return typical(size_in_bytes(ty)) or 0


def _is_kernel_call(expr: relax.Expr) -> bool:
    return op_name(expr).startswith("relax.call_tir")


def _is_launched(func: tirx.PrimFunc) -> bool:
    """Whether someone has already given `func` its work-items."""
    marks: list[bool] = []
    visits = [
        (tirx.For, lambda loop: marks.append(loop.kind == tirx.ForKind.THREAD_BINDING)),
        (tirx.AttrStmt, lambda note: marks.append(note.attr_key == "thread_extent")),
    ]
    structural_walk(func.body, visits)
    return any(marks)


def _obstacle(name: str, func: tirx.PrimFunc, target: Target) -> str:
    """Why the device cannot run `func`; empty if it can."""
    gpu = targets.hardware(target)
    buffers = [param for param in func.params if tirx.is_buffer_var(param)]
    if isinstance(func.body, s_tir.SBlockRealize):
        buffers += list(func.body.block.alloc_buffers)
    dtypes = {str(buffer.ty.dtype) for buffer in buffers}
    structural_walk(func.body, [(tirx.Cast, lambda cast: dtypes.add(str(cast.ty.dtype)))])
    if not gpu.fp16 and computes_in_halves(func):
        raise Error(
            f"{name} computes in float16, which {gpu.name} lacks.",
            'Ask for precision="float16", which needs no cl_khr_fp16, or choose a device with it.',
        )
    if _is_launched(func):
        return ""
    if "float64" in dtypes and not gpu.fp64:
        return "needs float64"
    if odd := sorted(each for each in dtypes if each.startswith(("bfloat", "float8", "float4"))):
        return f"needs {odd[0]}"
    schedulable = name in overrides.schedules.get() or registry.fallback(target).applies(func)
    return "" if schedulable else "has no GPU schedule"


def _tensors(mod: tvm.IRModule, open_ends: bool) -> list[tuple[set[str], int]]:
    """For each tensor, who touches it, and what it costs if they are on both sides."""
    touching: dict[relax.Var, set[str]] = defaultdict(set)
    views: dict[relax.Var, list[relax.Var]] = {}
    ends = HOST if open_ends else _DEVICE

    def touch(expr: relax.Expr, who: str) -> None:
        for var in relax.analysis.free_vars(expr):
            for each in views.get(var, [var]):
                touching[each].add(who)

    for func in (each for each in mod.functions.values() if isinstance(each, relax.Function)):
        for binding in bindings(func):
            value = binding.value
            if op_name(value) == "relax.reshape" or not isinstance(value, relax.Call | relax.If):
                sources = relax.analysis.free_vars(value)
                views[binding.var] = [each for var in sources for each in views.get(var, [var])]
                continue
            who = value.args[0].name_hint if _is_kernel_call(value) else _DEVICE
            touch(value, who)
            touch(binding.var, who)
        for end in (*func.params, func.body.body):
            touch(end, ends)
    sizes = {var: sum(map(_usual_bytes, tensor_types(var.ty))) for var in touching}
    return [(users, _COPY_COST + sizes[var]) for var, users in touching.items()]
