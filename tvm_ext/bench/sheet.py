"""The results of an A/B benchmark, as a table, JSON and CSV. docs/bench.md defines them."""

import csv
import io
import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from tvm_ext.bench import ratios
from tvm_ext.bench.contest import Conditions
from tvm_ext.support.tables import aligned

FORMAT = 1
EMULATED = "This board is emulated: these times say nothing about real hardware."
_COLUMNS = (
    *("layer", "workload", "contestant", "median", "fastest", "slowest", "kernel"),
    *("gflops", "gbytes_per_second", "speed", "speed_low", "speed_high", "verdict", "failure"),
)
#: A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass
class Row:
    """One contestant's seconds in each round: in all, and without conversions."""

    name: str
    rounds: list[float] = field(default_factory=list)
    kernel: list[float] = field(default_factory=list)
    failure: str = ""


@dataclass
class Match:
    """The contestants on one workload. The first that ran is the baseline."""

    title: str
    workload: str
    rows: list[Row]
    flops: int = 0
    #: Of the input and the output, for an operator that does little arithmetic.
    bytes: int = 0

    def results(self) -> Iterator[dict[str, Any]]:
        """Each row's figures, under the names of `_COLUMNS`."""
        baseline = next((row for row in self.rows if not row.failure), None)
        for row in self.rows:
            cells: dict[str, Any] = dict.fromkeys(_COLUMNS)
            cells |= {"layer": self.title, "workload": self.workload, "contestant": row.name}
            cells["failure"] = row.failure
            if baseline and not row.failure:
                cells |= self._figures(row, baseline)
            yield cells

    def _figures(self, row: Row, baseline: Row) -> dict[str, Any]:
        median, speed = statistics.median(row.rounds), ratios.of(baseline.rounds, row.rounds)
        bounded = row is not baseline and speed.high < math.inf
        return {
            "median": median,
            "fastest": min(row.rounds),
            "slowest": max(row.rounds),
            "kernel": statistics.median(row.kernel or row.rounds),
            "gflops": self.flops / median / 1e9 or None,
            "gbytes_per_second": self.bytes / median / 1e9 or None,
            "speed": speed.median,
            "speed_low": speed.low if bounded else None,
            "speed_high": speed.high if bounded else None,
            "verdict": "baseline" if row is baseline else speed.verdict,
        }


@dataclass
class Sheet:
    """A finished benchmark."""

    source: str
    hardware: str
    matches: list[Match]
    emulated: bool = False
    conditions: Conditions = field(default_factory=Conditions)

    def advice(self) -> list[str]:
        """A line that asks for more rounds, if they are needed."""
        verdicts = (result["verdict"] for match in self.matches for result in match.results())
        rounds = (len(row.rounds) for match in self.matches for row in match.rows)
        return ratios.advice(verdicts, max(rounds, default=0))

    @property
    def headings(self) -> tuple[str, ...]:
        """The headings of `cells`."""
        unit = "emulated µs" if self.emulated else "µs"
        return ("", f"median {unit}", "range", "kernel alone", "rate", "speed", "95% CI", "")


def cells(result: dict[str, Any]) -> tuple[str, ...]:
    """One row as text."""
    if result["median"] is None:
        return (result["contestant"], "", "", "", "", "", "", result["failure"])
    median, fastest, slowest, kernel = (
        f"{result[key] * 1e6:.{1 if result[key] < 1e-3 else 0}f}" for key in _COLUMNS[3:7]
    )
    rates = zip((result["gflops"], result["gbytes_per_second"]), ("GFLOP/s", "GB/s"), strict=True)
    rate = next((f"{value:.1f} {unit}" for value, unit in rates if value), "")
    speed = ratios.Ratio(result["speed"], result["speed_low"], result["speed_high"] or math.inf)
    figures = (median, f"{fastest}-{slowest}", kernel, rate, f"{ratios.number(speed.median)}x")
    return (result["contestant"], *figures, speed.interval, result["verdict"])


def table(sheet: Sheet) -> str:
    """For a terminal."""
    lines = [f"{sheet.source} on {sheet.hardware}", str(sheet.conditions)]
    for match in sheet.matches:
        rows = [sheet.headings, *map(cells, match.results())]
        lines += ["", f"{match.title}: {match.workload}", *aligned(rows)]
    lines += sheet.advice()
    return "\n".join([*lines, EMULATED] if sheet.emulated else lines)


def as_json(sheet: Sheet) -> dict[str, Any]:
    """Everything that was measured. Times are in seconds."""
    results = [
        result | {"rounds": row.rounds}
        for match in sheet.matches
        for row, result in zip(match.rows, match.results(), strict=True)
    ]
    facts = {"source": sheet.source, "hardware": sheet.hardware, "emulated": sheet.emulated}
    return {"format": FORMAT, **facts, **asdict(sheet.conditions), "results": results}


def as_csv(sheet: Sheet) -> str:
    """A line for each contestant of each match. Times are in seconds."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*_COLUMNS, "emulated"])
    for match in sheet.matches:
        for result in match.results():
            writer.writerow([*map(_as_text, result.values()), sheet.emulated])
    return text.getvalue()


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and (cell.startswith(_FORMULA) or cell.lstrip()[:1] == "=")
    return f"'{cell}" if is_formula else cell
