"""The tuners, which choose the configs of one task to try."""

import abc
import json
import math
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tvm_ext.autotvm import cost_model, rematch
from tvm_ext.autotvm.callback import LogToFile
from tvm_ext.autotvm.measure import MeasureOption, check_positive
from tvm_ext.autotvm.measure import measure_option as default_option
from tvm_ext.autotvm.task_kinds import Task
from tvm_ext.autotvm.trials import Candidate, Trials
from tvm_ext.records import log, store
from tvm_ext.records.record import ErrorNo, Record
from tvm_ext.support.errors import Error

__all__ = ["GridSearchTuner", "RandomTuner", "XGBTuner"]

_SMALLEST_BATCH = 4
#: After this many configs in a row were ruled out, the rest are taken to be so too.
_MOST_RULED_OUT = 256


class Tuner(abc.ABC):
    """Tries the default config first, and no config twice."""

    def __init__(self, task: Task, *, seed: int = 0) -> None:
        if not isinstance(task, Task):
            raise Error(f"A tuner cannot take {type(task).__name__}.", "Use autotvm.task.create.")
        self.task = task
        #: The task's records: those loaded, and those measured since.
        self.records: list[Record] = []
        #: How many trials there are. Configs that were ruled out are none.
        self.trials = 0
        #: How many trials `tune` was asked for.
        self.n_trial = 0
        self._rng = random.Random(seed)
        self._history: list[Record] = []
        self._tried: set[int] = set()
        self._unplaced: list[Record] = []
        self._default: Record | None = None
        #: The seconds of the fastest trial.
        self.fastest = math.inf
        self._since_best = self._ruled_out = 0

    @property
    def best_record(self) -> Record | None:
        """The record that a compile would take for this task."""
        found = store.winners({self.task.name: self.records}).get(self.task.name)
        return found[1] if found else None

    @property
    def best_config(self) -> dict[str, Any] | None:
        """Its knobs."""
        return self.best_record.knobs if self.best_record else None

    @property
    def best_flops(self) -> float:
        """Its operations per second."""
        return self.task.flop / self.best_record.seconds if self.best_record else 0.0

    def load_history(self, records: Any) -> None:
        """Have the next `tune` go on from a log, or from a list of records."""
        is_path = isinstance(records, str | os.PathLike)
        self._history += log.read(records) if is_path else list(records)

    def tune(
        self,
        n_trial: int,
        measure_option: MeasureOption | None = None,
        early_stopping: int | None = None,
        callbacks: Sequence[Callable[["Tuner", Record], None]] = (),
    ) -> None:
        """Measure until there are `n_trial` trials, and then time the best against the default.

        Trials in the file of a `log_to_file` callback count, so the same call resumes.
        `early_stopping` ends the search after that many trials without a better one.
        """
        check_positive("n_trial", n_trial, whole=True)
        if early_stopping is not None:
            check_positive("early_stopping", early_stopping, whole=True)
        if not isinstance(measure_option, MeasureOption | None):
            raise Error(
                "measure_option is not one.", "Use autotvm.measure_option(builder, runner)."
            )
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise Error("callbacks must be a list of functions of (tuner, record).")
        trials = Trials(measure_option or default_option(), self.task.target)
        files = [each for each in callbacks if isinstance(each, LogToFile)]
        history = self._history + [record for each in files for record in each.history()]
        self._history, self.n_trial = [], n_trial
        earlier = store.Store(history, "the log")
        self._resume(earlier, history, trials.machine)
        while self.trials < n_trial and self.has_next(early_stopping):
            size = min(max(trials.width(), _SMALLEST_BATCH), n_trial - self.trials)
            for _, record in trials.measure(self.next_batch(size)):
                self.update([record])
                for callback in callbacks:
                    callback(self, record)
        if self.fastest == math.inf:
            raise all_failed(self.records)

        layer = {
            task: self.records
            if task is self.task
            else earlier.current(task.key(trials.machine), task.code_hash)
            for task in self.task.rivals()
        }
        if rematch.is_due(layer):
            records = rematch.hold(trials, layer)
            self.update(record for record in records if record.key.name == self.task.name)
            for each in files:
                each.append(records)

    def _resume(self, earlier: store.Store, history: list[Record], machine: str) -> None:
        key = self.task.key(machine)
        if any(record.key != key for record in self.records):
            raise Error("This tuner has measured on another machine.", "Make a new one.")
        known = set(map(_identity, self.records))
        found = {_identity(r): r for r in earlier.current(key, self.task.code_hash)}
        self.update(record for identity, record in found.items() if identity not in known)

    def update(self, records: Iterable[Record]) -> None:
        """Take note of the task's records."""
        for record in records:
            self.records.append(record)
            if record.is_default and self._default is None:
                self._default = record
            if not record.rematch:
                ruled_out = record.error_no == ErrorNo.INSTANTIATION_ERROR
                self.trials += not ruled_out
                self._ruled_out = self._ruled_out + 1 if ruled_out else 0
                self._since_best += not ruled_out
            if record.seconds < self.fastest:
                self.fastest = record.seconds
                self._since_best = self._since_best if record.rematch else 0
            self._unplaced.append(record)

    def has_next(self, early_stopping: int | None = None) -> bool:
        """Whether there is a config left that is worth a trial."""
        if self._default is None:
            return True
        # Without a default that gets as far as its code, the knobs are not known.
        if not self._default.entity or self._ruled_out >= _MOST_RULED_OUT:
            return False
        if self._since_best >= (early_stopping or math.inf):
            return False
        self._place()
        return len(self._tried) < self.task.config_space.size

    def next_batch(self, size: int) -> list[Candidate]:
        """Up to `size` candidates, which then count as tried."""
        if self._default is None:
            return [Candidate(self.task, {})]
        self._place()
        space = self.task.config_space
        indices = self._choose(min(size, space.size - len(self._tried)))
        self._tried.update(indices)
        return [Candidate(self.task, space.get(index)) for index in indices]

    def _place(self) -> None:
        """Find the new records on the grid, which is not needed before a second trial."""
        space = self.task.config_space
        self._tried.add(space.default)
        for record in self._unplaced:
            if (index := space.find(record.knobs)) is not None:
                self._tried.add(index)
                self._learn(index, record)
        self._unplaced.clear()

    def _learn(self, index: int, record: Record) -> None:  # noqa: B027  (most tuners do not)
        pass

    @abc.abstractmethod
    def _choose(self, count: int) -> list[int]:
        """`count` indices that are not yet tried."""

    def _untried(self) -> Iterator[int]:
        return (index for index in range(self.task.config_space.size) if index not in self._tried)

    def _sample(self, count: int) -> list[int]:
        size = self.task.config_space.size
        if size <= 4 * (count + len(self._tried)):
            untried = list(self._untried())
            return self._rng.sample(untried, min(count, len(untried)))
        found: dict[int, None] = {}
        while len(found) < count:
            if (index := self._rng.randrange(size)) not in self._tried:
                found[index] = None
        return list(found)


def _identity(record: Record) -> tuple[object, ...]:
    return record.timestamp, record.position


def all_failed(records: Sequence[Record]) -> Error:
    """The error for a tuning in which no trial succeeded, with the commonest reason."""
    kinds = Counter(record.error_no for record in records)
    commonest = next(r for r in records if r.error_no == kinds.most_common(1)[0][0])
    return Error(
        f"Every trial failed ({len(records)} in all). {commonest.key.name}: {commonest.error}",
        "The log has the reason for each. If the cause was not the template, start a new log.",
    )


class GridSearchTuner(Tuner):
    """Walks the grid in order."""

    def _choose(self, count: int) -> list[int]:
        return [index for index, _ in zip(self._untried(), range(count), strict=False)]


class RandomTuner(Tuner):
    """Draws configs at random."""

    def _choose(self, count: int) -> list[int]:
        return self._sample(count)


class XGBTuner(Tuner):
    """Tries what a model of the trials so far expects to be fastest.

    `share` is another `XGBTuner`, whose model this one then uses and improves.
    """

    #: The trials that the model needs before it knows more than chance.
    _WARM_UP = 8
    #: How many configs it scores for a batch.
    _POOL = 2048

    def __init__(self, task: Task, *, seed: int = 0, share: "XGBTuner | None" = None) -> None:
        super().__init__(task, seed=seed)
        if not isinstance(share, XGBTuner | None):
            raise Error(f"share is {type(share).__name__}.", "Give an earlier XGBTuner.")
        self._model: cost_model.CostModel = share._model if share else cost_model.CostModel()
        self._seconds: dict[int, float] = {}
        self._args = json.loads(task.key("").args)

    def _resume(self, earlier: store.Store, history: list[Record], machine: str) -> None:
        """A model that knows nothing yet learns from the same template on other arguments."""
        super()._resume(earlier, history, machine)
        if len(self._model):
            return
        own = self.task.key(machine)
        for record in history:
            key, alike = record.key, record.code_hash == self.task.code_hash
            if alike and key.machine == machine and key != own and not record.rematch:
                row = cost_model.features(key.name, json.loads(key.args), record.knobs)
                self._model.add(key, row, record.seconds)

    def _features(self, index: int) -> cost_model.Features:
        space = self.task.config_space
        row = cost_model.features(self.task.name, self._args, space.get(index))
        # Templates list their candidates in an order that means something, around a good default.
        pairs = zip(space.positions(index), space.positions(space.default), strict=True)
        for name, (position, default) in zip(space.candidates, pairs, strict=True):
            row[f"{name} from default"] = position - default
        return row

    def _learn(self, index: int, record: Record) -> None:
        if index not in self._seconds and not record.rematch:
            self._seconds[index] = record.seconds
            self._model.add(record.key, self._features(index), record.seconds)

    def _choose(self, count: int) -> list[int]:
        space = self.task.config_space
        leaders = sorted(self._seconds, key=self._seconds.__getitem__)[:3] or [space.default]
        near = [[i for i in space.neighbours(each) if i not in self._tried] for each in leaders]
        if len(self._model) < self._WARM_UP:
            close = self._rng.sample(near[0], min(count // 2, len(near[0])))
            return list(dict.fromkeys([*close, *self._sample(count)]))[:count]
        pool = list({*self._sample(self._POOL), *(index for each in near for index in each)})
        self._rng.shuffle(pool)
        rows = [self._features(index) for index in pool]
        scores = self._model.predict(self.records[0].key, rows, self._rng.randrange(1 << 30))
        ranked = [pool[at] for at in (-scores).argsort(kind="stable")]
        # Trees cannot tell what they have not seen, so some trials go to values that are new or
        # that stand next to the leader, each in the company that the model likes best.
        seen = {pair for index in self._tried for pair in enumerate(space.positions(index))}
        chosen: list[int] = []
        for turn in range(self.trials, self.trials + count):
            left = (index for index in ranked if index not in chosen)
            if turn % 4 == 1:
                left = (i for i in left if not seen.issuperset(enumerate(space.positions(i))))
            elif turn % 4 == 3:
                left = (index for index in left if index in near[0])
            pick = next(left, None)
            chosen.append(next(i for i in ranked if i not in chosen) if pick is None else pick)
            seen.update(enumerate(space.positions(chosen[-1])))
        return chosen
