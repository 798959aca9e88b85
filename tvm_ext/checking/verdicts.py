"""When two results agree, and the report that says so."""

import math
from dataclasses import dataclass

import numpy as np
import tvm
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.bench.contest import TF32_TOLERANCE, TOLERANCE, relative_error
from tvm_ext.checking.references import Reference
from tvm_ext.support.relax_utils import bindings, tensor_types
from tvm_ext.support.tables import aligned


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
class Difference:
    """The first tensor that differs: the model's node, and our layers that compute it."""

    node: str
    #: Each layer's name, with its implementation. A node without a strategy has none.
    layers: dict[str, str]
    verdict: Verdict


@dataclass(frozen=True)
class Report:
    """What `tvm_ext.check` found. It is true if every output agrees."""

    reference: str
    outputs: tuple[Verdict, ...]
    first_difference: Difference | None
    seeded: bool

    @property
    def ok(self) -> bool:
        return all(verdict.ok for verdict in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("output", "error", "bound", "measure", "")]
        for each in self.outputs:
            figures = f"{each.error:.2g}", f"{each.bound:.2g}"
            rows.append((repr(each.name), *figures, each.measure, "ok" if each.ok else "DIFFERS"))
        inputs = "seeded" if self.seeded else "the given"
        verdict = "OK: the model agrees with" if self.ok else "MISMATCH: the model differs from"
        lines = [*aligned(rows), "", f"{verdict} {self.reference} on {inputs} inputs."]
        if first := self.first_difference:
            layers = ", ".join(f"{name} ({kind})" for name, kind in first.layers.items())
            place = f"{layers}, at {first.node}" if layers else first.node
            lines.append(f"The first layer that differs: {place}, by {first.verdict.error:.2g}.")
        elif not self.ok:
            lines.append("No layer differs when each one's result is kept: suspect their fusion.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Judge:
    """Holds results to the bounds of docs/models.md."""

    tolerance: float
    is_quantized: bool

    @classmethod
    def of(cls, mod: tvm.IRModule, target: Target, reference: Reference) -> "Judge":
        values = (*mod["main"].params, *(each.var for each in bindings(mod["main"])))
        dtypes = {str(getattr(ty, "dtype", "")) for var in values for ty in tensor_types(var.ty)}
        reduced = targets.allows_tf32(target) or dtypes & {"float16", "bfloat16"}
        return cls(TF32_TOLERANCE if reduced else TOLERANCE, reference.is_quantized)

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
