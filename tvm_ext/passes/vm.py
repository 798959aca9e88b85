"""Finishes a module of scheduled kernels for TVM's virtual machine."""

import tvm
from tvm import relax
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.passes import concat_in_place, cuda_graph, kept_memory, routes, scratch, shape_rules
from tvm_ext.support import size_rules
from tvm_ext.support.relax_utils import bindings


def with_explicit_memory(mod: tvm.IRModule) -> tvm.IRModule:
    """Each kernel's results are allocated, or are views, and are passed to it."""
    transform = relax.transform
    steps = [
        transform.ToNonDataflow(),
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
    ]
    return tvm.transform.Sequential([*steps, concat_in_place.share_memory])(mod)


def finish(mod: tvm.IRModule, target: Target, keeps_memory: bool = False) -> tvm.IRModule:
    """TVM's own memory planning and VM passes, and the routes of the target's libraries.

    With `keeps_memory`, the tensors lie in `kept_memory`'s buffers instead.
    """
    transform, explicit = relax.transform, with_explicit_memory(mod)
    values = (each.value for func in mod.functions.values() for each in bindings(func))
    # The planner would reuse in one branch the storage that only the other one allocates.
    branches = any(isinstance(value, relax.If) for value in values)
    planning = [] if branches else [transform.StaticPlanBlockMemory()]
    with size_rules.within(rules := shape_rules.of(mod)):
        replays = not branches and cuda_graph.applies(mod, target)
        if (replays and not rules) or (rules and targets.is_gpu(target)):
            explicit = scratch.lifted(explicit)
        if keeps_memory:
            planning, explicit = [], kept_memory.rewritten(explicit, replays and cuda_graph.is_on())
        elif replays and not rules:
            planning.append(cuda_graph.capture)
    steps = [
        *planning,
        transform.LowerAllocTensor(),
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ]
    return routes.attached(tvm.transform.Sequential(steps)(shape_rules.checking(explicit)), target)
