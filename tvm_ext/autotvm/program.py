"""A candidate kernel with all that it takes to run it and to check it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tvm import tirx

from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config


@dataclass(frozen=True)
class Check:
    """The outputs that a kernel must give. `expected` are plain, and its own are in `layouts`."""

    expected: list[np.ndarray]
    tolerance: float
    layouts: Sequence[str] = ()

    def complaint(self, outputs: list[np.ndarray]) -> str:
        """What is wrong with `outputs`, or nothing."""
        own = itertools.chain(self.layouts, itertools.repeat(layouts.PLAIN))
        for out, ref in zip(outputs, self.expected, strict=True):
            out = layouts.restore(out, next(own), ref.shape).astype(np.float64)
            ref = ref.astype(np.float64)
            if out.size != ref.size:
                return f"the output has the shape {out.shape}, not {ref.shape}"
            out, finite = out.reshape(ref.shape), np.isfinite(ref)
            error = math.inf
            if np.array_equal(out[~finite], ref[~finite], equal_nan=True):
                scale = max(np.abs(ref[finite]).max(initial=0), 1e-30)
                error = np.abs(out[finite] - ref[finite]).max(initial=0) / scale
            if math.isnan(error):
                return "the output has a NaN, or is partly unwritten"
            if error > self.tolerance:
                return f"the output is off by {error:.1e}, and {self.tolerance:g} is allowed"
        return ""


@dataclass(frozen=True)
class Program:
    """A PrimFunc and its arguments. `weights` and `outputs` are positions among those."""

    cfg: Config
    func: tirx.PrimFunc
    arguments: list[np.ndarray]
    outputs: list[int]
    weights: list[int] = field(default_factory=list)
    layouts: list[str] | None = None


@dataclass(frozen=True)
class Built:
    """A `Program` in a folder: the library, and a file for each argument."""

    library: Path
    arguments: list[Path]
    outputs: list[int]
    weights: list[int]


@dataclass(frozen=True)
class Outcome:
    """The seconds of one run in each round, or why there are none."""

    costs: list[float]
    error_no: int = 0
    error: str = ""


def unwritten(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An output before the kernel runs, so that what it leaves out shows."""
    return np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 101, dtype)
