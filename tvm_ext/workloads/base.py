"""What a workload declares, and the classes that have declared themselves."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import tvm

from tvm_ext.support.errors import Error, suggest
from tvm_ext.support.sizes import is_open, whole

if TYPE_CHECKING:
    from tvm import relax

Shape = tuple[int, ...]

#: In the implementation's layout.
DATA = "data"
#: Goes through the implementation's `pack`.
WEIGHT = "weight"
#: A value for each channel of the output, padded to whole blocks if that is blocked.
CHANNEL = "channel"
#: An input in the layout of the output.
LIKE_OUTPUT = "like_output"
#: As it is, whatever the layouts.
PLAIN = "plain"
ROLES = (DATA, WEIGHT, CHANNEL, LIKE_OUTPUT, PLAIN)

#: The element types that TVM and NumPy share.
DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
_TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


@dataclass(frozen=True)
class Operand:
    """An input or an output of a workload. Without a `dtype` it has the workload's.

    `channel_axis` is the axis that walks the output's channels. A weight that states one promises
    that scaling it along that axis scales those channels, so a batch norm can fold into it.
    `span` gives the least and the most value, where random inputs must keep within them.
    """

    name: str
    shape: Shape
    role: str = DATA
    dtype: str = ""
    channel_axis: int | None = None
    span: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise Error(
                f"{self.name} has the unknown role {self.role!r}.", suggest(str(self.role), ROLES)
            )
        object.__setattr__(self, "shape", tuple(map(whole, self.shape)))
        if self.channel_axis is not None:
            if not -len(self.shape) <= self.channel_axis < len(self.shape):
                raise Error(
                    f"{self.name} has no axis {self.channel_axis}.", f"Its shape is {self.shape}."
                )
            object.__setattr__(self, "channel_axis", self.channel_axis % len(self.shape))


@dataclass(frozen=True)
class Workload:
    """A frozen description of one layer, which is also its tuning key.

    A subclass that sets `op` is registered under it. One with a field `epilogue` takes the
    elementwise steps that follow it, and one with `constant_weights` is told whether they are.
    """

    op: ClassVar[str]
    #: The Relax operators that `from_call` is asked about.
    operators: ClassVar[tuple[str, ...]] = ()

    dtype: str = field(default="float32", kw_only=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "op" in vars(cls):
            register(cls.op, cls)

    @classmethod
    def from_call(cls, call: "relax.Call", *shapes: Shape) -> Self | None:
        """The workload of a call whose tensors have `shapes`, or None to leave it to others."""
        raise _undeclared(cls, "from_call")

    @property
    def inputs(self) -> Sequence[Operand]:
        """The tensors that it reads, apart from the epilogue's. The first is data."""
        raise _undeclared(type(self), "inputs")

    @property
    def outputs(self) -> Sequence[Operand]:
        """The tensors that it writes."""
        raise _undeclared(type(self), "outputs")

    def reference(self, *arrays: np.ndarray) -> np.ndarray | Sequence[np.ndarray]:
        """The outputs before the epilogue, given the inputs in float64 or int64."""
        raise _undeclared(type(self), "reference")

    @property
    def tolerance(self) -> float:
        """How far a kernel may be from the reference, as a share of its largest value."""
        return max(_TOLERANCES.get(each.dtype or self.dtype, 0) for each in self.outputs)

    @property
    def flops(self) -> int:
        """The multiplications and additions, or 0 where moving memory is the work."""
        return 0

    def __str__(self) -> str:
        sides = (self.inputs, self.outputs)
        shapes = " -> ".join(", ".join(text(each.shape) for each in side) for side in sides)
        return shapes + describe(self)


def text(shape: Shape) -> str:
    """With spaces if a size is open, since its name may have an x."""
    return (" x " if is_open(shape) else "x").join(map(str, shape)) or "scalar"


def describe(workload: Workload) -> str:
    """The end of a workload's description: its steps, and a dtype other than float32."""
    steps = "".join(f" +{step.kind}" for step in getattr(workload, "epilogue", ()))
    return steps + ("" if workload.dtype == Workload.dtype else f" {workload.dtype}")


def _undeclared(kind: type[Workload], name: str) -> Error:
    return Error(f"The workload {kind.__name__} has no `{name}`.", "docs/strategies.md shows it.")


#: The newest first, so a user's op stands before one of the same name that this package ships.
_registered: list[tuple[str, type[Workload]]] = []


def register(op: str, kind: type[Workload]) -> None:
    if not isinstance(op, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", op):
        raise Error(f"{op!r} cannot name an op.", "Use small letters, digits and underscores.")
    if isinstance(kind.operators, str):
        raise Error(f"The operators of {op} are one string.", f"Write ({kind.operators!r},).")
    for name in kind.operators:
        if name not in (known := list(map(str, tvm.ir.Op.list_op_names()))):
            relax_ops = [each for each in known if each.startswith("relax.")]
            raise Error(f"{op} names the unknown operator {name!r}.", suggest(name, relax_ops))
    _registered.insert(0, (op, kind))


def ops() -> list[str]:
    """The names of all ops."""
    return sorted({op for op, _ in _registered})


def classes(op: str) -> list[type[Workload]]:
    """The classes that have the name `op`, the newest first."""
    return [kind for name, kind in _registered if name == op]


def recognising(operator: str) -> list[type[Workload]]:
    """The classes that name a Relax operator, the newest first."""
    return [kind for _, kind in _registered if operator in kind.operators]
