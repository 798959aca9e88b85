"""Decides who is timed again against the default, once the search of a layer is over."""

from collections.abc import Mapping, Sequence

from tvm_ext.autotvm.task_kinds import Task
from tvm_ext.autotvm.trials import Candidate, Trials
from tvm_ext.records import store
from tvm_ext.records.record import Record

History = Mapping[Task, Sequence[Record]]

_CHALLENGERS = 4
#: A time this far above the default's may still be the faster one, if the clock drifted.
_HOPE = 1.15


def is_due(history: History) -> bool:
    """Whether a trial has succeeded since the last rematch, and there is a choice to make."""
    records = [record for each in history.values() for record in each if not record.error_no]
    last = max((record.timestamp for record in records if record.rematch), default=0)
    has_choice = len(history) > 1 or any(not record.is_default for record in records)
    return has_choice and any(record.timestamp > last for record in records)


def default_of(history: History) -> Task | None:
    """The first task whose default config is not known to fail."""
    for task, records in history.items():
        if not any(record.is_default and record.error_no for record in records):
            return task
    return None


def hold(trials: Trials, history: History) -> list[Record]:
    """The records of a rematch between the default and the best of `history`.

    `history` has the tasks of one layer, the default first.
    """
    timed = [(record, task) for task, each in history.items() for record in each]
    timed = sorted((pair for pair in timed if not pair[0].error_no), key=lambda p: p[0].seconds)
    if not timed:
        return []
    task = default_of(history)
    default = Candidate(task, {}) if task else _candidate(*timed[0])
    own = [record.seconds for record, each in timed if _candidate(record, each) == default]
    limit = _HOPE * max(own, default=timed[0][0].seconds)

    # The winners of earlier rematches defend their places, and twins have equal costs.
    by_name = {each.name: each for each in history}
    standing = store.winners({each.name: records for each, records in history.items()})
    champions = [(record, by_name[name]) for name, (_, record) in standing.items()]
    champions = [pair for pair in champions if pair[0].rematch and pair[0].rematch.ratio < 1]
    distinct: dict[tuple[float, ...], tuple[Record, Task]] = {}
    for pair in timed:
        distinct.setdefault(tuple(pair[0].costs), pair)
    hopeful = [pair for pair in distinct.values() if pair[0].seconds <= limit]
    challengers: list[Candidate] = []
    for candidate in (_candidate(*pair) for pair in [*champions, *hopeful]):
        if candidate != default and candidate not in challengers:
            challengers.append(candidate)
    challengers = challengers[: _CHALLENGERS + len(champions)]

    # One that suits other layouts may win where it saves a conversion.
    for record, each in timed:
        entered = [default, *challengers]
        if _form(each) not in {_form(candidate.task) for candidate in entered}:
            challengers.append(_candidate(record, each))
    return trials.rematch(default, challengers) if challengers else []


def _candidate(record: Record, task: Task) -> Candidate:
    return Candidate(task, {} if record.is_default else record.knobs)


def _form(task: Task) -> tuple[object, ...]:
    it = getattr(task, "implementation", None)
    return (it.layout, it.out_layout, it.fuses) if it else ()
