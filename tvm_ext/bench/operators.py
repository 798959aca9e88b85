"""One operator, as the command line gives it: `conv2d shape=1x64x56x56 kernel=3`."""

import dataclasses
import math
import re
import typing
from collections.abc import Callable, Mapping, Sequence

from tvm_ext import workloads
from tvm_ext.support.errors import Error, blaming, suggest
from tvm_ext.workloads import Conv2D, Dense, Relu, Resize, Softmax, Step, Workload, base
from tvm_ext.workloads.epilogue import ALL_STEPS, KINDS, Epilogue

_MOST_ELEMENTS = 2**28
_YES, _NO = ("yes", "true", "1"), ("no", "false", "0")


class _Fields:
    def __init__(self, op: str, defaults: Mapping[str, str], words: Sequence[str]) -> None:
        self._text = {**defaults, "dtype": "float32"}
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

    def flag(self, name: str) -> bool:
        return self.word(name, [*_YES, *_NO]) in _YES

    def typed(self, name: str, hint: object, default: object) -> object:
        """A field by its annotation. One number fills a tuple as long as its default."""
        is_tuple, items = hint is tuple or typing.get_origin(hint) is tuple, typing.get_args(hint)
        if name == "epilogue":
            return self.epilogue()
        if hint is bool:
            return self.flag(name)
        if hint is int:
            return self.number(name, -math.inf)
        if hint is str:
            return self._text[name]
        if hint is float or (is_tuple and items[:1] == (float,)):
            try:
                text = self._text[name]
                return tuple(map(float, text.split(","))) if is_tuple else float(text)
            except ValueError:
                raise self._bad(name, "Give a number, or for a tuple 0.5,2.") from None
        if is_tuple and items[:1] in ((), (int,)):
            counts = [1, len(default)] if isinstance(default, tuple) and default else []
            return self.numbers(name, counts, least=0)
        raise self._bad(name, "Only numbers, tuples of them and words can be given here.")

    def epilogue(self) -> Epilogue:
        kinds = re.findall(r"[^\s,+]+", self._text["epilogue"].lower())
        for kind in set(kinds) - ALL_STEPS:
            raise self._bad("epilogue", suggest(kind, sorted(ALL_STEPS)))
        return tuple(Step(kind, KINDS[kind].params) for kind in kinds)

    def _bad(self, name: str, remedy: str) -> Error:
        return Error(f"{name} cannot be {self._text[name]!r}.", remedy)


_Maker = Callable[[_Fields], Workload]
_shorthands: dict[type[Workload], tuple[dict[str, str], _Maker]] = {}


def _shorthand(kind: type[Workload], **defaults: str) -> Callable[[_Maker], _Maker]:
    """Decorate a maker with handier fields than the dataclass's. Empty ones follow from others."""

    def register(maker: _Maker) -> _Maker:
        _shorthands[kind] = defaults, maker
        return maker

    return register


@_shorthand(
    Conv2D,
    shape="1x64x56x56",
    out_channels="",
    kernel="3",
    strides="1",
    padding="",
    dilation="1",
    groups="1",
    epilogue="",
)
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


@_shorthand(Softmax, shape="4096x1000", axis="-1", log="no")
def _softmax(fields: _Fields) -> Softmax:
    shape = fields.numbers("shape")
    axis = fields.number("axis", least=-len(shape))
    if axis >= len(shape):
        raise Error(f"axis is {axis}, but the shape has {len(shape)} axes.", "Count from 0.")
    return Softmax(shape, axis % len(shape), fields.flag("log"))


@_shorthand(Resize, shape="1x64x56x56", scale="2", mode="linear")
def _resize(fields: _Fields) -> Resize:
    shape, scale = fields.numbers("shape", [4]), fields.positive("scale")
    out_shape = (*shape[:2], *(int(size * scale) for size in shape[2:]))
    mode = fields.word("mode", ["nearest", "linear", "cubic"])
    return Resize(shape, out_shape, (1.0, 1.0, scale, scale), mode)


@_shorthand(Dense, shape="1x1024", out_channels="1000", epilogue="")
def _dense(fields: _Fields) -> Dense:
    return Dense(fields.numbers("shape"), fields.number("out_channels"), True, fields.epilogue())


@_shorthand(Relu, shape="1x64x112x112")
def _relu(fields: _Fields) -> Relu:
    return Relu(fields.numbers("shape"))


def _from_dataclass(kind: type[Workload]) -> tuple[dict[str, str], _Maker]:
    own = [field for field in dataclasses.fields(kind) if field.name != "dtype"]

    def make(fields: _Fields) -> Workload:
        needed = (field.name for field in own if field.default is dataclasses.MISSING)
        if missing := [name for name in needed if not fields.given(name)]:
            raise Error(f"{kind.op} needs {', '.join(missing)}.", "Give each as FIELD=VALUE.")
        hints, given = typing.get_type_hints(kind), (it for it in own if fields.given(it.name))
        values = {it.name: fields.typed(it.name, hints[it.name], it.default) for it in given}
        return kind(**values)  # type: ignore[arg-type]

    return {field.name: "" for field in own}, make


def is_op(name: str) -> bool:
    return name in workloads.ops()


def parse(op: str, words: Sequence[str]) -> Workload:
    """The workload of an op, given words of the form FIELD=VALUE."""
    kind = base.classes(op)[0]
    defaults, make = _shorthands.get(kind) or _from_dataclass(kind)
    fields = _Fields(op, defaults, words)
    with blaming(f"These fields make no {op}"):
        dtype = fields.word("dtype", sorted(base.DTYPES))
        workload = dataclasses.replace(make(fields), dtype=dtype)
        shapes = [it.shape for it in (*workloads.arguments(workload), *workloads.results(workload))]
    if any(size < 1 for shape in shapes for size in shape):
        raise Error(f"{op} {workload} has no output.", "Give a larger shape.")
    if max(map(math.prod, shapes)) > _MOST_ELEMENTS:
        raise Error(f"{op} {workload} has a tensor of more than 1 GiB.", "Give a smaller shape.")
    return workload
