"""Input shapes: as the user writes them, and as they settle a model's symbolic sizes."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tvm_ext.frontends import limits
from tvm_ext.support.errors import Error, notice, suggest
from tvm_ext.support.named_sizes import Named, usual_value
from tvm_ext.support.size_rules import Rules
from tvm_ext.support.sizes import Size, typical

#: A text leaves a size open: `Named.parse` reads it.
Shapes = Mapping[str, Sequence[int | str]]
# A size or a symbol's name ("" if it has none) for each axis; None where the rank is unknown.
Declared = Sequence[int | str] | None

_ENTRY = re.compile(r"[\s,;]*(?P<name>\S.*?)\s*:\s*[\[(](?P<sizes>[^\[\]()]*)[\])][\s,;]*")


def parse_input_shapes(text: str) -> dict[str, tuple[int | str, ...]]:
    """The shapes in a text such as "x:[1,3,h,w=224] b/c:0:[1, 2]"."""
    remedy = 'Write them as in --input-shapes "x:[1,3,224,224] mask:[1,10]".'
    shapes: dict[str, tuple[int | str, ...]] = {}
    position = 0
    while position < len(text) or not shapes:
        entry = _ENTRY.match(text, position)
        if entry is None:
            raise Error(f"Cannot read the input shapes at {text[position:]!r}.", remedy)
        name = entry["name"]
        sizes = re.sub(r"\s*(<=|=)\s*", r"\1", entry["sizes"]).replace(",", " ").split()
        if not all(re.fullmatch(r"0*[1-9][0-9]{0,17}|[A-Za-z_].*", size) for size in sizes):
            raise Error(
                f"The sizes of {name!r} must be positive, and of at most 18 digits.", remedy
            )
        if name in shapes:
            raise Error(f"The input shapes name {name!r} twice.", remedy)
        shapes[name] = tuple(int(x) if x.isdigit() else str(Named.parse(x)) for x in sizes)
        position = entry.end()
    return shapes


def checked(shapes: Shapes | str | None) -> dict[str, tuple[int | str, ...]]:
    """The user's `shapes` argument as tuples of positive ints and of names."""
    if isinstance(shapes, str):
        return parse_input_shapes(shapes)
    remedy = 'Give positive sizes by input name, as in shapes={"x": (1, 3, 224, 224)}.'
    try:
        given = {
            name: tuple(map(_size, None if isinstance(shape, str) else shape))  # type: ignore[arg-type]
            for name, shape in ({} if shapes is None else shapes).items()
        }
    except (AttributeError, TypeError):
        raise Error(f"Cannot use {shapes!r} as input shapes.", remedy) from None
    for name, shape in given.items():
        fixed = [size for size in shape if isinstance(size, int)]
        if any(size < 1 for size in fixed):
            raise Error(f"Input {name!r} cannot have shape {list(shape)}.", remedy)
        limits.check_tensor(f"Input {name!r}", fixed)
    return given


def _size(given: int | str) -> int | str:
    return str(Named.parse(given)) if isinstance(given, str) else operator.index(given)


def has_names(shapes: Shapes) -> bool:
    return any(isinstance(size, str) for shape in shapes.values() for size in shape)


def written(shapes: Mapping[str, Sequence[Size]], rules: Rules | None) -> Shapes:
    """What `resolve_open` gave, for the format that the model is translated into."""
    if not rules:
        return {}
    return {
        name: [size if isinstance(size, int) else str(rules.names[str(size)]) for size in shape]
        for name, shape in shapes.items()
    }


def resolve_open(
    declared: Mapping[str, Declared], given: Shapes
) -> tuple[dict[str, tuple[Size, ...]], Rules | None]:
    """A shape for every input, and the named sizes in them if there are any."""
    _symbols(declared, given)
    names = _names(declared, given)
    rules = Rules(names) if names else None

    def size(item: int | str) -> Size:
        return rules.size(Named.parse(item).name) if rules and isinstance(item, str) else item

    opened = {name: tuple(map(size, shape)) for name, shape in given.items()}
    return _settled(declared, opened), rules


def _names(declared: Mapping[str, Declared], given: Shapes) -> list[Named]:
    """Each name once. Its typical value is the user's, or the model's own size, or a usual one."""
    found: dict[str, Named] = {}
    guesses: dict[str, int] = {}
    for put, shape in given.items():
        for axis, (size, own) in enumerate(zip(shape, declared[put] or shape, strict=True)):
            if not isinstance(size, str):
                continue
            new = Named.parse(size)
            old = found.get(new.name, new)
            merged = Named(new.name, old.typical or new.typical, old.most or new.most)
            if merged != Named(new.name, new.typical or old.typical, new.most or old.most):
                raise Error(f"The size {new.name} is both {old} and {new}.", "Describe it once.")
            found[new.name] = merged
            usual = usual_value(axis, len(shape))
            guesses.setdefault(new.name, own if isinstance(own, int) and own else usual)
    return [
        replace(each, typical=each.typical or min(guesses[name], each.limit))
        for name, each in found.items()
    ]


def _settled(
    declared: Mapping[str, Declared], given: Mapping[str, Sequence[Size]]
) -> dict[str, tuple[Size, ...]]:
    """A symbolic batch size that nothing settles becomes 1."""
    symbols = _symbols(declared, given)
    shapes, examples, named, defaulted, unsettled = {}, [], [], [], []
    for name, axes in declared.items():
        sizes = given.get(name, axes)
        if sizes is None:
            unsettled.append(f"{name!r} has no declared shape")
            sizes = (1, 3, 224, 224)
        known = [symbols.get(size, size) if isinstance(size, str) else size for size in sizes]
        if any(isinstance(size, str) for size in known[1:]):
            unsettled.append(f"{name!r} has shape [{', '.join(str(n) or '?' for n in known)}]")
        elif known and isinstance(known[0], str):
            defaulted.append(name)
        shapes[name] = tuple(
            (224 if axis else 1) if isinstance(size, str) else size
            for axis, size in enumerate(known)
        )
        examples.append(f"{name}:[{','.join(map(str, shapes[name]))}]")
        free = (
            f"size{at}" if at and isinstance(x, str) else n
            for at, (x, n) in enumerate(zip(known, shapes[name], strict=True))
        )
        named.append(f"{name}:[{','.join(map(str, free))}]")
    flag = f'--input-shapes "{" ".join(examples)}"'
    if unsettled:
        raise Error(
            f"The model leaves sizes open: input {'; '.join(unsettled)}.",
            f"Give them, for example {flag} (in Python, shapes=). Or name them, and they stay "
            f'open until run time: --input-shapes "{" ".join(named)}".',
        )
    for name, shape in shapes.items():
        limits.check_tensor(f"Input {name!r}", typical(shape))
    if defaulted:
        names = ", ".join(map(repr, defaulted))
        notice(f"The batch size of {names} is symbolic; using 1. To change it, edit {flag}.")
    return shapes


def _symbols(declared: Mapping[str, Declared], given: Shapes) -> dict[str, Size]:
    """The sizes that the given shapes assign to named symbols, which other inputs may share."""
    symbols = {}
    for name, shape in given.items():
        if name not in declared:
            raise Error(f"The model has no input named {name!r}.", suggest(name, declared))
        axes = declared[name]
        if axes is None:
            continue
        if len(axes) != len(shape):
            raise Error(
                f"Input {name!r} has {len(axes)} axes, but its given shape is {list(shape)}.",
                f"The model declares [{', '.join(str(size) or '?' for size in axes)}].",
            )
        pairs = zip(axes, shape, strict=True)
        symbols.update({axis: size for axis, size in pairs if axis and isinstance(axis, str)})
    return symbols
