"""Text that comes from users' files, made safe for a terminal."""

import re

#: Control characters, those that break or reorder a line, and the bytes of a name that is no UTF-8.
_UNSAFE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_IN_A_LINE, _IN_LINES = re.compile(_UNSAFE), re.compile(rf"(?![\t\n]|\r\n){_UNSAFE}")


def line(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey written as Python's escapes."""
    return _IN_A_LINE.sub(_escape, text)


def lines(text: str) -> str:
    """The same, but line ends and tabs stay."""
    return _IN_LINES.sub(_escape, text)


def _escape(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
