"""When two results agree. docs/checking.md has the table of bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.support.relax_utils import bindings, tensor_types

#: The bound on max |out - ref| / max |ref| for a whole float32 model.
TOLERANCE = 5e-4
_REDUCED_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Verdict:
    """One tensor against the reference's. `measure` says what `error` and `bound` are."""

    name: str
    error: float
    bound: float
    measure: str

    @property
    def ok(self) -> bool:
        return self.error <= self.bound


@dataclass(frozen=True)
class Judge:
    """Holds one model's results to their bounds."""

    tolerance: float
    is_quantized: bool

    @classmethod
    def of(cls, mod: tvm.IRModule, target: Target, is_quantized: bool) -> "Judge":
        reduced = targets.precision(target) != "float32" or dtypes(mod) & {"float16", "bfloat16"}
        return cls(_REDUCED_TOLERANCE if reduced else TOLERANCE, is_quantized)

    @property
    def kernel_sets(self) -> tuple[bool, ...]:
        """The references that `__call__` takes, as values of `plain`."""
        return (False, True) if self.is_quantized else (False,)

    def __call__(
        self, name: str, out: np.ndarray, ref: np.ndarray, other: np.ndarray | None = None
    ) -> Verdict:
        if (out.shape, out.dtype) != (ref.shape, ref.dtype):
            types = f"{out.dtype} {list(out.shape)} for {ref.dtype} {list(ref.shape)}"
            return Verdict(name, math.inf, 0, types)
        is_real = ref.dtype.kind not in "biu"
        if other is None or other.shape != ref.shape or not ref.size:
            if is_real:
                return Verdict(
                    name, relative_error([out], [ref]), self.tolerance, "max error / max value"
                )
            return Verdict(name, _share(out, ref), 0, "share that differs")
        if not is_real and ref.dtype not in (np.int8, np.uint8, np.int16):
            return Verdict(
                name, _share(out, ref), 0.001 + 3 * _share(other, ref), "share that differs"
            )
        return Verdict(name, _steps(out, ref), 1 + 3 * _steps(other, ref), "mean error in steps")


def dtypes(mod: tvm.IRModule) -> set[str]:
    """The element types of the model's inputs and of all that it computes."""
    values = (*mod["main"].params, *(each.var for each in bindings(mod["main"])))
    return {str(getattr(ty, "dtype", "")) for var in values for ty in tensor_types(var.ty)}


def _share(out: np.ndarray, ref: np.ndarray) -> float:
    return np.count_nonzero(out != ref) / max(ref.size, 1)


def _steps(out: np.ndarray, ref: np.ndarray) -> float:
    """A step of floats is that of an 8-bit grid that spans them and zero."""
    finite = np.isfinite(ref)
    if not np.array_equal(out[~finite], ref[~finite], equal_nan=True):
        return math.inf
    ours, theirs = (each[finite].astype(np.float64) for each in (out, ref))
    span = theirs.max(initial=0) - theirs.min(initial=0)
    step = 1 if ref.dtype.kind in "iu" else max(span / 255, 1e-30)
    return float(np.nan_to_num(np.abs(ours - theirs).sum() / ref.size / step, nan=math.inf))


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
