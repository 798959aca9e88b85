"""The table that ends a model's tuning: each layer before and after."""

import math
from collections import Counter
from collections.abc import Sequence

from tvm_ext.autotvm import rematch
from tvm_ext.autotvm.campaign import Group
from tvm_ext.records import store
from tvm_ext.records.record import ErrorNo, Record
from tvm_ext.support.tables import aligned

_HEADINGS = ("layer", "workload", "trials", "before", "us", "after", "us", "speed-up")
_FAILURES: dict[int, str] = {
    ErrorNo.COMPILE_HOST: "did not build",
    ErrorNo.RUNTIME_DEVICE: "crashed",
    ErrorNo.WRONG_ANSWER: "gave a wrong output",
    ErrorNo.BUILD_TIMEOUT: "took too long to build",
    ErrorNo.RUN_TIMEOUT: "took too long to run",
}


def table(groups: Sequence[Group]) -> str:
    """A row for each distinct layer, and the sums over all layers."""
    rows: list[tuple[str, ...]] = [_HEADINGS]
    before = after = 0.0
    for group in groups:
        count = len(group.layers)
        name = group.layers[0][:32] + (f" (x{count})" if count > 1 else "")
        start = (name, str(group.workload)[:64], str(group.trials))
        default = group.tuners[0].task.name
        best = store.winners({task.name: records for task, records in group.history.items()})
        if not best:
            rows.append((*start, default, "failed" if group.trials else "not timed", "", "", ""))
            continue
        winner = min(best.values(), key=lambda pair: pair[0])[1]
        old, new = _default_seconds(group, winner), winner.seconds
        if old == math.inf:
            rows.append((*start, default, "failed", winner.key.name, f"{new * 1e6:.1f}", ""))
            continue
        before, after = before + count * old, after + count * new
        rows.append((*start, default, *_compared(old, winner.key.name, new)))
    if before:
        rows.append(
            ("all", "", str(sum(g.trials for g in groups)), "", *_compared(before, "", after))
        )
    return "\n".join(aligned(rows))


def _default_seconds(group: Group, winner: Record) -> float:
    """The default's time when the winner was timed."""
    if rematch.default_of(group.history) is not group.tuners[0].task:
        return math.inf
    if winner.rematch:
        return winner.rematch.seconds
    return min((r.seconds for r in group.tuners[0].records if r.is_default), default=math.inf)


def _compared(old: float, name: str, new: float) -> tuple[str, ...]:
    return f"{old * 1e6:.1f}", name, f"{new * 1e6:.1f}", f"{old / new:.2f}x"


def failures(records: Sequence[Record]) -> list[str]:
    """A line for each way in which an implementation failed, with an example of the reason."""
    failed = [record for record in records if record.error_no in _FAILURES]
    counts = Counter((record.key.name, record.error_no) for record in failed)
    reasons = {(record.key.name, record.error_no): record.error for record in failed}
    return [
        f"{count} of the trials of {name} {_FAILURES[error_no]}: {reasons[name, error_no]}"
        for (name, error_no), count in counts.most_common()
    ]
