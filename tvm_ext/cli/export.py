"""`tvm-ext export`: a folder for C programs."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tvm_ext.cli import options
from tvm_ext.support.errors import Error

_Standalone = Annotated[
    bool, typer.Option("--standalone", help="Make a library that needs no runtime, for any system.")
]
_Name = Annotated[
    str | None,
    typer.Option(help="Standalone: what its symbols and files are called. Default: net."),
]
_Small = Annotated[
    bool, typer.Option("--small", help="Standalone: use no algorithm that enlarges the weights.")
]
_WithAvx512 = Annotated[
    bool, typer.Option("--with-avx512", help="Standalone: carry an AVX2 and an AVX-512 build.")
]


def export(
    model: Annotated[str, typer.Argument(help="A model to compile, or a compiled .so.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to make.")],
    target: Annotated[str | None, typer.Option(help="What to compile for. Default: host.")] = None,
    standalone: _Standalone = False,
    name: _Name = None,
    small: _Small = False,
    with_avx512: _WithAvx512 = False,
    input_shapes: options.InputShapes = None,
    tuning_records: options.Records = None,
    plugin: options.Plugins = None,
    libs: options.Libs = None,
    precision: options.Precision = None,
    tf32: options.Tf32 = False,
    pin: options.Pins = None,
    device: options.Device = None,
    host: options.Host = None,
    on_host: options.OnHost = None,
    strict: options.Strict = False,
) -> None:
    """Make a folder with the model, a C header, its libraries and an example."""
    from tvm_ext import api, deploy, targets
    from tvm_ext.runtime.deploy import check_destination, check_served

    if not standalone and (name is not None or small or with_avx512):
        raise Error("--name, --small and --with-avx512 need --standalone.", "Add that flag.")
    check_destination(output)
    options.plugins(plugin)
    settings = options.placement(device, host, on_host, strict) | options.computing(
        libs, precision, tf32
    )
    shapes = options.shapes(input_shapes)
    if standalone:
        deploy.export_standalone(
            model,
            output,
            name="net" if name is None else name,
            target=options.resolved(target, **settings),
            shapes=shapes,
            records=tuning_records,
            small=small,
            with_avx512=with_avx512,
        )
        print(f"Wrote {output}. Its README.md says how to use it.")
        return
    if Path(model).suffix != ".so":
        chosen = options.resolved(target, **settings)
        check_served(targets.as_json(chosen), targets.host_arch(chosen))
        deploy.export(api.compile(model, chosen, shapes, tuning_records), output)
    elif target is None and shapes is None and not settings and not tuning_records:
        deploy.export(model, output)
    else:
        raise Error(f"{model} is already compiled.", "Leave out the options for compiling.")
    print(f"Wrote {output}. Build its example with: make -C {shlex.quote(str(output))}")
