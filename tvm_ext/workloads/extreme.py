"""The least or the most of a whole tensor, which dynamic quantization takes of each activation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_ext.workloads.base import Operand, Shape, Workload, text


@dataclass(frozen=True)
class Extreme(Workload):
    """`kind` is "min" or "max". A NaN among the values is the result."""

    op: ClassVar[str] = "extreme"

    kind: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand("data", self.shape)]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", (1,))]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return getattr(np, self.kind)(arrays[0]).reshape(1)

    def __str__(self) -> str:
        return f"{self.kind} {text(self.shape)}"
