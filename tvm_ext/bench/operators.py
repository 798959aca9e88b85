"""One operator, as the command line gives it: `conv2d shape=1x64x56x56 kernel=3`."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from tvm_ext.support.errors import Error, suggest
from tvm_ext.workloads import Conv2D, Dense, Relu, Resize, Softmax, Step, Workload
from tvm_ext.workloads.epilogue import ALL_STEPS

#: Each op's fields, and their defaults. An empty one follows from the others.
FIELDS = {
    "conv2d": {"shape": "1x64x56x56", "out_channels": "", "kernel": "3", "strides": "1"}
    | {"padding": "", "dilation": "1", "groups": "1", "epilogue": ""},
    "dense": {"shape": "1x1024", "out_channels": "1000", "epilogue": ""},
    "softmax": {"shape": "4096x1000", "axis": "-1", "log": "no"},
    "relu": {"shape": "1x64x112x112"},
    "resize": {"shape": "1x64x56x56", "scale": "2", "mode": "linear"},
}
_STEP_PARAMS = {"clip": (0.0, 6.0), "leaky_relu": (0.1,)}
_MOST_ELEMENTS = 2**28


class _Fields:
    def __init__(self, op: str, words: Sequence[str]) -> None:
        self._text = dict(FIELDS[op])
        for word in words:
            name, equals, value = (part.strip() for part in word.partition("="))
            name = name.lower().replace("-", "_")
            if name not in self._text or not equals:
                raise Error(f"{word!r} is no FIELD=VALUE of {op}.", suggest(name, self._text))
            self._text[name] = value

    def numbers(self, name: str, counts: Sequence[int] = (), least: float = 1) -> tuple[int, ...]:
        """Whole numbers: as many as one of `counts`, repeated up to the last of those."""
        parts = re.split(r"\s*[x×,]\s*|\s+", self._text[name].lower().strip("[]() "))
        if not all(re.fullmatch(r"-?[0-9]{1,10}", part) and int(part) >= least for part in parts):
            raise self._bad(name, f"Give whole numbers of {least:g} or more, such as 3 or 3x5.")
        if counts and len(parts) not in counts:
            raise self._bad(name, f"Give {' or '.join(map(str, counts))} numbers.")
        return tuple(map(int, parts)) * (counts[-1] // len(parts) if counts else 1)

    def number(self, name: str, least: float = 1) -> int:
        return self.numbers(name, [1], least)[0]

    def given(self, name: str) -> bool:
        return bool(self._text[name])

    def positive(self, name: str) -> float:
        if not re.fullmatch(r"[0-9]{0,4}\.?[0-9]+", text := self._text[name]) or not float(text):
            raise self._bad(name, "Give a positive number.")
        return float(text)

    def word(self, name: str, known: Sequence[str]) -> str:
        if (word := self._text[name].lower()) not in known:
            raise self._bad(name, suggest(word, known))
        return word

    def epilogue(self) -> tuple[Step, ...]:
        kinds = re.findall(r"[^\s,+]+", self._text["epilogue"].lower())
        for kind in set(kinds) - ALL_STEPS:
            raise self._bad("epilogue", suggest(kind, sorted(ALL_STEPS)))
        return tuple(Step(kind, _STEP_PARAMS.get(kind, ())) for kind in kinds)

    def _bad(self, name: str, remedy: str) -> Error:
        return Error(f"{name} cannot be {self._text[name]!r}.", remedy)


def _conv2d(fields: _Fields) -> Conv2D:
    shape, groups = fields.numbers("shape", [4]), fields.number("groups")
    outputs = fields.number("out_channels") if fields.given("out_channels") else shape[1]
    if shape[1] % groups or outputs % groups:
        raise Error(f"{groups} groups do not divide {shape[1]} and {outputs} channels.")
    kernel, strides, dilation = (
        fields.numbers(n, [1, 2]) for n in ("kernel", "strides", "dilation")
    )
    padding = tuple((k - 1) * d // 2 for k, d in zip(kernel, dilation, strict=True)) * 2
    if fields.given("padding"):
        padding = fields.numbers("padding", [1, 2, 4], least=0)
    window = (kernel, strides, padding, dilation)
    return Conv2D(shape, outputs, *window, groups, epilogue=fields.epilogue())


def _softmax(fields: _Fields) -> Softmax:
    shape = fields.numbers("shape")
    axis = fields.number("axis", least=-len(shape))
    if axis >= len(shape):
        raise Error(f"axis is {axis}, but the shape has {len(shape)} axes.", "Count from 0.")
    yes, no = ("yes", "true", "1"), ("no", "false", "0")
    return Softmax(shape, axis % len(shape), fields.word("log", [*yes, *no]) in yes)


def _resize(fields: _Fields) -> Resize:
    shape, scale = fields.numbers("shape", [4]), fields.positive("scale")
    out_shape = (*shape[:2], *(int(size * scale) for size in shape[2:]))
    mode = fields.word("mode", ["nearest", "linear", "cubic"])
    return Resize(shape, out_shape, (1.0, 1.0, scale, scale), mode)


_MAKERS: dict[str, Callable[[_Fields], Any]] = {
    "conv2d": _conv2d,
    "dense": lambda f: Dense(f.numbers("shape"), f.number("out_channels"), True, f.epilogue()),
    "softmax": _softmax,
    "relu": lambda fields: Relu(fields.numbers("shape")),
    "resize": _resize,
}


def is_op(name: str) -> bool:
    return name in FIELDS


def parse(op: str, words: Sequence[str]) -> Workload:
    """The workload of an op in `FIELDS`, given words of the form FIELD=VALUE."""
    workload = _MAKERS[op](_Fields(op, words))
    if min(workload.out_shape) < 1:
        raise Error(f"{op} {workload} has no output.", "Give a larger shape.")
    shapes = (workload.shape, workload.out_shape, getattr(workload, "weight_shape", ()))
    if max(map(math.prod, shapes)) > _MOST_ELEMENTS:
        raise Error(f"{op} {workload} has a tensor of more than 1 GiB.", "Give a smaller shape.")
    return workload
