"""Turns candidates into records: builds a batch in parallel, and only then runs it."""

import contextlib
import functools
import math
import tempfile
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tvm.target import Target

from tvm_ext.autotvm import building
from tvm_ext.autotvm.building import Build, Identity
from tvm_ext.autotvm.measure import MeasureOption
from tvm_ext.autotvm.program import Outcome
from tvm_ext.autotvm.task_kinds import Task
from tvm_ext.autotvm.timing import Heat
from tvm_ext.records.record import ErrorNo, Record, Rematch
from tvm_ext.support import workers
from tvm_ext.support.errors import Error

_REMATCH_ROUNDS = 9
#: A challenger must be this much faster than the default: a model is not quite a test bench.
_MARGIN = 1.02


class Candidate(NamedTuple):
    """A task with values for its knobs; with none, its default."""

    task: Task
    knobs: Mapping[str, object]


class Trials:
    """Measures candidates for one target."""

    def __init__(self, option: MeasureOption, target: Target) -> None:
        self.builder, self.runner, self.target = option.builder, option.runner, target
        self.machine = self.runner.machine(target)
        self._known: dict[Identity, Outcome] = {}

    def width(self) -> int:
        """The size of a batch that keeps every worker and every board busy."""
        return max(self.builder.n_parallel, self.runner.width())

    def measure(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Task, Record]]:
        """A record for each candidate, as soon as there is one."""
        with self._built(candidates, self._known) as builds:
            twins: dict[Identity, list[int]] = {}
            for at, (build, _) in enumerate(builds):
                if outcome := build.failure or self._known.get(build.identity):
                    yield candidates[at].task, self._record(candidates[at], *builds[at], outcome)
                else:
                    twins.setdefault(build.identity, []).append(at)
            groups = list(twins.values())
            heats = [
                self._heat([(candidates[at].task, builds[at][0])], self.runner.repeat)
                for at, *_ in groups
            ]
            with contextlib.closing(self.runner.run(heats)) as finished:  # type: ignore[type-var]
                for position, (outcome,), seconds in finished:
                    for at in groups[position]:
                        build, spent = builds[at]
                        self._known[build.identity] = outcome
                        record = self._record(candidates[at], build, spent + seconds, outcome)
                        yield candidates[at].task, record

    def rematch(self, default: Candidate, challengers: Sequence[Candidate]) -> list[Record]:
        """Time `challengers` in turns with `default`. Gives no records if the default fails."""
        candidates = [default, *challengers]
        with self._built(candidates, ()) as builds:
            distinct: dict[Identity, tuple[Candidate, Build]] = {}
            for candidate, (build, _) in zip(candidates, builds, strict=True):
                if build.built:
                    distinct.setdefault(build.identity, (candidate, build))
            if not builds[0][0].built:
                return []
            entrants = [(candidate.task, build) for candidate, build in distinct.values()]
            ((_, outcomes, seconds),) = self.runner.run([self._heat(entrants, _REMATCH_ROUNDS)])
        if outcomes[0].error_no:
            return []
        share = seconds / len(outcomes)
        pairs = zip(distinct.values(), outcomes, strict=True)
        return as_rematch([self._record(*entrant, share, outcome) for entrant, outcome in pairs])

    def contest(self, candidates: Sequence[Candidate], rounds: int) -> list[Record]:
        """A record for each. It first runs alone, and then in turns with the others that work."""
        with self._built(candidates, ()) as builds:
            outcomes = {at: build.failure for at, (build, _) in enumerate(builds) if build.failure}
            entrants = {
                at: (candidates[at].task, build)
                for at, (build, _) in enumerate(builds)
                if build.built
            }
            places = list(entrants)
            alone = [self._heat([entrant], 1) for entrant in entrants.values()]
            for position, (outcome,), _ in self.runner.run(alone):
                if outcome.error_no:
                    outcomes[places[position]] = outcome
                    del entrants[places[position]]
            if entrants:
                ((_, found, _),) = self.runner.run([self._heat(list(entrants.values()), rounds)])
                outcomes.update(zip(entrants, found, strict=True))
        return [self._record(each, *builds[at], outcomes[at]) for at, each in enumerate(candidates)]

    @contextlib.contextmanager
    def _built(
        self, candidates: Sequence[Candidate], known: Container[Identity]
    ) -> Iterator[list[tuple[Build, float]]]:
        for candidate in candidates:
            # Workers inherit the example, and a template's own fault is reported by its build.
            with contextlib.suppress(Error):
                candidate.task.check()
        try:
            scratch = tempfile.TemporaryDirectory(prefix="tvm_ext-tune-")
        except OSError as error:
            raise Error(f"Cannot make a temporary folder: {error}.", "Set TMPDIR.") from error
        with scratch as folder:
            jobs = [
                functools.partial(building.build, *candidate, Path(folder), known)
                for candidate in candidates
            ]
            builds = {}
            for at, build, seconds in workers.run_all(
                jobs, self.builder.n_parallel, self.builder.timeout
            ):
                if isinstance(build, workers.Died):
                    error_no = ErrorNo.BUILD_TIMEOUT if build.timed_out else ErrorNo.COMPILE_HOST
                    build = Build(failure=Outcome([], error_no, f"In its build, {build.reason}"))
                if build.space and not candidates[at].knobs:
                    candidates[at].task.learn_default(build.space, build.flop)
                builds[at] = build, seconds
            yield [builds[at] for at in range(len(candidates))]

    def _heat(self, entrants: Sequence[tuple[Task, Build]], rounds: int) -> Heat:
        checked = [(build.built, task.check()) for task, build in entrants if build.built]
        footprint = entrants[0][0].footprint
        return Heat(checked, self.target, footprint, rounds, self.runner.min_repeat_ms / 1e3)

    def _record(
        self, candidate: Candidate, build: Build, seconds: float, outcome: Outcome
    ) -> Record:
        task, knobs = candidate
        index = task.config_space.find(knobs) if knobs else None
        if build.space:
            entity = build.space.entity(build.space.default)
            index = index if knobs else build.space.default
        else:
            entity = [] if index is None else task.config_space.entity(index)
        return Record(
            task.key(self.machine),
            task.code_hash,
            index,
            entity,
            outcome.costs,
            outcome.error_no,
            round(seconds, 3),
            round(time.time(), 6),
            is_default=not knobs,
            layouts=build.layouts,
            error=outcome.error,
        )


def as_rematch(records: Sequence[Record]) -> list[Record]:
    """Records that were timed in turns, each with its ratio to the first that worked."""
    base, now = next((each for each in records if not each.error_no), None), round(time.time(), 6)
    if base is None:
        return list(records)
    ratios = (1.0 if each is base else _cautious_ratio(each.costs, base.costs) for each in records)
    return [
        each._replace(timestamp=now, rematch=Rematch(base.key.name, base.seconds, ratio))
        for each, ratio in zip(records, ratios, strict=True)
    ]


def _cautious_ratio(costs: Sequence[float], base: Sequence[float]) -> float:
    """The ratio that three quarters of the rounds kept to, and the margin on top."""
    ratios = sorted(cost / other for cost, other in zip(costs, base, strict=False))
    return round(ratios[math.ceil(0.75 * len(ratios)) - 1] * _MARGIN, 4) if ratios else 1.0
