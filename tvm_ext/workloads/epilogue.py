"""The elementwise steps that can follow a layer within its kernel. One row adds a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_ext.support.scalar import clip, number, relu
from tvm_ext.workloads.base import CHANNEL, LIKE_OUTPUT


@dataclass(frozen=True)
class Kind:
    """`arithmetic` and `reference` take x, then the step's operand or its parameters."""

    arithmetic: Callable[..., tirx.Expr]
    reference: Callable[..., np.ndarray]
    #: The Relax operator that it stands for, if that takes nothing but tensors.
    operator: str = ""
    #: The role of the tensor that it reads, if it reads one.
    role: str = ""
    #: An epilogue is one expression, and each step multiplies the work of compiling it: by as often
    #: as it holds x, and by more if it has an exponential, of which two must not nest.
    growth: int = 1
    #: Typical parameters, for a benchmark.
    params: tuple[float, ...] = ()


MAX_GROWTH = 80
_EXPONENTIAL = 9


def _sloped(x: tirx.Expr, slope: tirx.Expr) -> tirx.Expr:
    return tirx.Select(x < number(0, x), x * slope, x)


def _sloped_array(x: np.ndarray, slope: np.ndarray | float) -> np.ndarray:
    return np.where(x < 0, x * slope, x)


_erf_array = np.vectorize(math.erf, [float])
_ROOT_HALF = math.sqrt(0.5)
#: The tanh form of GELU is x * sigmoid(x * (a + b * x * x)).
_LINEAR, _CUBIC = (2 * math.sqrt(2 / math.pi) * each for each in (1, 0.044715))


def _requantized(x: tirx.Expr, unit: float, low: float, high: float) -> tirx.Expr:
    """An integer holds no NaN, so this needs no `clip`, which spells `x` out four times."""
    steps = tirx.min(tirx.max(x / number(unit, x), number(low, x)), number(high, x))
    return tirx.nearbyint(steps) * number(unit, x)


KINDS = {
    "bias": Kind(lambda x, y: x + y, np.add, "add", CHANNEL),
    "scale": Kind(lambda x, y: x * y, np.multiply, "multiply", CHANNEL),
    "prelu": Kind(_sloped, _sloped_array, role=CHANNEL, growth=3),
    "residual": Kind(lambda x, y: x + y, np.add, "add", LIKE_OUTPUT),
    "multiply": Kind(lambda x, y: x * y, np.multiply, "multiply", LIKE_OUTPUT),
    "relu": Kind(relu, lambda x: np.maximum(x, 0), growth=2),
    "clip": Kind(clip, np.clip, growth=4, params=(0.0, 6.0)),
    "leaky_relu": Kind(
        lambda x, slope: _sloped(x, number(slope, x)), _sloped_array, growth=3, params=(0.1,)
    ),
    "sigmoid": Kind(tirx.sigmoid, lambda x: 1 / (1 + np.exp(-x)), "sigmoid", growth=_EXPONENTIAL),
    "silu": Kind(
        lambda x: x * tirx.sigmoid(x), lambda x: x / (1 + np.exp(-x)), "nn.silu", "", _EXPONENTIAL
    ),
    "hard_swish": Kind(
        lambda x: x * clip(x * number(1 / 6, x) + number(0.5, x), 0, 1),
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        growth=5,
    ),
    "negative": Kind(lambda x: -x, np.negative, "negative"),
    "abs": Kind(tirx.abs, np.abs, "abs"),
    "sqrt": Kind(tirx.sqrt, np.sqrt, "sqrt"),
    "rsqrt": Kind(lambda x: number(1, x) / tirx.sqrt(x), lambda x: 1 / np.sqrt(x), "rsqrt"),
    "square": Kind(lambda x: x * x, np.square, "square", growth=2),
    "exp": Kind(tirx.exp, np.exp, "exp", growth=_EXPONENTIAL),
    "log": Kind(tirx.log, np.log, "log"),
    "tanh": Kind(tirx.tanh, np.tanh, "tanh", growth=_EXPONENTIAL),
    "erf": Kind(tirx.erf, _erf_array, "erf", growth=_EXPONENTIAL),
    "gelu": Kind(
        lambda x: x * number(0.5, x) * (tirx.erf(x * number(_ROOT_HALF, x)) + number(1, x)),
        lambda x: x / 2 * (1 + _erf_array(x * _ROOT_HALF)),
        "nn.gelu",
        growth=_EXPONENTIAL,
    ),
    "gelu_tanh": Kind(
        lambda x: x * tirx.sigmoid(x * (x * x * number(_CUBIC, x) + number(_LINEAR, x))),
        lambda x: x / 2 * (1 + np.tanh(x * (_LINEAR + _CUBIC * x * x) / 2)),
        "nn.gelu_tanh",
        growth=2 * _EXPONENTIAL,
    ),
    "floor": Kind(tirx.floor, np.floor, "floor"),
    "ceil": Kind(tirx.ceil, np.ceil, "ceil"),
    "requantize": Kind(
        _requantized,
        lambda x, unit, low, high: np.rint(np.fmin(np.fmax(x / unit, low), high)) * unit,
        params=(0.05, -128.0, 127.0),
    ),
}

ALL_STEPS = frozenset(KINDS)
#: Steps that take a tensor shaped like the output.
TENSOR_STEPS = frozenset(name for name, kind in KINDS.items() if kind.role == LIKE_OUTPUT)
#: The keys in logs of release cb4f470 end before the first step that is not one of these.
FIRST_STEPS = frozenset(
    {"bias", "scale", "prelu", "residual"}
    | {"relu", "clip", "leaky_relu", "sigmoid", "silu", "hard_swish"}
)


@dataclass(frozen=True)
class Step:
    """One step. `params` is (low, high) for "clip" and (slope,) for "leaky_relu".

    "requantize" rounds to a multiple of a unit. It has that, and the least and greatest multiple.
    """

    kind: str
    params: tuple[float, ...] = ()

    @property
    def role(self) -> str:
        """The role of the tensor that the step reads, or nothing."""
        return KINDS[self.kind].role

    @property
    def takes_operand(self) -> bool:
        """Whether the step reads a tensor of its own."""
        return bool(self.role)


Epilogue = tuple[Step, ...]

_BY_OPERATOR = {(kind.operator, kind.role): name for name, kind in KINDS.items() if kind.operator}


def step_for(operator: str, role: str = "") -> Step | None:
    """The step that stands for a Relax operator whose other operand, if any, has `role`."""
    name = _BY_OPERATOR.get((operator, role))
    return Step(name) if name else None
