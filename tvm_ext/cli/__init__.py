"""The `tvm-ext` command."""

import re
import sys
import warnings
from importlib import metadata
from typing import Annotated, Any

import typer

from tvm_ext.cli import startup  # noqa: F401  (before TVM is imported)

# isort: split
from tvm_ext.cli import (
    bench,
    board,
    cache,
    check,
    doctor,
    export,
    models,
    overwriting,
    reading,
    terminal,
    tune,
)
from tvm_ext.support.errors import Error, Notice

#: Longer than any file's name.
_ENDLESS_NUMBER = re.compile(r"\d{256}")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("check")(reading.with_flags(check.check))
app.command("compile")(reading.with_flags(models.compile_command))
app.command("run")(reading.with_flags(models.run))
app.command("explain")(reading.with_flags(models.explain))
app.command("tune")(reading.with_flags(tune.tune))
app.command("records")(tune.records)
app.command("bench")(reading.with_flags(bench.bench))
app.command("export")(reading.with_flags(export.export))
app.command("cache")(cache.cache)
app.command("doctor")(doctor.doctor)
app.add_typer(board.app, name="board")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tvm_ext {metadata.version('tvm_ext')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile, tune, run and compare CNNs with Apache TVM and hand-written schedules."""


def _show_notices_plainly() -> None:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, Notice):
            print(f"note: {message}", file=sys.stderr)
        else:
            usual(message, category, *where, **more)

    warnings.showwarning = show


def _check_numbers(arguments: list[str]) -> None:
    """Python refuses to convert thousands of digits, and a float overflows at 309."""
    for argument in arguments:
        if _ENDLESS_NUMBER.search(argument):
            raise Error(
                f"{argument[:40]}... has a number with too many digits.", "Mend that number."
            )


def main(argv: list[str] | None = None) -> None:
    """Run the command. An error that the user can mend is printed without a traceback."""
    with warnings.catch_warnings(), terminal.guarded(), overwriting.one_command():
        _show_notices_plainly()
        try:
            _check_numbers(sys.argv[1:] if argv is None else argv)
            app(argv, prog_name="tvm-ext")
        except Error as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(1)
