"""Ratios of times that were taken in turns, and how far they can be trusted."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_CONFIDENCE = 0.95
#: However steady, a smaller difference may come from where code and data happen to lie.
_NEGLIGIBLE = 1.02


@dataclass(frozen=True)
class Ratio:
    """The median ratio, and its 95% confidence interval: unbounded with fewer than six rounds."""

    median: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """ "faster", "slower" or "tie", for a ratio of speeds; or "unsure" without an interval."""
        if self.high == math.inf:
            return "unsure"
        if self.low <= 1 <= self.high or 1 / _NEGLIGIBLE < self.median < _NEGLIGIBLE:
            return "tie"
        return "faster" if self.median > 1 else "slower"

    @property
    def interval(self) -> str:
        """The interval as text."""
        return "" if self.high == math.inf else f"{number(self.low)}-{number(self.high)}"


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
