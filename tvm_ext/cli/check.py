"""`tvm-ext check`."""

import typer

from tvm_ext.cli import options, terminal
from tvm_ext.runtime import saved
from tvm_ext.support.errors import Error


def check(
    source: options.Source,
    inputs: options.Inputs = None,
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    rpc_tracker: options.Tracker = None,
    rpc_key: options.Key = None,
    tuning_records: options.Records = None,
    winograd: options.Winograd = True,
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
    """Compare a model's outputs with those of its format's own runtime."""
    from tvm_ext import checking

    if saved.is_library(source):
        raise Error(
            f"{source} is already compiled, so there is nothing to compare it with.",
            "Give the model that it was made from, and the same options.",
        )
    options.plugins(plugin)
    settings = options.placement(device, host, on_host, strict) | options.computing(
        libs, precision, tf32
    )
    shapes = options.shapes(input_shapes)
    with (
        options.applying(tuning_records),
        terminal.showing_progress(),
        options.board(rpc_tracker, rpc_key) as session,
    ):
        chosen = options.resolved(target, session, winograd=winograd, **settings)
        report = checking.check(source, chosen, shapes, inputs=inputs, board=session)
    print(report)
    raise typer.Exit(0 if report.ok else 1)
