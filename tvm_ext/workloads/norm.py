"""Layer, RMS, group and instance norm. Their scales and shifts are epilogue steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_ext.workloads.base import Operand, Workload, describe, text
from tvm_ext.workloads.epilogue import Epilogue


@dataclass(frozen=True)
class Norm(Workload):
    """x / sqrt(mean(x * x) + epsilon), after taking away x's mean if `centred`.

    The means are along the last axis, or with `channels` along the second of an NCHW `shape`. With
    `summed`, x is the sum of two inputs.
    """

    op: ClassVar[str] = "norm"

    shape: tuple[int, ...]
    epsilon: float = 1e-5
    centred: bool = True
    channels: bool = False
    epilogue: Epilogue = ()
    summed: bool = False

    @property
    def axis(self) -> int:
        return 1 if self.channels else len(self.shape) - 1

    @property
    def inputs(self) -> Sequence[Operand]:
        return [Operand(name, self.shape) for name in ("data", "addend")[: 1 + self.summed]]

    @property
    def outputs(self) -> Sequence[Operand]:
        return [Operand("out", self.shape, channel_axis=self.axis)]

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        x = np.sum(arrays, 0)
        x = x - self.centred * x.mean(self.axis, keepdims=True)
        return x / np.sqrt((x * x).mean(self.axis, keepdims=True) + self.epsilon)

    def __str__(self) -> str:
        kind = " rms" * (not self.centred) + " of a sum" * self.summed
        return f"{text(self.shape)} axis {self.axis}{kind}{describe(self)}"
