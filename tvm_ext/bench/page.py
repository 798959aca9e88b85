"""The results of a benchmark as one HTML page, which runs no script and loads nothing."""

from html import escape
from typing import Any

from tvm_ext.bench import sheet as sheets
from tvm_ext.bench.sheet import Match, Sheet

_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 88em; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; margin-bottom: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.05em; margin: 2em 0 .4em; overflow-wrap: anywhere; }
h2 small, p { font-weight: normal; opacity: .75; }
section { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .3em .6em; border-bottom: 1px solid var(--line); text-align: right; }
tbody th, td { white-space: nowrap; }
th:first-child, td:last-child, td[colspan] { text-align: left; }
tbody th { font-weight: normal; width: 13em; }
td[colspan] { white-space: normal; opacity: .75; }
.chart { width: 28%; min-width: 8em; }
svg { display: block; width: 100%; height: 1.1em; }
rect { fill: #8a94a0; }
.baseline rect { fill: #3577c9; }
.faster rect { fill: #1f9d6b; }
.slower rect { fill: #dd8a2b; }
line { stroke: currentColor; stroke-width: 2; }
.warning { opacity: 1; padding: .5em 1em; border-left: 4px solid #dd8a2b; }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_METHOD = (
    "Bars show speed beside the baseline, so longer is better, and whiskers its 95% confidence "
    "interval. Contestants took turns, and their outputs were checked first. Times include any "
    "layout conversions that a contestant needs."
)


def render(sheet: Sheet) -> str:
    """The whole page."""
    title = escape(sheet.source)
    warnings = [sheets.EMULATED] * sheet.emulated + sheet.advice()
    lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>tvm-ext bench: {title}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{title}</h1><p>{escape(sheet.hardware)}</p>",
        f"<p>{escape(str(sheet.conditions))}</p>",
        *(f'<p class="warning">{each}</p>' for each in warnings),
        f"<p>{_METHOD}</p>",
        *(_section(match, sheet.headings) for match in sheet.matches),
        "</body></html>",
    ]
    return "\n".join(lines) + "\n"


def _section(match: Match, headings: tuple[str, ...]) -> str:
    results = list(match.results())
    scale = 1.01 * max(result["speed_high"] or result["speed"] or 1 for result in results)
    head = "".join(f"<th>{each}</th>" for each in ("", "", *headings[1:]))
    body = "\n".join(_row(result, scale) for result in results)
    return (
        f"<h2>{escape(match.title)} <small>{escape(match.workload)}</small></h2>\n"
        f"<section><table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table></section>"
    )


def _row(result: dict[str, Any], scale: float) -> str:
    name, *rest = map(escape, sheets.cells(result))
    if result["median"] is None:
        return f'<tr><th>{name}</th><td colspan="{len(rest) + 1}">{rest[-1]}</td></tr>'
    shapes = f'<rect width="{result["speed"] / scale:.2%}" height="100%" rx="2"/>'
    if result["speed_high"]:
        low, high = (f"{result[key] / scale:.2%}" for key in ("speed_low", "speed_high"))
        shapes += f'<line x1="{low}" x2="{high}" y1="50%" y2="50%"/>'
    chart = f'<td class="chart"><svg role="img" aria-label="{rest[4]}">{shapes}</svg></td>'
    figures = "".join(f"<td>{each}</td>" for each in rest)
    return f'<tr class="{result["verdict"]}"><th>{name}</th>{chart}{figures}</tr>'
