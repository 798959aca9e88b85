"""Making tasks: one by name, or all those of a model."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm_ext import api, targets, workloads
from tvm_ext.autotvm import templates
from tvm_ext.autotvm.task_kinds import OpTask, Task, TemplateTask
from tvm_ext.kernels import overrides, registry
from tvm_ext.kernels.layouts import ANY, BLOCKED, PLAIN
from tvm_ext.passes.survey import Site, survey
from tvm_ext.support import progress
from tvm_ext.support.errors import Error, suggest
from tvm_ext.workloads import Workload, operands

__all__ = ["Task", "create", "extract_from_program"]


def create(name: str, args: Sequence[object], target: targets.TargetSpec = "host") -> Task:
    """The task of the template `name` on `args`, or of an implementation on `(workload,)`."""
    resolved = api.supported_target(target)
    if not isinstance(args, tuple | list):
        raise Error(f"args is {type(args).__name__}.", "Give a tuple, such as (512, 512).")
    if name in templates.registered:
        return TemplateTask(templates.registered[name], args, resolved)
    offered = {}
    if len(args) == 1 and isinstance(args[0], Workload):
        offered = {each.name: each for each in registry.implementations(args[0], resolved)}
    if name not in offered:
        raise Error(
            f"{name!r} is neither a template nor an implementation that applies to these args.",
            suggest(str(name), offered or templates.registered),
        )
    return OpTask(offered[name], args[0], resolved)


def extract_from_program(
    mod: object,
    target: targets.TargetSpec = "host",
    *,
    params: Mapping[str, Any] | None = None,
    shapes: api.Shapes | None = None,
    ops: Iterable[str] | None = None,
    layers: Iterable[str] | None = None,
) -> list[Task]:
    """A task for each implementation of each distinct layer of what `tvm_ext.compile` takes.

    `ops` keeps those ops, and `layers` the layers of those names, which may have wildcards.
    """
    resolved = api.supported_target(target)
    ops, layers = _names(ops), _names(layers)
    for op in sorted(set(ops) - set(workloads.ops())):
        raise Error(f"There is no op {op!r} to tune.", suggest(op, workloads.ops()))
    prepared = api.prepare(mod, shapes, params)
    progress.report("Finding the layers")
    sites = survey(prepared, resolved)
    footprint = sum(operands.weight_bytes(site.anchor.workload) for site in sites)

    groups: dict[tuple[Workload, str], list[str]] = defaultdict(list)
    for site in _filtered(sites, ops, layers):
        workload = site.anchor.workload
        follows = any(each.layout == ANY for each in registry.implementations(workload, resolved))
        arrives = BLOCKED if follows and site.arrives == BLOCKED else PLAIN
        groups[workload, arrives].append(site.anchor.name)
    tasks: list[Task] = []
    for (workload, arrives), names in groups.items():
        pinned = {overrides.pins.get().get(name) for name in names}
        for implementation in registry.implementations(workload, resolved):
            if pinned & {None, implementation.name}:
                tasks.append(OpTask(implementation, workload, resolved, arrives))
                tasks[-1].layers, tasks[-1].footprint = tuple(names), footprint
    return tasks


def _names(given: Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else [str(each) for each in given or ()]


def _filtered(sites: list[Site], ops: list[str], patterns: list[str]) -> list[Site]:
    names = [site.anchor.name for site in sites]
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        found = {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not found:
            raise Error(f"The model has no layer {pattern!r} to tune.", suggest(pattern, names))
        chosen |= found
    return [
        site
        for site in sites
        if site.anchor.name in chosen and (not ops or site.anchor.workload.op in ops)
    ]
