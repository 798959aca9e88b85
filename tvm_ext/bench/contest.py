"""What a benchmark is asked, and what it finds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm.target import Target

from tvm_ext import targets, zoo
from tvm_ext.accuracy.bounds import TOLERANCE, Verdict
from tvm_ext.records import record, store

TURN_SECONDS = 0.4
OURS = "tvm_ext"
#: Ours without the target's libraries, and ours without tuning records.
NO_LIBS, NO_RECORDS = "no-libs", "no-records"


@dataclass(frozen=True)
class Contest:
    """The model and the settings that all contestants share."""

    source: str
    shapes: Mapping[str, Sequence[int | str]] | None = None
    target: str | None = None
    threads: int | None = None
    winograd: bool = True
    plugins: Sequence[str] = ()
    #: The paths of tuning logs.
    records: Sequence[str] = ()
    #: Further options of `tvm_ext.target`.
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_builtin(self) -> bool:
        return zoo.is_builtin(self.source) and not Path(self.source).is_file()

    @property
    def format(self) -> str:
        """The file's extension; but "onnx" for a built-in model, and for Caffe's translation."""
        suffix = Path(self.source).suffix.lower().lstrip(".")
        return "onnx" if self.is_builtin or suffix in ("caffemodel", "prototxt") else suffix

    def local_target(self, threads: int | None) -> Target:
        """The target on this machine."""
        spec = self.target or "host"
        return targets.target(spec, threads=threads, winograd=self.winograd, **self.options)


@dataclass(frozen=True)
class Conditions:
    """What our own builds could draw on."""

    libs: Sequence[str] = ()
    tf32: bool = False
    #: The tuning logs in force that have records of this hardware.
    records: Sequence[str] = ()
    precision: str = "float32"

    @classmethod
    def of(cls, target: Target) -> "Conditions":
        sources = [each.source for each in store.in_force(record.machine(target))]
        precision = targets.precision(target)
        return cls(targets.libs(target), precision == "tf32", sources, precision)

    def __str__(self) -> str:
        libs, records = (", ".join(each) or "none" for each in (self.libs, self.records))
        reduced = f" Precision: {self.precision}." * (self.precision != "float32")
        return f"Libraries: {libs}. Tuning records: {records}.{reduced}"


@dataclass
class Entry:
    """One contestant. `rounds` holds its median seconds in each round."""

    name: str
    version: str = ""
    setup_seconds: float = 0.0
    rounds: list[float] = field(default_factory=list)
    #: max |out - ref| / max |ref|, and the verdict on the worst output. The reference has neither.
    error: float | None = None
    verdict: Verdict | None = None
    failure: str = ""

    @property
    def is_wrong(self) -> bool:
        """Whether its outputs are beyond their bound."""
        return self.verdict is not None and not self.verdict.ok

    @property
    def median(self) -> float:
        """Seconds for one run."""
        return statistics.median(self.rounds)


@dataclass
class Outcome:
    """A finished benchmark. The first entry is ours; errors are against `reference`."""

    source: str
    hardware: str
    threads: int
    reference: str
    entries: list[Entry]
    emulated: bool = False
    quantized: bool = False
    #: The bound on the errors of a model that is not quantized.
    tolerance: float = TOLERANCE
    conditions: Conditions = field(default_factory=Conditions)
