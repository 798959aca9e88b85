"""Using tuning logs: applying, reading, merging and cutting them."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tvm_ext.records import log, store
from tvm_ext.records.record import ErrorNo, Record
from tvm_ext.support import files
from tvm_ext.support.errors import Error
from tvm_ext.support.files import PathLike

__all__ = ["ErrorNo", "Record", "apply_history_best", "load_from_file", "merge", "pick_best"]


def apply_history_best(records: Any) -> contextlib.AbstractContextManager[None]:
    """Within this block, compiles and templates take the best of `records`.

    That is the path of a log, or a list of paths or of records. It steers `tvm.compile` too.
    """
    return store.applying(store.load([] if records is None else records))


def load_from_file(path: PathLike) -> list[Record]:
    """Every record of a log."""
    return log.read(path)


def merge(logs: PathLike | Iterable[PathLike], output: PathLike, *, best: bool = False) -> int:
    """Add the records of `logs` to `output`, each once. Returns how many it then has.

    With `best`, keep only those that a compile can choose. `output` may be one of `logs`.
    """
    paths = list(logs) if isinstance(logs, Iterable) and not isinstance(logs, str) else [logs]
    if not paths:
        raise Error("There is no log to merge.")
    records = [record for path in paths for record in log.read(path)]
    files.check_writable(output)
    with log.locked(output):
        records = list({log.text([r]): r for r in [*log.read(output), *records]}.values())
        records = _best(records) if best else records
        with files.atomic_path(Path(output)) as staged:
            staged.write_text(log.text(records))
    return len(records)


def pick_best(logs: PathLike | Iterable[PathLike], output: PathLike) -> int:
    """`merge`, keeping the best record of each implementation on each workload and machine."""
    return merge(logs, output, best=True)


def _best(records: list[Record]) -> list[Record]:
    """One for each form of each task. Even a failed one shows that its template was tried."""
    groups = defaultdict(list)
    for record in records:
        groups[record.key, record.code_hash].append(record)
    kept = []
    for (key, _), group in groups.items():
        winner = store.winners({key.name: group}).get(key.name)
        kept.append(winner[1] if winner else max(group, key=lambda record: record.timestamp))
    return kept
