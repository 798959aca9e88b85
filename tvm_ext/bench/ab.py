"""A/B of single layers: stock TVM, each of our implementations, and each library."""

import fnmatch
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm.target import Target

from tvm_ext import targets, workloads
from tvm_ext.autotvm.task_kinds import OpTask, Task
from tvm_ext.autotvm.trials import Candidate, Trials, as_rematch
from tvm_ext.bench import extras, stock
from tvm_ext.bench.sheet import Match, Row
from tvm_ext.kernels import registry
from tvm_ext.kernels.layouts import PLAIN
from tvm_ext.passes.survey import survey
from tvm_ext.records import store
from tvm_ext.records.record import Record
from tvm_ext.support import progress
from tvm_ext.support.errors import Error, suggest
from tvm_ext.workloads import operands


@dataclass(frozen=True)
class Subject:
    """A workload, and the layouts around it. `footprint` is the bytes of its model's weights."""

    title: str
    workload: workloads.Workload
    arrives: str = PLAIN
    wanted: frozenset[str] = frozenset([PLAIN])
    footprint: int = 0


def layers_of(mod: tvm.IRModule, target: Target) -> list[Subject]:
    """A model's distinct layers, among neighbours that keep our own schedules."""
    sites = survey(mod, targets.target(target, libs=[]), joins_chains=False)
    footprint = sum(operands.weight_bytes(site.anchor.workload) for site in sites)
    names = defaultdict(list)
    for site in sites:
        names[site.anchor.workload, site.arrives, site.wanted].append(site.anchor.name)
    return [Subject(", ".join(found), *place, footprint) for place, found in names.items()]


def run(
    subjects: Sequence[Subject], trials: Trials, rounds: int, against: Sequence[str] | None
) -> tuple[list[Match], list[Record]]:
    """A match for each subject, and records from which a compile takes the winners.

    `against` keeps, beside our default, the contestants whose names match one of its patterns.
    """
    fields = [_contestants(subject, trials.target) for subject in subjects]
    if against is not None:
        known = sorted({task.name for tasks in fields for task in tasks})
        for pattern in against:
            if not any(_matches(name, [pattern]) for name in known):
                raise Error(f"There is no contestant {pattern!r}.", suggest(pattern, known))
        fields = [[own, *(t for t in rest if _matches(t.name, against))] for own, *rest in fields]
    matches, records = [], []
    for number, (subject, tasks) in enumerate(zip(subjects, fields, strict=True)):
        progress.report("Comparing", number, len(subjects))
        match, found = _hold(subject, tasks, trials, rounds)
        matches.append(match)
        records += found
    return matches, records


def _matches(name: str, patterns: Sequence[str]) -> bool:
    forms = (name, name.partition(".")[2], name.partition(" ")[0])
    return any(fnmatch.fnmatchcase(form, pattern) for form in forms for pattern in patterns)


def _contestants(subject: Subject, target: Target) -> list[Task]:
    """Ours by their plevels, then the libraries', then stock TVM."""
    offered = registry.implementations(subject.workload, target)
    if not offered:
        raise Error(
            f"No implementation applies to {subject.workload.op} {subject.workload}.",
            "Give other fields or another target, or load its strategy with --plugin.",
        )
    offered.sort(key=lambda each: bool(each.library))
    tasks: list[Task] = [OpTask(it, subject.workload, target, subject.arrives) for it in offered]
    if stock.has_form(subject.workload):
        tasks.append(stock.StockTask(subject.workload, target))
    for task in tasks:
        task.footprint = subject.footprint
    return tasks


def _candidate(task: Task, machine: str) -> Candidate:
    """With the knobs that the records in force have for it."""
    if not isinstance(task, OpTask):
        return Candidate(task, {})
    for source in store.in_force(machine):
        timed = store.timed_as(source, machine, [task.implementation], task.workload)
        key = store.key_of(machine, task.implementation, timed, task.arrives)
        measured = {task.name: source.current(key, task.code_hash)}
        for _, best in store.winners(measured).values():
            return Candidate(task, {} if best.is_default else best.knobs)
    return Candidate(task, {})


def _hold(
    subject: Subject, tasks: list[Task], trials: Trials, rounds: int
) -> tuple[Match, list[Record]]:
    workload = subject.workload
    own = [task for task in tasks if isinstance(task, OpTask)]
    needs = {task.name: list(extras.needed(task, subject.arrives, subject.wanted)) for task in own}
    shared = {extra.name: extra for each in needs.values() for extra in each}
    candidates = [_candidate(task, trials.machine) for task in (*tasks, *shared.values())]
    timed = {record.key.name: record for record in trials.contest(candidates, rounds)}

    rows = []
    for task in tasks:
        parts = [timed[each.name] for each in (task, *needs.get(task.name, ()))]
        if failed := next((part for part in parts if part.error_no), None):
            rows.append(Row(task.name, failure=f"failed: {failed.error}"))
        else:
            totals = list(map(math.fsum, zip(*(part.costs for part in parts), strict=True)))
            rows.append(Row(task.name, totals, parts[0].costs))
    for name, reason in registry.declined(workload, trials.target).items():
        rows.append(Row(name, failure=f"declined: {reason}"))
    tensors = (*workloads.arguments(workload), *workloads.results(workload))
    moved = 0 if workload.flops else sum(map(operands.size_in_bytes, tensors))
    match = Match(subject.title, str(workload), rows, workload.flops, moved)
    return match, as_rematch([timed[task.name] for task in own])
