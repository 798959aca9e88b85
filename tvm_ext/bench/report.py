"""A benchmark's outcome as a table and as JSON."""

import math
from dataclasses import asdict
from typing import Any

from tvm_ext.bench import ratios, sheet
from tvm_ext.bench.contest import OURS, Entry, Outcome
from tvm_ext.support.tables import aligned

FORMAT = 1


def speedup(outcome: Outcome, entry: Entry) -> float:
    """How many times as fast as `entry` we are: the median of the ratios within each round."""
    return _ratio(outcome, entry).median


def _ratio(outcome: Outcome, entry: Entry) -> ratios.Ratio:
    return ratios.of(entry.rounds, outcome.entries[0].rounds)


def problem(outcome: Outcome) -> str:
    """Why the timings should not be believed, if there is a reason."""
    ours = outcome.entries[0]
    if ours.failure:
        return f"tvm_ext failed: {ours.failure}"
    if ours.error is None:
        return "No rival ran, so the outputs were not checked."
    if differs(outcome, ours):
        return f"Our outputs differ from {outcome.reference}'s by {ours.error:.1e}."
    return ""


def differs(outcome: Outcome, entry: Entry) -> bool:
    """Whether the outputs of `entry` are beyond the bound."""
    bound = math.inf if outcome.quantized else outcome.tolerance
    return entry.error is not None and not entry.error < bound


def table(outcome: Outcome) -> str:
    """One row for each contestant."""
    unit = "emulated ms" if outcome.emulated else "ms"
    rows = [("", f"median {unit}", "range", "tvm_ext is", "95% CI", "set-up s", "outputs")]
    for entry in outcome.entries:
        if entry.failure or outcome.entries[0].failure:
            rows.append((entry.name, "", "", "", "", "", f"failed: {entry.failure}"))
            continue
        checked = "the reference" if entry.error is None else f"error {entry.error:.1e}"
        ratio = _ratio(outcome, entry)
        verdict = f"{ratio.median:.2f}x as fast" + ": a tie" * (ratio.verdict == "tie")
        rows.append(
            (
                _label(entry),
                _milliseconds(entry.median),
                f"{_milliseconds(min(entry.rounds))}-{_milliseconds(max(entry.rounds))}",
                *(("", "") if entry.name == OURS else (verdict, ratio.interval)),
                f"{entry.setup_seconds:.1f}",
                checked + (", WRONG" if differs(outcome, entry) else ""),
            )
        )
    lines = [f"{outcome.source}, {outcome.threads} threads on {outcome.hardware}", *aligned(rows)]
    if outcome.emulated:
        lines.append(sheet.EMULATED)
    if outcome.quantized:
        lines.append("The model is quantized, so rounding differences between runtimes can grow.")
    return "\n".join(lines)


def _label(entry: Entry) -> str:
    return "tvm (stock)" if entry.name == "tvm" else entry.name


def as_sheet(outcome: Outcome) -> sheet.Sheet:
    """The form that CSV and HTML are made from."""
    rows = []
    for entry in outcome.entries:
        wrong = f"its outputs are off by {entry.error:.1e}" if differs(outcome, entry) else ""
        failure = entry.failure or wrong
        rows.append(sheet.Row(_label(entry), entry.rounds, [], failure and f"failed: {failure}"))
    match = sheet.Match("whole model", f"{outcome.threads} threads", rows)
    return sheet.Sheet(outcome.source, outcome.hardware, [match], outcome.emulated)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f}"


def as_json(outcome: Outcome) -> dict[str, Any]:
    """Everything that was measured. Times are in seconds."""
    data = {"format": FORMAT, **asdict(outcome)}
    for entry, fields in zip(outcome.entries, data["entries"], strict=True):
        ran = not entry.failure and not outcome.entries[0].failure
        fields["median"] = entry.median if ran else None
        fields["speedup"] = speedup(outcome, entry) if ran else None
        ratio = _ratio(outcome, entry) if ran and entry.name != OURS else None
        fields["speedup_interval"] = [ratio.low, ratio.high] if ratio and ratio.interval else None
        fields["wrong"] = differs(outcome, entry)
        fields["error"] = entry.error if entry.error != math.inf else None
    return data
