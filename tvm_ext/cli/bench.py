"""`tvm-ext bench`."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from tvm_ext import api, targets
from tvm_ext.cli import options, overwriting, terminal
from tvm_ext.support import files
from tvm_ext.support.errors import Error

if TYPE_CHECKING:
    from tvm_ext.bench.contest import Contest
    from tvm_ext.bench.sheet import Sheet
    from tvm_ext.workloads import Workload

#: A tracker and a key.
_Board = tuple[str | None, str | None]
#: For CSV and HTML, for the terminal, for JSON, and why they should not be believed.
_Results: TypeAlias = "tuple[Sheet, str, dict[str, object], str]"

_SECONDS_FOR_A_KERNEL = 120
_TURN_MILLISECONDS = 30


def _output(flag: str, text: str) -> object:
    return typer.Option(flag, metavar="FILE", help=text)


def bench(
    source: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_OP", help="A model, or an op such as conv2d or softmax."),
    ],
    fields: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FIELD=VALUE]...", help="An op's, such as shape=1x64x56x56."),
    ] = None,
    per_layer: Annotated[
        bool, typer.Option("--per-layer", help="Compare the implementations of each layer.")
    ] = False,
    against: Annotated[
        str | None,
        typer.Option(
            help="For a model, any of tvm (stock), tvm.compile, no-libs, no-records, onnxruntime, "
            "litert, openvino, mnn, ncnn; by default tvm and the model's own runtime. For an op "
            "or layers, tvm and names of implementations; by default all."
        ),
    ] = None,
    target: options.Target = None,
    libs: options.Libs = None,
    precision: options.Precision = None,
    tf32: options.Tf32 = False,
    input_shapes: options.InputShapes = None,
    inputs: options.Inputs = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: all physical cores.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often each contestant has a turn.")] = 9,
    json_file: Annotated[Path | None, _output("--json", "Also write the results as JSON.")] = None,
    csv_file: Annotated[Path | None, _output("--csv", "Also write them as CSV.")] = None,
    html_file: Annotated[Path | None, _output("--html", "Also write a page with charts.")] = None,
    log: Annotated[
        Path | None, _output("--tuning-log", "Add the winners of an op or layers to this log.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also time each layer inside the running model.")
    ] = False,
    device: options.Device = None,
    on_host: options.OnHost = None,
    strict: options.Strict = False,
    rpc_tracker: options.Tracker = None,
    rpc_key: options.Key = None,
    tuning_records: options.Records = None,
    winograd: options.Winograd = True,
    plugin: options.Plugins = None,
) -> None:
    """Compare ways to run an operator, each layer or a whole model, with outputs checked."""
    from tvm_ext.bench import operators, page, sheet
    from tvm_ext.bench.contest import Contest

    op, *words = source.split() or [""]
    overwriting.declare(source, json_file, csv_file, html_file, log=log)
    options.plugins(plugin)
    is_op = operators.is_op(op.lower()) and not Path(source).is_file()
    on_board = options.names_a_board(rpc_tracker, rpc_key)
    for wrong, cause, remedy in (
        (fields and not is_op, f"{source} is no op, so it has no fields.", "Leave them out."),
        (is_op and input_shapes, "An op takes no --input-shapes.", "Write: shape=1x64x56x56"),
        (log and not (is_op or per_layer), "A whole model has no winners.", "Add --per-layer."),
        (inputs and (is_op or per_layer), "Layers take random inputs.", "Leave out --inputs."),
        (profile and (is_op or per_layer), "--profile is for a whole model.", "Leave it out."),
        (profile and on_board, "--profile works only on this machine.", "Leave out the board."),
        (threads and on_board, "A board uses all its cores.", "Leave out --threads."),
    ):
        if wrong:
            raise Error(cause, remedy)
    names = None if against is None else against.lower().replace(",", " ").split()
    contest = Contest(
        source,
        options.shapes(input_shapes),
        target and str(options.target(target)),
        threads,
        winograd,
        tuple(plugin or ()),
        tuple(map(str, tuning_records or ())),
        options.placement(device, None, on_host, strict) | options.computing(libs, precision, tf32),
    )
    board = (rpc_tracker, rpc_key)
    with options.applying(tuning_records), terminal.showing_progress():
        if is_op or per_layer:
            workload = operators.parse(op.lower(), [*words, *(fields or ())]) if is_op else None
            results, text, data, problem = _layers(contest, workload, names, rounds, board, log)
        else:
            results, text, data, problem = _model(contest, names, inputs, rounds, board)
    print(text)
    for path, contents in (
        (json_file, json.dumps(data, indent=2) + "\n"),
        (csv_file, sheet.as_csv(results)),
        (html_file, page.render(results)),
    ):
        if path:
            with files.atomic_path(path) as staged:
                staged.write_text(contents, "utf-8", errors="replace", newline="")
    if profile:
        from tvm_ext.bench import profile as profiling

        with options.applying(tuning_records), terminal.showing_progress():
            text = profiling.report(contest, inputs)
        print(f"\n{text}")
    if problem:
        raise Error(problem)


def _model(
    contest: "Contest", names: list[str] | None, inputs: Path | None, rounds: int, board: _Board
) -> _Results:
    from tvm_ext import boards
    from tvm_ext.bench import local, remote, report

    if options.names_a_board(*board):
        connect = functools.partial(boards.connect, *map(str, board))
        outcome = remote.run(contest, names, inputs, rounds, connect)
    else:
        outcome = local.run(contest, names, inputs, rounds)
    problem = report.problem(outcome)
    return report.as_sheet(outcome), report.table(outcome), report.as_json(outcome), problem


def _layers(
    contest: "Contest",
    workload: "Workload | None",
    names: list[str] | None,
    rounds: int,
    board: _Board,
    log: Path | None,
) -> _Results:
    from tvm_ext import autotvm
    from tvm_ext.autotvm.trials import Trials
    from tvm_ext.bench import ab, sheet
    from tvm_ext.bench.contest import Conditions

    writer = autotvm.callback.log_to_file(log) if log else None
    if writer:
        writer.history()
    tracker, key = board
    settings = {"threads": contest.threads, "winograd": contest.winograd, **contest.options}
    runner, target = options.runner(tracker, key, _SECONDS_FOR_A_KERNEL, contest.target, **settings)
    runner.min_repeat_ms = _TURN_MILLISECONDS
    trials = Trials(autotvm.measure_option(runner=runner), target)
    if workload:
        if targets.precision(target) == "float16":
            workload = dataclasses.replace(workload, dtype="float16")
        subjects = [ab.Subject(workload.op, workload)]
    elif not (subjects := ab.layers_of(api.prepare(contest.source, contest.shapes), target)):
        raise Error(f"{contest.source} has no layer with a strategy.", "See tvm-ext explain.")
    matches, records = ab.run(subjects, trials, rounds, names)
    if writer:
        writer.append(records)
    facts = targets.is_emulated(target), Conditions.of(target)
    results = sheet.Sheet(contest.source, str(targets.hardware(target)), matches, *facts)
    lost = [match.title for match in matches if all(row.failure for row in match.rows)]
    problem = f"Every contestant failed on {', '.join(lost)}." if lost else ""
    return results, sheet.table(results), sheet.as_json(results), problem
