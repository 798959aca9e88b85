"""What a benchmark is asked, and what it finds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: The bound on max |out - ref| / max |ref| for a whole float32 model.
TOLERANCE = 5e-4
TF32_TOLERANCE = 2e-2
TURN_SECONDS = 0.4
OURS = "tvm_ext"
#: Ours without the target's libraries, and ours without tuning records.
NO_LIBS, NO_RECORDS = "no-libs", "no-records"


@dataclass(frozen=True)
class Contest:
    """The model and the settings that all contestants share."""

    source: str
    shapes: Any = None
    target: str | None = None
    threads: int | None = None
    winograd: bool = True
    plugins: Sequence[str] = ()
    #: The paths of tuning logs.
    records: Sequence[str] = ()
    #: Further options of `tvm_ext.target`.
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Entry:
    """One contestant. `rounds` holds its median seconds in each round."""

    name: str
    version: str = ""
    setup_seconds: float = 0.0
    rounds: list[float] = field(default_factory=list)
    error: float | None = None
    failure: str = ""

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
    #: Rounding differences grow through a quantized model, so the bound does not apply to it.
    quantized: bool = False
    #: The bound on the errors.
    tolerance: float = TOLERANCE


def relative_error(outputs: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> float:
    """The worst max |out - ref| / max |ref| over the outputs; infinite if they do not pair up."""
    if [each.size for each in outputs] != [each.size for each in references]:
        return math.inf
    worst = 0.0
    for pair in zip(outputs, references, strict=True):
        out, ref = (np.asarray(each, np.float64).reshape(-1) for each in pair)
        finite = np.isfinite(ref)
        if (
            not np.array_equal(out[~finite], ref[~finite], equal_nan=True)
            or np.isnan(out[finite]).any()
        ):
            return math.inf
        scale = max(np.abs(ref[finite]).max(initial=0), 1e-30)
        worst = max(worst, float(np.abs(out[finite] - ref[finite]).max(initial=0) / scale))
    return worst
