"""The names that users give to sizes, and the rules on them. This needs no import of TVM."""

import keyword
import re
from dataclasses import dataclass

from tvm_ext.support.errors import Error

#: Kernels index with 32 bits; this leaves room for borders and whole tiles.
MAX_ELEMENTS = 2**30

_NUMBER = r"0*[1-9][0-9]{0,9}"
_WRITTEN = re.compile(rf"([A-Za-z_][A-Za-z0-9_]*)(?:=({_NUMBER}))?(?:<=({_NUMBER}))?")


@dataclass(frozen=True)
class Named:
    """A size that stays open until run time. Plans are made for its `typical` value."""

    name: str
    typical: int | None = None
    most: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Named":
        found = _WRITTEN.fullmatch(re.sub(r"\s*(<=|=)\s*", r"\1", text.strip()))
        if not found or not is_name(found[1]):
            raise Error(
                f"{text!r} is neither a positive size nor the name of one.",
                'Write a name as "h"; with its typical value as "h=224"; with its maximum as '
                '"h=224<=1080".',
            )
        return cls(found[1], *(int(each) if each else None for each in found.groups()[1:]))

    def __post_init__(self) -> None:
        if (self.typical or 1) > self.limit:
            raise Error(f"The typical value in {self} is over its maximum.", "Lower it.")

    @property
    def limit(self) -> int:
        return min(self.most or MAX_ELEMENTS, MAX_ELEMENTS)

    def __str__(self) -> str:
        typical = f"={self.typical}" if self.typical else ""
        return f"{self.name}{typical}{f'<={self.most}' if self.most else ''}"


def is_name(text: str) -> bool:
    """Sizes are stored as Python's expressions."""
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def usual_value(axis: int, rank: int) -> int:
    """The typical value of a name that has none: of a batch, an image's side or a length."""
    return 1 if axis == 0 and rank > 1 else 256 if rank > 3 else 128


@dataclass(frozen=True)
class Rule:
    """What the sizes called `names` must meet, in words."""

    names: tuple[str, ...]
    text: str
