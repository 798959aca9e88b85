"""Input shapes: as the user writes them, and as they settle a model's symbolic sizes."""

import operator
import re
from collections.abc import Mapping, Sequence

from tvm_ext.frontends import limits
from tvm_ext.support.errors import Error, notice, suggest

Shapes = Mapping[str, Sequence[int]]
# A size or a symbol's name ("" if it has none) for each axis; None where the rank is unknown.
Declared = Sequence[int | str] | None

_ENTRY = re.compile(r"[\s,;]*(?P<name>\S.*?)\s*:\s*[\[(](?P<sizes>[^\[\]()]*)[\])][\s,;]*")


def parse_input_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """The shapes in a text such as "x:[1,3,224,224] b/c:0:[1, 2]"."""
    remedy = 'Write them as in --input-shapes "x:[1,3,224,224] mask:[1,10]".'
    shapes: dict[str, tuple[int, ...]] = {}
    position = 0
    while position < len(text) or not shapes:
        entry = _ENTRY.match(text, position)
        if entry is None:
            raise Error(f"Cannot read the input shapes at {text[position:]!r}.", remedy)
        name, sizes = entry["name"], entry["sizes"].replace(",", " ").split()
        if not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", size) for size in sizes):
            raise Error(
                f"The sizes of {name!r} must be positive, and of at most 18 digits.", remedy
            )
        if name in shapes:
            raise Error(f"The input shapes name {name!r} twice.", remedy)
        shapes[name] = tuple(map(int, sizes))
        position = entry.end()
    return shapes


def checked(shapes: Shapes | str | None) -> dict[str, tuple[int, ...]]:
    """The user's `shapes` argument as tuples of positive ints."""
    if isinstance(shapes, str):
        return parse_input_shapes(shapes)
    remedy = 'Give positive sizes by input name, as in shapes={"x": (1, 3, 224, 224)}.'
    try:
        given = {
            name: tuple(map(operator.index, shape))
            for name, shape in ({} if shapes is None else shapes).items()
        }
    except (AttributeError, TypeError):
        raise Error(f"Cannot use {shapes!r} as input shapes.", remedy) from None
    for name, shape in given.items():
        if any(size < 1 for size in shape):
            raise Error(f"Input {name!r} cannot have shape {list(shape)}.", remedy)
        limits.check_tensor(f"Input {name!r}", shape)
    return given


def resolve(declared: Mapping[str, Declared], given: Shapes) -> dict[str, tuple[int, ...]]:
    """A static shape for every input. A symbolic batch size that nothing settles becomes 1."""
    symbols = _symbols(declared, given)
    shapes, examples, defaulted, unsettled = {}, [], [], []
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
            size if isinstance(size, int) else 224 if axis else 1 for axis, size in enumerate(known)
        )
        examples.append(f"{name}:[{','.join(map(str, shapes[name]))}]")
    flag = f'--input-shapes "{" ".join(examples)}"'
    if unsettled:
        raise Error(
            f"The model leaves sizes open: input {'; '.join(unsettled)}.",
            f"Give them, for example {flag} (in Python, shapes=).",
        )
    for name, shape in shapes.items():
        limits.check_tensor(f"Input {name!r}", shape)
    if defaulted:
        names = ", ".join(map(repr, defaulted))
        notice(f"The batch size of {names} is symbolic; using 1. To change it, edit {flag}.")
    return shapes


def _symbols(declared: Mapping[str, Declared], given: Shapes) -> dict[str, int]:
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
