"""What the package tells its user: errors and notices."""

import contextlib
import difflib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator

from tvm_ext.support import text


class Error(Exception):
    """Anything that a user can cause. The message gives the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(text.lines(f"{cause}\n{remedy}" if remedy else str(cause)))

    @property
    def cause(self) -> str:
        """The first line."""
        return str(self).partition("\n")[0]


class MissingToolError(Error):
    """A compiler or a linker is not installed."""


class SessionLimitError(Error):
    """A board ended a session that had reached its time limit."""


class Notice(UserWarning):
    """Something worth knowing that did not stop the work."""


_given: set[str] = set()
_SCRIPT = re.compile(r"# |@[IRT]\.|with [RT]\.|for \w+(, \w+)* in |Error in pass: |Location \(TVM")
_OVERFLOW = re.compile(r"Literal value (\d+) exceeds range of int32")
_IR = re.compile(r"\s*\b(?:[RT]|ir|tirx|relax)\.[\w.]+\(")


def notice(message: str, *, once: bool = False) -> None:
    """Warn with a `Notice`; with `once`, only the first time in this process."""
    if once and message in _given:
        return
    _given.add(message)
    warnings.warn(text.lines(message), Notice, stacklevel=2)


def suggest(name: str, known: Iterable[str]) -> str:
    """A remedy for a misspelt name: the nearest known one, or a list of them."""
    names = list(known)
    listed = ", ".join(map(text.line, names[:12])) + (", ..." if len(names) > 12 else "")
    close = difflib.get_close_matches(name, names, n=1)
    return (
        f"Did you mean {text.line(close[0])}? " if close else ""
    ) + f"Known: {listed or 'none'}."


@contextlib.contextmanager
def refusing_extremes(what: str) -> Iterator[None]:
    """Around a parser whose own errors are dealt with: Python's limits on depth and on digits."""
    try:
        yield
    except RecursionError:
        raise Error(f"{what} is nested too deeply.", "Remove the surplus levels.") from None
    except (ValueError, OverflowError):
        raise Error(f"{what} has a number with too many digits.", "Mend that number.") from None


def gist(error: BaseException) -> str:
    """The cause of one of ours, or the gist of another library's, without its stack trace."""
    if isinstance(error, Error):
        return error.cause
    if overflow := _OVERFLOW.search(str(error)):
        return (
            f"a size or an index reaches {int(overflow[1]):,}, which is too large for 32 bits. "
            "Channels count as padded to whole vectors. Use a smaller batch or image."
        )
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # TVM goes on to print the IR in question, on the same line or on those that follow.
    prose = [
        _IR.split(line)[0] for line in itertools.takewhile(lambda x: not _SCRIPT.match(x), lines)
    ]
    return next(filter(None, reversed(prose)), type(error).__name__)[:300]


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Around a user's own code: what it raises becomes an `Error` that starts with `culprit`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"{culprit}: {type(error).__name__}: {gist(error)}") from error
