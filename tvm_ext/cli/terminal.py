"""What the command shows: its progress, and text in which no name can steer the terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tvm_ext.support import progress, text


class _Guarded:
    def __init__(self, stream: TextIO) -> None:
        self.bare = stream

    def write(self, written: str) -> int:
        return self.bare.write(text.lines(written))

    def __getattr__(self, name: str) -> object:
        return getattr(self.bare, name)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Within this block, control characters are printed as escapes, whoever prints them."""
    out, err = (cast(TextIO, _Guarded(each)) for each in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Show progress on stderr: a bar on a terminal, and otherwise a line for each activity."""
    console = Console(file=getattr(sys.stderr, "bare", sys.stderr))
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    display = Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task, last = display.add_task("", total=None), ""

    def listen(activity: str, done: int, total: int | None) -> None:
        nonlocal task, last
        if activity != last and not console.is_terminal:
            print(f"{activity}...", file=sys.stderr, flush=True)
        elif activity != last:
            display.remove_task(task)
            task = display.add_task(text.line(activity), total=total)
        display.update(task, completed=done, total=total)
        last = activity

    # While it shows, the display puts streams of its own in place of ours.
    showing = display if console.is_terminal else contextlib.nullcontext()
    with showing, guarded(), progress.listening(listen):
        yield
