"""`tvm-ext export`: a folder for C programs."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tvm_ext.cli import options
from tvm_ext.support.errors import Error


def export(
    model: Annotated[Path, typer.Argument(help="A model to compile, or a compiled .so.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to make.")],
    target: Annotated[str | None, typer.Option(help="What to compile for. Default: host.")] = None,
    input_shapes: Annotated[str | None, typer.Option(help='Such as "x:[1,3,224,224]".')] = None,
    libs: options.Libs = None,
    tf32: options.Tf32 = False,
    device: options.Device = None,
    host: options.Host = None,
    on_host: options.OnHost = None,
    strict: options.Strict = False,
) -> None:
    """Make a folder with the model, a C header, the runtime libraries and an example."""
    from tvm_ext import api
    from tvm_ext.frontends.shapes import parse_input_shapes
    from tvm_ext.runtime import deploy

    deploy.check_destination(output)
    settings = options.placement(device, host, on_host, strict) | options.libraries(libs, tf32)
    if model.suffix != ".so":
        shapes = None if input_shapes is None else parse_input_shapes(input_shapes)
        deploy.export(api.compile(model, options.resolved(target, **settings), shapes), output)
    elif target is None and input_shapes is None and not settings:
        deploy.export(model, output)
    else:
        raise Error(f"{model} is already compiled.", "Leave out the options for compiling.")
    print(f"Wrote {output}. Build its example with: make -C {shlex.quote(str(output))}")
