"""A .prototxt as a tree of fields, from protobuf's tokens.

Every fork of Caffe has its own fields, so there is no schema. A message notes which fields were
read instead, and so one that would change a layer's meaning is never passed over.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_encoding, text_format

from tvm_ext.support.errors import Error, refusing_extremes

T = TypeVar("T")
_CLOSING = {"{": "}", "<": ">"}
_MOST_BYTES = 64 * 2**20


def _unquoted(token: str) -> str:
    return text_encoding.CUnescape(token[1:-1]).decode() if token[0] in "\"'" else token


_PARSERS: dict[type, Callable[[str], object]] = {
    bool: text_format.ParseBool,
    int: lambda token: text_format.ParseInteger(token, is_signed=True),
    float: text_format.ParseFloat,
    str: _unquoted,
}


class Message:
    """A field holds tokens or messages."""

    def __init__(self) -> None:
        self._fields: dict[str, list[str | Message]] = defaultdict(list)
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def all(self, name: str, kind: type[T]) -> list[T]:
        """A repeated field. `kind` is `Message`, or a plain type."""
        self._read.add(name)
        return [_converted(name, each, kind) for each in self._fields.get(name, ())]

    def one(self, name: str, default: T) -> T:
        """An optional field, of the type of its default."""
        found = self.all(name, type(default))
        if len(found) > 1:
            raise Error(f"its {name} is given {len(found)} times.")
        return found[0] if found else default

    def within(self, name: str) -> "Message":
        return self.one(name, Message())

    def unread(self) -> Iterator[str]:
        """The fields that nobody has asked for, here or in the messages that were."""
        for name, values in self._fields.items():
            if name not in self._read:
                yield name
            else:
                yield from (
                    x for each in values if isinstance(each, Message) for x in each.unread()
                )

    def __str__(self) -> str:
        return "\n".join(
            f"{name} {{\n{each}\n}}" if isinstance(each, Message) else f"{name}: {each}"
            for name, values in self._fields.items()
            for each in values
        )

    def take(self, tokens: text_format.Tokenizer, closing: str = "") -> "Message":
        """Add the fields up to `closing`, or else to the end."""
        while not (tokens.TryConsume(closing) if closing else tokens.AtEnd()):
            if tokens.AtEnd():
                raise tokens.ParseError(f'The file ends where a "{closing}" is missing.')
            name = tokens.ConsumeIdentifier()
            if tokens.token not in _CLOSING:
                tokens.Consume(":")
            is_list = tokens.TryConsume("[")
            while not (is_list and tokens.TryConsume("]")):
                self._fields[name].append(_value(tokens))
                _ = tokens.TryConsume(",") or tokens.TryConsume(";")
                if not is_list:
                    break
        return self


def _value(tokens: text_format.Tokenizer) -> str | Message:
    token = tokens.token
    if token in _CLOSING:
        tokens.NextToken()
        return Message().take(tokens, _CLOSING[token])
    if token[:1] in ("'", '"'):
        tokens.ConsumeString()
    elif token[:1].isalnum() or token[:1] in ("-", "+", "."):
        tokens.NextToken()
    else:
        raise tokens.ParseError("Expected a value.")
    return str(token)


def _converted(name: str, value: str | Message, kind: type[T]) -> T:
    try:
        found = value if isinstance(value, Message) else _PARSERS[kind](value)
    except (KeyError, ValueError):
        found = None
    if not isinstance(found, kind):
        shown = "{...}" if isinstance(value, Message) else value[:80]
        raise Error(f"its {name} is {shown}, which is no {kind.__name__.lower()}.")
    return found


def read(path: Path) -> Message:
    if path.stat().st_size > _MOST_BYTES:
        raise Error(f"{path} is too large for a .prototxt.", "Check that it is not the weights.")
    # Only comments hold anything but ASCII.
    lines = path.read_text("utf-8-sig", "replace").split("\n")
    with refusing_extremes(str(path)):
        try:
            return Message().take(text_format.Tokenizer(lines))
        except text_format.ParseError as error:
            raise Error(
                f"{path} is not a valid .prototxt: {str(error)[:200]}",
                "Mend that line, and save the file as UTF-8 text.",
            ) from None
