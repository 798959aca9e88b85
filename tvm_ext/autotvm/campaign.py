"""Tunes a whole model within one budget, spending trials where the model spends time."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ext.autotvm import rematch
from tvm_ext.autotvm.callback import LogToFile
from tvm_ext.autotvm.task_kinds import Task
from tvm_ext.autotvm.trials import Candidate, Trials
from tvm_ext.autotvm.tuner import Tuner, XGBTuner, all_failed
from tvm_ext.records import store
from tvm_ext.records.record import Record
from tvm_ext.support import progress

_TRIALS_PER_LAYER = 24
_SMALLEST_BATCH = 4
#: Knobs seldom gain this much, so an implementation that is further behind gets no more trials.
_HOPELESS = 1.6
#: A default that was planned for the wrong caches may be this far behind.
_HOPELESS_UNGUESSED = 2.5
_MOST_GUESSES = 2
#: A rematch takes about as long as this many trials.
_REMATCH_TRIALS = 6
#: With a short budget and many layers, the rematches would otherwise leave the search nothing.
_MOST_FOR_REMATCHES = 0.35


@dataclass(frozen=True)
class Budget:
    """`trials` counts those in the log too. `deadline` is by `time.monotonic`."""

    trials: int | None = None
    deadline: float | None = None
    early_stopping: int | None = None


class Group:
    """The tuners of one distinct layer, the default implementation's first."""

    def __init__(self, tuners: list[Tuner]) -> None:
        self.tuners = tuners
        self.layers = tuners[0].task.layers
        self.workload = tuners[0].task.args[0]
        self._unguessed = list(tuners)

    @property
    def history(self) -> rematch.History:
        """Each task's records."""
        return {tuner.task: tuner.records for tuner in self.tuners}

    @property
    def trials(self) -> int:
        """The trials of all implementations together."""
        return sum(tuner.trials for tuner in self.tuners)

    @property
    def fastest(self) -> float:
        """The best time so far."""
        return min(tuner.fastest for tuner in self.tuners)

    def promise(self) -> float:
        """Its time in the model, for each trial that it has had."""
        seconds = self.fastest if self.fastest < math.inf else 1e-6
        return len(self.layers) * seconds / (self.trials + _SMALLEST_BATCH)

    def next_batch(self, size: int, early_stopping: int | None) -> list[Candidate]:
        """The defaults and the guesses; then the closer to the best, the more trials."""
        if untried := [tuner for tuner in self.tuners if not tuner.records]:
            return [tuner.next_batch(1)[0] for tuner in untried[:size]]
        if guessed := self._guesses(size):
            return guessed

        def hope(tuner: Tuner) -> float:
            share = self.fastest / tuner.fastest if tuner.fastest < math.inf else 0.01
            return share**6 / (tuner.trials + _SMALLEST_BATCH)

        alive = [tuner for tuner in self.tuners if tuner.fastest <= _HOPELESS * self.fastest]
        for tuner in sorted(alive, key=hope, reverse=True):
            if tuner.has_next(early_stopping):
                return tuner.next_batch(size)
        return []

    def _guesses(self, size: int) -> list[Candidate]:
        found: list[Candidate] = []
        while self._unguessed and len(found) + _MOST_GUESSES <= max(size, _MOST_GUESSES):
            tuner = min(self._unguessed, key=lambda each: each.fastest)
            self._unguessed.remove(tuner)
            if tuner.fastest <= _HOPELESS_UNGUESSED * self.fastest < math.inf:
                known = [record.knobs for record in tuner.records]
                for knobs in tuner.task.guesses():
                    found += [Candidate(tuner.task, knobs)] * (knobs not in known)
                    known.append(knobs)
        return found[:size]


class Campaign:
    """The tuning of a model's tasks into one log, from which it also resumes."""

    def __init__(
        self,
        tasks: Sequence[Task],
        kind: type[Tuner],
        trials: Trials,
        log: LogToFile,
        seed: int = 0,
    ) -> None:
        self._trials, self._log = trials, log
        self._tuners: dict[Task, Tuner] = {}
        earlier = store.Store(log.history(), str(log.path))
        by_layers = defaultdict(list)
        for task in tasks:
            first = next(iter(self._tuners.values()), None)
            tuner = kind(task, seed=seed, **({"share": first} if kind is XGBTuner else {}))
            tuner.update(earlier.current(task.key(trials.machine), task.code_hash))
            self._tuners[task] = tuner
            by_layers[task.layers].append(tuner)
        self.groups = [Group(tuners) for tuners in by_layers.values()]
        #: The trials that the log already had.
        self.resumed = self.trials
        self._started = time.monotonic()

    @property
    def trials(self) -> int:
        """The trials so far."""
        return sum(group.trials for group in self.groups)

    @property
    def records(self) -> list[Record]:
        """The records of all tasks."""
        return [record for tuner in self._tuners.values() for record in tuner.records]

    def run(self, budget: Budget) -> None:
        """Search until the budget or the configs run out, and then hold the rematches."""
        if budget.trials is None and budget.deadline is None:
            budget = Budget(_TRIALS_PER_LAYER * len(self.groups), None, budget.early_stopping)
        self._started, searching = time.monotonic(), list(self.groups)
        self._report(budget)
        while (size := self._room(budget)) and (batch := self._next(searching, size, budget)):
            for task, record in self._trials.measure(batch):
                self._log.append([record])
                self._tuners[task].update([record])
                self._report(budget)
        if self.records and all(group.fastest == math.inf for group in self.groups):
            raise all_failed(self.records)
        due = [group for group in self.groups if rematch.is_due(group.history)]
        for done, group in enumerate(due):
            progress.report("Timing the winners against the defaults", done, len(due))
            records = rematch.hold(self._trials, group.history)
            self._log.append(records)
            for tuner in group.tuners:
                tuner.update(record for record in records if record.key.name == tuner.task.name)

    def _room(self, budget: Budget) -> int:
        """How many trials the next batch may have. The first is small, to show results early."""
        done = self.trials - self.resumed
        size = max(2 * self._trials.width(), _SMALLEST_BATCH) if done else 1
        if budget.deadline is not None and done:
            each = (time.monotonic() - self._started) / done
            due = sum(rematch.is_due(group.history) for group in self.groups)
            whole = budget.deadline - self._started
            kept = min(due * _REMATCH_TRIALS * each, _MOST_FOR_REMATCHES * whole)
            size = int(min(size, (budget.deadline - time.monotonic() - kept) / each))
        return max(min(size, (budget.trials or size + self.trials) - self.trials), 0)

    def _next(self, searching: list[Group], size: int, budget: Budget) -> list[Candidate]:
        """Every layer's default comes first, the largest first, to learn where the time goes."""
        untimed = [group.tuners[0] for group in searching if not group.tuners[0].records]
        untimed.sort(key=lambda tuner: -tuner.task.flop * len(tuner.task.layers))
        batch = [tuner.next_batch(1)[0] for tuner in untimed[:size]]
        if batch:
            return batch
        for group in sorted(searching, key=Group.promise, reverse=True):
            room = min(size - len(batch), _SMALLEST_BATCH)
            if room < min(size, 2):
                break
            if found := group.next_batch(room, budget.early_stopping):
                batch += found
            else:
                searching.remove(group)
        return batch

    def _report(self, budget: Budget) -> None:
        """Progress in thousandths of whichever budget ends first."""
        share = self.trials / budget.trials if budget.trials else 0.0
        if budget.deadline is not None:
            whole = max(budget.deadline - self._started, 1e-3)
            share = max(share, (time.monotonic() - self._started) / whole)
        tenth = min(int(share * 10), 9)
        progress.report(f"Tuning, {tenth * 10}% of the budget used", int(share * 1000), 1000)
