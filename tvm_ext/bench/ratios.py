"""Ratios of times that were taken in turns, and how far they can be trusted."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_CONFIDENCE = 0.95
#: However steady, a smaller difference may come from where code and data happen to lie.
_NEGLIGIBLE = 1.02
#: An interval that reaches further leaves room for a difference that matters, so it is no tie.
_CLOSE = 1.1
_FEWEST_ROUNDS = 9
#: The verdicts without an interval, and with too wide a one.
UNDECIDED = ("unsure", "inconclusive")


@dataclass(frozen=True)
class Ratio:
    """The median ratio, and its 95% confidence interval: unbounded with fewer than six rounds."""

    median: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """For a ratio of speeds: "faster", "slower" or "tie", or else one of `UNDECIDED`."""
        if self.high == math.inf:
            return "unsure"
        if self.low <= 1 <= self.high or 1 / _NEGLIGIBLE < self.median < _NEGLIGIBLE:
            return "tie" if self.low >= 1 / _CLOSE and self.high <= _CLOSE else "inconclusive"
        return "faster" if self.median > 1 else "slower"

    @property
    def interval(self) -> str:
        """The interval as text."""
        return "" if self.high == math.inf else f"{number(self.low)}-{number(self.high)}"


def advice(verdicts: Iterable[str], rounds: int) -> list[str]:
    """A line that asks for more rounds, if some of `verdicts` need them."""
    if not set(verdicts) & set(UNDECIDED):
        return []
    # Four times the rounds halve an interval.
    more = max(4 * rounds, _FEWEST_ROUNDS)
    return [f"Some comparisons are undecided. Try --rounds {more}, on a quiet machine."]


def number(ratio: float) -> str:
    """A ratio with at least two significant digits."""
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"


def of(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """The ratios within each round. The interval is the sign test's, which assumes no shape."""
    ratios = sorted(a / b for a, b in zip(numerators, denominators, strict=False))
    count, dropped, tail = len(ratios), -1, 0.0
    while (tail := tail + math.comb(count, dropped + 1) / 2**count) <= (1 - _CONFIDENCE) / 2:
        dropped += 1
    bounds = (ratios[dropped], ratios[-1 - dropped]) if dropped >= 0 else (0.0, math.inf)
    return Ratio(statistics.median(ratios), *bounds)
