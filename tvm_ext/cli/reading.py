"""The flags that say how to read a model, for every command that takes one."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from tvm_ext.runtime import saved
from tvm_ext.support.errors import Error

_FLAGS = {
    "output_names": (str, 'The tensors to take as outputs, such as "pool5,prob".'),
    "signature": (str, "A SavedModel's. Default: serving_default."),
    "prototxt": (Path, "A Caffe model's structure, if it does not lie beside the weights."),
}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, whose first argument is a model, with the flags attached to that argument."""
    own = inspect.signature(command)
    first = next(iter(own.parameters))
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, typer.Option(help=text)],
        )
        for name, (kind, text) in _FLAGS.items()
    ]

    @functools.wraps(command)
    def run(
        output_names: str | None, signature: str | None, prototxt: Path | None, **given: object
    ) -> None:
        if (output_names, signature, prototxt) != (None, None, None):
            from tvm_ext.frontends.reading import Reading, Source

            if saved.is_library(source := Source(given[first])):
                raise Error(
                    f"{source} is already compiled.", "Leave out the options for compiling."
                )
            names = (
                None
                if output_names is None
                else re.findall(r"[^,\s](?:[^,]*[^,\s])?", output_names)
            )
            source.reading = Reading.of(None, names, signature, prototxt)
            given[first] = source
        command(**given)

    run.__signature__ = own.replace(parameters=[*own.parameters.values(), *added])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {each.name: each.annotation for each in added}
    return run
