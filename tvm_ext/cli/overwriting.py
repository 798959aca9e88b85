"""Keeps a command from writing over a file that it reads, under whichever name.

A command declares its outputs first. What it goes on to read is not all on its command line: a
model names its external data, and a plugin imports others. So Python's audit event for opening a
file is watched. Every command reads before it writes, so a clash stops it with nothing lost.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from tvm_ext.support import files
from tvm_ext.support.errors import Error

#: The running command's outputs. Those that it adds to, it has to read.
_replaced: list[Path] = []
_extended: list[Path] = []


@contextlib.contextmanager
def one_command() -> Iterator[None]:
    """Outputs are forgotten at the end of this block."""
    try:
        yield
    finally:
        _replaced.clear()
        _extended.clear()


def declare(source: str, *replaced: Path | None, log: Path | None = None) -> None:
    """Fail now if the command on the model `source` may not write these files, or add to `log`."""
    for group, paths in ((_replaced, replaced), (_extended, [log])):
        for path in filter(None, paths):
            files.check_writable(path)
            if any(_is_same(path, other) for other in (*_replaced, *_extended)):
                raise Error(f"{path} is named twice, so one would be lost.", "Choose another name.")
            if path.exists():
                _refuse([path], source, "the model")
                _watch_reading()
            group.append(path)


def check_modules() -> None:
    """Refuse an output that is an imported module. Python may have read only its cached form."""
    if existing := [path for path in (*_replaced, *_extended) if path.exists()]:
        for module in list(sys.modules.values()):
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
                _refuse(existing, file, f"the module {file}")


@functools.cache
def _watch_reading() -> None:
    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if _replaced and event == "open":
            path, mode, _ = arguments
            if isinstance(path, str | os.PathLike) and mode == "r":
                _refuse(_replaced, path, f"{path}, which this command reads")

    sys.addaudithook(hook)


def _refuse(outputs: list[Path], read: files.PathLike, what: str) -> None:
    for output in outputs:
        if _is_same(output, read):
            raise Error(f"The output {output} would replace {what}.", "Choose another name for it.")


def _is_same(one: Path, other: files.PathLike) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
