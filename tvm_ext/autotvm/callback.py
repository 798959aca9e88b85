"""Callbacks for `Tuner.tune`. Each is called with the tuner and a trial's record."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tvm_ext.records import log
from tvm_ext.records.record import Record
from tvm_ext.support import files
from tvm_ext.support.errors import Error
from tvm_ext.support.files import PathLike

if TYPE_CHECKING:
    from tvm_ext.autotvm.tuner import Tuner

__all__ = ["log_to_file", "progress_bar"]

_BAR_WIDTH = 20


class LogToFile:
    """What `log_to_file` returns."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"A log cannot be {type(path).__name__}.", "Give its path.")
        files.check_writable(path)
        self.path = path

    def __call__(self, tuner: "Tuner", record: Record) -> None:
        self.append([record])

    def append(self, records: Sequence[Record]) -> None:
        """Write `records` to the disk."""
        log.append(self.path, records)

    def history(self) -> list[Record]:
        """The records so far. This also keeps us from appending to a file that is no log."""
        return log.read(self.path) if os.access(self.path, os.F_OK) else []


def log_to_file(path: PathLike) -> LogToFile:
    """Append each record to the log at `path`, and go on from those that it has."""
    return LogToFile(path)


def progress_bar(total: int, prefix: str = "") -> Callable[["Tuner", Record], None]:
    """Show the trials done and the best time on stderr; off a terminal, at every tenth of them."""
    start = time.monotonic()

    def show(tuner: "Tuner", record: Record) -> None:
        last = tuner.trials >= min(total, tuner.n_trial) or not tuner.has_next()
        redraws = sys.stderr.isatty()
        if not (redraws or last or tuner.trials % max(total // 10, 1) == 0):
            return
        bar = "#" * min(_BAR_WIDTH * tuner.trials // max(total, 1), _BAR_WIDTH)
        best = min(each.seconds for each in tuner.records)
        rate = f", {tuner.task.flop / best / 1e9:.1f} GFLOP/s" if tuner.best_flops else ""
        found = f"best {best * 1e6:.1f} us{rate}" if tuner.best_record else "none works yet"
        line = f"{prefix} [{bar:{_BAR_WIDTH}}] {tuner.trials}/{total}  {found}".strip()
        line += f"  {time.monotonic() - start:.0f} s"
        end = "\r" if redraws and not last else "\n"
        print(line + "\x1b[K" * redraws, end=end, file=sys.stderr, flush=True)

    return show
