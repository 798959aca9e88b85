"""Finds the first layer that differs, by compiling the model again with more outputs.

Only tensors that exist between kernels become outputs. So each layer fuses what it fused before,
and a fault in a fused step shows too.
"""

from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext.accuracy.bounds import Judge
from tvm_ext.accuracy.references import Reference
from tvm_ext.checking.verdicts import Difference
from tvm_ext.frontends.provenance import Tensor
from tvm_ext.kernels.half_storage import HALF
from tvm_ext.passes import graph, survey
from tvm_ext.runtime.model import Model
from tvm_ext.support import progress
from tvm_ext.support.relax_utils import bindings, returning


def first(
    mod: tvm.IRModule,
    target: Target,
    tensors: Sequence[Tensor],
    run: Callable[[tvm.IRModule], tuple[Model, list[np.ndarray]]],
    reference: Reference,
    inputs: Sequence[np.ndarray],
    judge: Judge,
) -> Difference | None:
    progress.report("Looking for the first layer that differs")
    stored = _stored(mod, target)
    probes = [each for each in tensors if each.variable in stored and reference.has(each.key)]
    if not probes:
        return None

    def probed(main: relax.Function) -> list[relax.Var]:
        named = {each.var.name: each.var for block in main.body.blocks for each in block.bindings}
        return [named[each.variable] for each in probes]

    model, found = run(returning(mod, probed))
    keys = [each.key for each in probes]
    expected = [reference.tensors(inputs, keys, plain) for plain in judge.kernel_sets]
    agreeing: set[graph.Value] = set()
    for probe, *results in zip(probes, found, *expected, strict=True):
        if not (verdict := judge(str(probe.key), *results)).ok:
            names = _layers(stored[probe.variable], agreeing)
            layers = {each.name: each.implementation for each in model.layers if each.name in names}
            halves = {it.name for it in model.layers if it.workload and it.workload.dtype == HALF}
            with np.errstate(over="ignore"):
                overflows = bool(halves & names) and np.isinf(results[1].astype(HALF)).any()
            return Difference(probe.node, layers, verdict, bool(overflows))
        agreeing.add(stored[probe.variable])
    return None


def _stored(mod: tvm.IRModule, target: Target) -> dict[str, graph.Value]:
    """By the names of main's variables that fusion leaves, the value that each is a view of."""
    always = {each.var.name for block in mod["main"].body.blocks for each in block.bindings}
    found = {}
    for block in survey.fused(mod, target).get("main", []):
        computed = set(graph.in_order(block.roots))
        for var, value in block.values.items():
            while value not in computed and isinstance(value.op, graph.Transpose | graph.Reshape):
                value = value.inputs[0]
            is_plain = value.is_tensor and value.dtype != "bfloat16"
            if isinstance(var, relax.Var) and var.name in always and value in computed and is_plain:
                found[var.name] = value
    # An output that only renames a variable has taken its place.
    for each in bindings(mod["main"]):
        if isinstance(each.value, relax.Var) and each.var.name in found:
            found.setdefault(each.value.name, found[each.var.name])
    return found


def _layers(value: graph.Value, agreeing: set[graph.Value]) -> set[str]:
    """The layers between the values that agree and `value`."""
    names, pending, seen = set(), [value], set(agreeing) - {value}
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            pending += each.inputs
            if isinstance(each.op, graph.Anchor):
                names.add(each.op.name)
    return names
