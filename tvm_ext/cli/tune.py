"""`tvm-ext tune` and `tvm-ext records`."""

import math
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from tvm_ext import targets
from tvm_ext.cli import options, overwriting, terminal
from tvm_ext.runtime import saved
from tvm_ext.support.errors import Error, suggest

_TUNERS = {"xgb": "XGBTuner", "random": "RandomTuner", "gridsearch": "GridSearchTuner"}
_INTERRUPTED = 130


def tune(
    source: options.Source,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The log. Default: the model's name with .jsonl."),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(min=1, help="In all, those in the log included. Default: 24 for each layer."),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="A budget of time.")] = None,
    tuner: Annotated[str, typer.Option(help="xgb, random or gridsearch.")] = "xgb",
    early_stopping: Annotated[
        int | None, typer.Option(min=1, help="Leave a task after so many trials without a gain.")
    ] = None,
    ops: Annotated[str, typer.Option(help="Only these, such as conv2d,dense.")] = "",
    layers: Annotated[str, typer.Option(help='Only these, such as "conv2d_3,dense*".')] = "",
    target: options.Target = None,
    libs: options.Libs = None,
    precision: options.Precision = None,
    tf32: options.Tf32 = False,
    device: options.Device = None,
    input_shapes: options.InputShapes = None,
    rpc_tracker: options.Tracker = None,
    rpc_key: options.Key = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="Builds at once. Default: one for each CPU.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for a build, and for a run.")] = 60,
    seed: Annotated[int, typer.Option(help="For the tuner's random choices.")] = 0,
    winograd: options.Winograd = True,
    plugin: options.Plugins = None,
) -> None:
    """Search for each layer's fastest implementation and knobs. The same command resumes."""
    started = time.monotonic()
    from tvm_ext import autotvm
    from tvm_ext.autotvm import campaign, report
    from tvm_ext.autotvm.trials import Trials

    if tuner not in _TUNERS:
        raise Error(f"There is no tuner {tuner!r}.", suggest(tuner, _TUNERS))
    if minutes is not None and not 0 < minutes < math.inf:
        raise Error(f"--minutes is {minutes:g}.", "Give a positive number.")
    if saved.is_library(source):
        raise Error(f"{source} is already compiled.", "Give the model that it was made from.")
    output = output or Path(f"{Path(source).stem.replace(':', '-')}.jsonl")
    overwriting.declare(source, log=output)
    log = autotvm.callback.log_to_file(output)
    builder = autotvm.LocalBuilder(timeout, parallel)
    shapes = options.shapes(input_shapes)
    options.plugins(plugin)
    budget = campaign.Budget(trials, minutes and started + 60 * minutes, early_stopping)
    try:
        with terminal.showing_progress():
            settings = options.placement(device) | options.computing(libs, precision, tf32)
            runner, chosen = options.runner(
                rpc_tracker, rpc_key, timeout, target, winograd=winograd, **settings
            )
            bench = Trials(autotvm.measure_option(builder, runner), chosen)
            tasks = autotvm.task.extract_from_program(
                source, chosen, shapes=shapes, ops=_listed(ops), layers=_listed(layers)
            )
            if not tasks:
                raise Error(
                    f"{source} has no layer to tune{' among those asked for' * bool(ops)}.",
                    "Only layers of fixed shapes have templates: see tvm-ext explain.",
                )
            run = campaign.Campaign(tasks, getattr(autotvm, _TUNERS[tuner]), bench, log, seed)
            run.run(budget)
    except KeyboardInterrupt:
        print(f"Interrupted. The same command resumes from {output}.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None

    print(report.table(run.groups), *report.failures(run.records), sep="\n")
    earlier = f", after {run.resumed} that it already had" if run.resumed else ""
    seconds = time.monotonic() - started
    print(f"\n{run.trials - run.resumed} trials in {seconds:.0f} s went to {output}{earlier}.")
    if targets.is_emulated(chosen):
        print("These times are an emulator's. They apply to no real board.")
    command = ["tvm-ext", "compile", source, "--target", options.target_text(chosen, target)]
    command += ["--libs", libs] if libs else []
    command += ["--precision", targets.precision(chosen)] if precision or tf32 else []
    command += ["--device", device] if device else []
    command += ["--input-shapes", input_shapes] if input_shapes else []
    command += source.reading.flags() if hasattr(source, "reading") else []
    command += [word for each in plugin or () for word in ("--plugin", each)]
    command += ["--no-winograd"] * (not winograd) + ["--tuning-records", str(output)]
    print(f"Compile with: {shlex.join(command)}")


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def records(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Tuning logs.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The log to add to. It may be one of them.")
    ],
    best: Annotated[
        bool, typer.Option("--best", help="Keep only what a compile can choose.")
    ] = False,
) -> None:
    """Merge tuning logs, or cut them to their best records."""
    from tvm_ext import autotvm

    print(f"{output} has {autotvm.record.merge(logs, output, best=best)} records.")
