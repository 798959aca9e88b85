"""A benchmark's outcome as a table and as JSON."""

import math
from dataclasses import asdict
from typing import Any

from tvm_ext.bench import ratios, sheet
from tvm_ext.bench.contest import OURS, Entry, Outcome
from tvm_ext.support.tables import aligned

FORMAT = 1
_QUALIFIERS = {"tie": ": a tie"} | {each: f": {each}" for each in ratios.UNDECIDED}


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
    if ours.is_wrong:
        return f"Our outputs differ from {outcome.reference}'s: {_checked(ours)}."
    return ""


def _checked(entry: Entry) -> str:
    if not (verdict := entry.verdict):
        return "the reference"
    return f"{verdict.measure} {verdict.error:.2g}, bound {verdict.bound:.2g}"


def table(outcome: Outcome) -> str:
    """One row for each contestant."""
    unit = "emulated ms" if outcome.emulated else "ms"
    rows = [("", f"median {unit}", "range", "tvm_ext is", "95% CI", "set-up s", "outputs")]
    verdicts: list[str] = []
    for entry in outcome.entries:
        if entry.failure or outcome.entries[0].failure:
            rows.append((entry.name, "", "", "", "", "", f"failed: {entry.failure}"))
            continue
        ratio = _ratio(outcome, entry)
        verdict = f"{ratio.median:.2f}x as fast{_QUALIFIERS.get(ratio.verdict, '')}"
        verdicts += [ratio.verdict] * (entry.name != OURS)
        rows.append(
            (
                _label(entry),
                _milliseconds(entry.median),
                f"{_milliseconds(min(entry.rounds))}-{_milliseconds(max(entry.rounds))}",
                *(("", "") if entry.name == OURS else (verdict, ratio.interval)),
                f"{entry.setup_seconds:.1f}",
                _checked(entry) + ", WRONG" * entry.is_wrong,
            )
        )
    title = f"{outcome.source}, {outcome.threads} threads on {outcome.hardware}"
    lines = [title, str(outcome.conditions), *aligned(rows)]
    lines += ratios.advice(verdicts, len(outcome.entries[0].rounds))
    if outcome.emulated:
        lines.append(sheet.EMULATED)
    if outcome.quantized:
        lines.append(
            "Noise saturates a quantized model, so real --inputs check its outputs better."
        )
    return "\n".join(lines)


def _label(entry: Entry) -> str:
    return "tvm (stock)" if entry.name == "tvm" else entry.name


def as_sheet(outcome: Outcome) -> sheet.Sheet:
    """The form that CSV and HTML are made from."""
    rows = []
    for entry in outcome.entries:
        wrong = f"its outputs are off: {_checked(entry)}" if entry.is_wrong else ""
        failure = entry.failure or wrong
        rows.append(sheet.Row(_label(entry), entry.rounds, [], failure and f"failed: {failure}"))
    match = sheet.Match("whole model", f"{outcome.threads} threads", rows)
    return sheet.Sheet(
        outcome.source, outcome.hardware, [match], outcome.emulated, outcome.conditions
    )


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f}"


def as_json(outcome: Outcome) -> dict[str, Any]:
    """Everything that was measured. Times are in seconds."""
    data = {"format": FORMAT, **asdict(outcome)}
    data |= data.pop("conditions")
    for entry, fields in zip(outcome.entries, data["entries"], strict=True):
        ran = not entry.failure and not outcome.entries[0].failure
        fields["median"] = entry.median if ran else None
        fields["speedup"] = speedup(outcome, entry) if ran else None
        ratio = _ratio(outcome, entry) if ran and entry.name != OURS else None
        fields["speedup_interval"] = [ratio.low, ratio.high] if ratio and ratio.interval else None
        fields["wrong"], fields["error"] = entry.is_wrong, _finite(entry.error)
        check, fields["verdict"] = fields["verdict"], ratio and ratio.verdict
        fields["check"] = check and check | {key: _finite(check[key]) for key in ("error", "bound")}
    return data


def _finite(number: float | None) -> float | None:
    return None if number == math.inf else number
