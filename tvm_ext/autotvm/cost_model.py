"""Gradient-boosted trees that guess which configs are fast, from every task measured so far."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import ModuleType

import numpy as np

from tvm_ext.support.errors import Error

Features = dict[str, float]

_SETTINGS = {
    "max_depth": 4,
    "eta": 0.25,
    "min_child_weight": 0.1,
    "lambda": 0.3,
    "subsample": 0.8,
    "colsample_bynode": 0.6,
    "max_bin": 64,
    # More threads would gain nothing on so few rows, and would spin while kernels are timed.
    "nthread": 1,
    "verbosity": 0,
}
_TREES = 40
_MOST_ROWS = 1500
#: How much the rows of other tasks together count beside the task's own.
_FOREIGN_ROWS_WORTH = 6


def features(name: str, args: object, knobs: Mapping[str, object]) -> Features:
    """Numbers for a config. They go by the knobs' names, which related templates share."""
    found = {f"is {name}": 1.0, **dict(_numbers("args", args))}
    for knob, value in knobs.items():
        found.update(_numbers(knob, value))
    return found


def _numbers(name: str, value: object) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        if math.isfinite(value) and abs(value) < 1e30:
            yield name, float(value)
    elif isinstance(value, dict):
        for field, each in value.items():
            yield from _numbers(f"{name}.{field}", each)
    elif isinstance(value, list):
        for position, each in enumerate(value):
            yield from _numbers(f"{name}.{position}", each)
        if value and all(isinstance(each, int) for each in value):
            yield from _numbers(f"{name}.product", math.prod(value))
    else:
        yield f"{name} is {value}", 1.0


class CostModel:
    """Predicts a config's speed as a share of its task's best, so that tasks compare."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, list[tuple[Features, float]]] = defaultdict(list)

    def add(self, task: Hashable, row: Features, seconds: float) -> None:
        """Learn from a trial. A failed one takes infinitely long."""
        self._rows[task].append((row, seconds))

    def __len__(self) -> int:
        return sum(len(rows) for rows in self._rows.values() if len(rows) > 1)

    def predict(self, task: Hashable, rows: Sequence[Features], seed: int) -> np.ndarray:
        """A score for each of the task's `rows`; higher is faster."""
        xgboost = _xgboost()
        own = self._labelled(task)
        others = [row for each in self._rows if each != task for row in self._labelled(each)]
        others = others[-_MOST_ROWS:]
        known = own + others
        if not known:
            return np.zeros(len(rows))
        columns = {name: at for at, name in enumerate(sorted({n for r, _ in known for n in r}))}
        labels = np.array([label for _, label in known])
        foreign = min(_FOREIGN_ROWS_WORTH / max(len(others), 1), 0.5)
        # What matters is the order among the fast ones.
        weights = np.array([1.0] * len(own) + [foreign] * len(others)) * (0.2 + labels**2)
        matrix = _matrix([row for row, _ in known], columns)
        data = xgboost.DMatrix(matrix, labels, weight=weights, nthread=1)
        booster = xgboost.train({**_SETTINGS, "seed": seed}, data, _TREES)
        return np.asarray(booster.inplace_predict(_matrix(rows, columns)))

    def _labelled(self, task: Hashable) -> list[tuple[Features, float]]:
        rows = self._rows.get(task, [])
        best = min((seconds for _, seconds in rows), default=math.inf)
        if len(rows) < 2 or best == math.inf:
            return []
        return [(row, best / seconds) for row, seconds in rows]


def _matrix(rows: Sequence[Features], columns: Mapping[str, int]) -> np.ndarray:
    matrix = np.full((len(rows), len(columns)), -1, np.float32)
    for line, row in zip(matrix, rows, strict=True):
        for name, value in row.items():
            if name in columns:
                line[columns[name]] = value
    return matrix


def _xgboost() -> ModuleType:
    try:
        import xgboost
    except (ImportError, ValueError) as error:
        raise Error(
            f"XGBoost cannot be loaded: {error}",
            "Run: pip install xgboost-cpu. Or use the random tuner.",
        ) from error
    return xgboost
