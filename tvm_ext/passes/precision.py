"""Chooses the layers that keep their tensors in float16.

The graph's values stay float32. The emitter casts each to the type that its reader asks for.
"""

from dataclasses import replace

import numpy as np
from tvm.target import Target

from tvm_ext import targets, workloads
from tvm_ext.kernels import overrides, registry
from tvm_ext.kernels.half_storage import HALF
from tvm_ext.passes import graph
from tvm_ext.passes.graph import Reshape, Transpose, Value
from tvm_ext.support.errors import notice

_LARGEST = float(np.finfo(HALF).max)


def narrow(layers: list[Value], target: Target) -> None:
    """Give float16 workloads to those that may have them."""
    for layer in layers if targets.precision(target) == HALF else ():
        anchor = layer.anchor
        half = replace(anchor.workload, dtype=HALF)
        placed = {anchor.name, half.op} & set(targets.placement(target).on_host)
        if anchor.workload.dtype != "float32" or placed or not _is_wanted(layer, half, target):
            continue
        pairs = zip(workloads.arguments(half), layer.inputs, strict=True)
        arrays = (it.array for each, it in pairs if each.dtype == HALF and it.array is not None)
        largest = max((np.abs(it[np.isfinite(it)]).max(initial=0) for it in arrays), default=0)
        if largest <= _LARGEST:
            anchor.workload = half
        else:
            notice(
                f"{anchor.name} stays in float32: it has a weight of {largest:.3g}, "
                f"and float16 ends at {_LARGEST:.0f}."
            )


def _is_wanted(layer: Value, half: workloads.Workload, target: Target) -> bool:
    """A pin or a user's implementation that exists only in float32 keeps the layer there."""
    offered = registry.implementations(half, target)
    if pinned := overrides.pins.get().get(layer.anchor.name):
        return pinned in (each.name for each in offered)
    usual = registry.implementations(layer.anchor.workload, target)[0]
    return bool(offered) and (usual.ships or not offered[0].ships)


def read_as_halves(roots: list[Value]) -> set[Value]:
    """The values that some layer rounds to float16, as they are or moved."""
    found = set()
    for layer in graph.layers(roots):
        for each, value in zip(
            workloads.arguments(layer.anchor.workload), layer.inputs, strict=True
        ):
            while each.dtype == HALF and isinstance(value.op, Reshape | Transpose):
                value = value.inputs[0]
            if each.dtype == HALF:
                found.add(value)
    return found
