"""One dataflow block as a graph of Python objects, which the passes can rewrite freely."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

#: The axes that take NCHW to NHWC, and back.
TO_NHWC = (0, 2, 3, 1)
TO_NCHW = (0, 3, 1, 2)


@dataclass(eq=False)
class Value:
    """A value, and how it is made.

    ==============  =========================  ================================================
    op              inputs                     attrs
    ==============  =========================  ================================================
    "outer"         none                       the variable, defined outside the block
    "constant"      none                       the NumPy array
    "opaque"        its free variables' values an `Opaque`: a binding that is emitted as it was
    "tuple"         the fields                 none
    "layer"         data, [weight], operands   an `Anchor`
    "step"          data, [channel operand]    an epilogue `Step`
    "elementwise"   the arguments              the Relax operator's name
    "reshape"       data                       none
    "transpose"     data                       the axes
    "concat"        the parts                  the axis
    "pad"           data                       (before, after) for each axis; the border is zero
    ==============  =========================  ================================================

    `shape` is the plain shape, or None unless this is a tensor whose shape is known.
    """

    op: str
    inputs: list["Value"]
    attrs: Any
    shape: Any
    dtype: str = "float32"

    @property
    def array(self) -> np.ndarray | None:
        """The contents of a constant."""
        return self.attrs if self.op == "constant" else None

    def become(self, other: "Value") -> None:
        """Be made as `other` is, for everything that already uses this value."""
        self.op, self.inputs, self.attrs = other.op, list(other.inputs), other.attrs


#: For each value, the values that read it, once for each use; None stands for a root.
Users = dict[Value, list[Value | None]]


@dataclass(frozen=True)
class Opaque:
    """A binding that the passes do not understand, and the variables that it reads."""

    binding: relax.Binding
    free_vars: tuple[relax.Var, ...]


@dataclass
class Anchor:
    """A layer that goes through an op strategy."""

    name: str
    workload: Any
    #: The names of the layers that were fused into it.
    absorbed: list[str] = field(default_factory=list)
    #: Set by selection.
    choice: Any = None
    #: Whether it runs on the CPU beside a GPU.
    on_host: bool = False


def constant(array: Any) -> Value:
    """A constant value."""
    array = np.asarray(array)
    return Value("constant", [], array, array.shape, str(array.dtype))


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


def users(roots: list[Value]) -> Users:
    """The readers of everything that `roots` need."""
    found: Users = defaultdict(list)
    for root in roots:
        found[root].append(None)
    for value in in_order(roots):
        for each in value.inputs:
            found[each].append(value)
    return found
