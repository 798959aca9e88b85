"""One dataflow block as a graph of Python objects, which the passes can rewrite freely."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from tvm import relax

from tvm_ext.kernels.registry import Implementation
from tvm_ext.support.relax_utils import op_name
from tvm_ext.workloads import Step, Workload
from tvm_ext.workloads.base import Shape

#: The axes that take NCHW to NHWC, and back.
TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)


@dataclass(frozen=True, eq=False)
class Outer:
    """What is defined outside the block."""

    expr: relax.Expr


@dataclass(frozen=True, eq=False)
class Constant:
    array: np.ndarray
    #: For dequantized bytes, each element's scale, of which it is a whole multiple.
    steps: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Opaque:
    """A binding that is emitted as it was. The inputs are the values of its free variables."""

    binding: relax.Binding
    free_vars: tuple[relax.Var, ...]
    #: For a call, the values of its arguments that are tensors, constants included.
    arguments: tuple["Value", ...] = ()


@dataclass(frozen=True)
class Tuple:
    """The inputs are its fields."""


@dataclass(frozen=True)
class Choice:
    """The winner, why it won, and the names of the others."""

    implementation: Implementation
    reason: str
    alternatives: tuple[str, ...]
    #: The knobs that do not take their defaults.
    knobs: Mapping[str, object] = field(default_factory=dict)
    #: The time to expect, if a tuning record stands behind it.
    seconds: float | None = None


@dataclass(eq=False)
class Anchor:
    """A layer that goes through an op strategy. The inputs are `workloads.arguments`."""

    name: str
    workload: Workload
    #: The names of the layers that were fused into it.
    absorbed: tuple[str, ...] = ()
    #: Set by selection.
    choice: Choice | None = None
    #: Whether it runs on the CPU beside a GPU.
    on_host: bool = False

    @property
    def chosen(self) -> Choice:
        """`choice`, once selection has run."""
        assert self.choice
        return self.choice


@dataclass(frozen=True)
class Result:
    """One output of the input, which is a layer that has several."""

    index: int


@dataclass(frozen=True)
class Elementwise:
    """One of `algebra.ELEMENTWISE`."""

    name: str


@dataclass(frozen=True)
class Reshape:
    """The input under the value's shape."""


@dataclass(frozen=True)
class Transpose:
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Pad:
    """A border of zeros: (before, after) for each axis."""

    widths: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Planes:
    """Of images that are volumes' planes, those that each window in depth spans, as channels.

    Within a group, the channels of one tap are adjacent. Planes outside a volume are zero.
    """

    #: The planes of a volume, and the windows on it.
    depth: int
    count: int
    #: Where the first window starts, and the distance to the next.
    first: int
    stride: int
    taps: int
    step: int
    groups: int

    def moves_blocks(self, channels: int, lanes: int) -> bool:
        """Whether each block of the result is one of the input's."""
        return self.taps == 1 or channels // self.groups % lanes == 0


class Grid(NamedTuple):
    """An integer of `dtype` stands for (integer - zero) * scale."""

    scale: float
    zero: int
    dtype: str

    @property
    def zero_array(self) -> np.ndarray:
        return np.array([self.zero], self.dtype)


@dataclass(frozen=True)
class Quantize:
    grid: Grid


@dataclass(frozen=True)
class Dequantize:
    grid: Grid


_Arithmetic = Anchor | Step | Elementwise | Quantize | Dequantize
_Movement = Tuple | Result | Reshape | Transpose | Concat | Pad | Planes
#: How a value is made. A `Step` is an activation; its inputs are the data and any operand.
Op = Outer | Constant | Opaque | _Arithmetic | _Movement


@dataclass(eq=False)
class Value:
    """A value, and how it is made. Only a tensor of known shape has a plain `shape` and `dtype`."""

    op: Op
    inputs: list["Value"]
    shape: Shape = ()
    dtype: str = ""

    @property
    def is_tensor(self) -> bool:
        """Whether it is a tensor whose shape is known."""
        return bool(self.dtype)

    @property
    def array(self) -> np.ndarray | None:
        """The contents of a constant."""
        return self.op.array if isinstance(self.op, Constant) else None

    @property
    def anchor(self) -> Anchor:
        """`op`, of a value that is a layer."""
        assert isinstance(self.op, Anchor)
        return self.op

    def become(self, other: "Value") -> None:
        """Be made as `other` is, for everything that already uses this value."""
        self.op, self.inputs = other.op, list(other.inputs)


#: For each value, the values that read it, once for each use; None stands for a root.
Users = dict[Value, list[Value | None]]


def constant(array: npt.ArrayLike, steps: np.ndarray | None = None) -> Value:
    """A constant value."""
    array = np.asarray(array)
    return Value(Constant(array, steps), [], array.shape, str(array.dtype))


def called(value: Value, name: str) -> list[Value] | None:
    """Its tensors, if `value` is an opaque call of the Relax operator `name`."""
    is_call = isinstance(value.op, Opaque) and op_name(value.op.binding.value) == f"relax.{name}"
    return list(value.op.arguments) if isinstance(value.op, Opaque) and is_call else None


def reduced_axes(value: Value) -> list[int]:
    """Those that an opaque reduction takes in, from the front and in order."""
    assert isinstance(value.op, Opaque)
    axes, rank = value.op.binding.value.attrs.axis, len(value.op.arguments[0].shape)
    return sorted(int(axis) % rank for axis in (range(rank) if axes is None else axes))


def in_order(roots: list[Value]) -> list[Value]:
    """Everything that `roots` need, each value after its inputs."""
    ordered: list[Value] = []
    seen: set[Value] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        value, expanded = pending.pop()
        if expanded:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            pending.append((value, True))
            pending += [(each, False) for each in reversed(value.inputs)]
    return ordered


def layers(roots: list[Value]) -> list[Value]:
    """The layers among `in_order`."""
    return [value for value in in_order(roots) if isinstance(value.op, Anchor)]


def users(roots: list[Value]) -> Users:
    """The readers of everything that `roots` need."""
    found: Users = defaultdict(list)
    for root in roots:
        found[root].append(None)
    for value in in_order(roots):
        for each in value.inputs:
            found[each].append(value)
    return found
