"""Reads and appends to tuning logs, which several processes may share."""

import contextlib
import fcntl
import gc
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tvm_ext.records.record import VERSION, Key, Record, decode, decode_key, encode
from tvm_ext.support.errors import Error
from tvm_ext.support.files import PathLike

_OPENING = '{"input": '
_AFTER_INPUT = ', "config": '
#: A power cut can leave zeros where a line was to be.
_BLANK = " \t\r\n\0\ufeff"
_LONGEST_LINE = 1 << 20
#: How UTF-16 looks when it is read as UTF-8: its mark, or ASCII with a zero after each letter.
_UTF16 = re.compile("\ufffd\ufffd(\0|.\0|$)|([ -~]\0){8}")
_UNREADABLE = {
    RecursionError: "it is nested too deeply",
    ValueError: "it has a number with too many digits",
}
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def read(path: PathLike) -> list[Record]:
    """Every record of the log."""
    with _without_collection():
        return list(stream(path))


def stream(path: PathLike) -> Iterator[Record]:
    """The log's records, one by one. A last line that was cut short is passed over."""
    keys: dict[str, Key] = {}
    try:
        with Path(path).open(encoding="utf-8", errors="replace") as lines:
            for number, line in enumerate(lines, 1):
                line = line.strip(_BLANK)
                if not line or line[0] == "#":
                    continue
                try:
                    yield _parse(line, keys)
                except _DAMAGE as error:
                    if not _is_torn(line) or any(later.strip(_BLANK) for later in lines):
                        raise _refusal(path, number, line, error) from None
    except OSError as error:
        raise Error(
            f"Cannot read the tuning log {path}: {error.strerror}.", "tvm-ext tune writes one."
        ) from error


def _parse(line: str, keys: dict[str, Key]) -> Record:
    """Lines of one task begin alike, so `keys` saves parsing each beginning more than once."""
    head, _, rest = line.partition(_AFTER_INPUT)
    key = keys.get(head)
    data = json.loads('{"config": ' + rest if key else line)
    if data["version"] != VERSION:
        raise ValueError("its version is unknown")
    if key is None:
        key = decode_key(data["input"])
        if rest and head == _OPENING + json.dumps(data["input"]):
            keys[head] = key
    return decode(key, data)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would walk all the records again and again, and none is garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _loads(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_torn(line: str) -> bool:
    """Whether `line` is the start of a record without its end."""
    line = line.strip(_BLANK)
    is_closed = line.endswith("}") and line.count("{") == line.count("}")
    has_begun = bool(line) and _OPENING.startswith(line[: len(_OPENING)])
    return has_begun and not is_closed and _loads(line) is None


def _refusal(path: PathLike, number: int, line: str, error: Exception) -> Error:
    if _UTF16.match(line):
        return Error(f"{path} is UTF-16 text, but a tuning log is UTF-8.", "Save it as UTF-8.")
    data, where = _loads(line), f"{path}, line {number},"
    version = data.get("version", data.get("v")) if isinstance(data, dict) else None
    if isinstance(version, str) and version.startswith("tvm_ext/") and version != VERSION:
        return Error(f"{where} has the log format {version[:40]}.", "Upgrade tvm_ext to read it.")
    if version not in (None, VERSION) and ({"input", "result"} <= set(data) or "r" in data):
        return Error(
            f"{where} was written by TVM 0.19 or earlier. Its knobs belong to TE schedules, which "
            "TVM has removed, and mean nothing to today's templates.",
            "Tune again with tvm-ext tune, into a new log.",
        )
    reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:100]
    if data is None:
        reason = _UNREADABLE.get(type(error), "it is not JSON")
    return Error(
        f"{where} is not a tuning record: {reason}.",
        "If this is a tuning log, delete or mend that line; the others stay valid.",
    )


@contextlib.contextmanager
def locked(path: PathLike) -> Iterator[int]:
    """A descriptor of the log, which is created if need be, while no other writer has one."""
    while True:
        descriptor = None
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # While we waited, the file may have been replaced by its best records.
            if os.path.samestat(os.fstat(descriptor), Path(path).stat()):
                try:
                    yield descriptor
                finally:
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share it
                return
        except OSError as error:
            raise Error(
                f"Cannot write the tuning log {path}: {error.strerror}.",
                "Its earlier records are safe. Mend that, and the same command resumes.",
            ) from error
        finally:
            if descriptor is not None:
                os.close(descriptor)


def text(records: Iterable[Record]) -> str:
    """The records as the lines of a log."""
    return "".join(f"{encode(record)}\n" for record in records)


def append(path: PathLike, records: Sequence[Record]) -> None:
    """Add all of `records` to the log, or none."""
    with locked(path) as descriptor:
        size = _end_with_a_whole_line(descriptor)
        data = text(records).encode()
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
        except BaseException:
            os.ftruncate(descriptor, size)
            raise


def _end_with_a_whole_line(descriptor: int) -> int:
    """Drop a torn last line, which would be damage once others follow it. Returns the size."""
    size = os.fstat(descriptor).st_size
    start = max(size - _LONGEST_LINE, 0)
    tail = os.pread(descriptor, size - start, start)
    before, newline, last = tail.rstrip(b" \t\r\n\0").replace(b"\r", b"\n").rpartition(b"\n")
    if _is_torn(last.decode(errors="replace")):
        size = start + len(before + newline)
        os.ftruncate(descriptor, size)
    elif tail and not tail.endswith(b"\n"):
        size += os.write(descriptor, b"\n")
    return size
