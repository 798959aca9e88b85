"""Times the benchmark models beside their peers, and prints the ratios and their means."""

import argparse
import os
import statistics
import sys
import warnings
from pathlib import Path

import chart

import tvm_ext
from tvm_ext import targets
from tvm_ext.bench import local, ratios, report
from tvm_ext.bench.contest import NO_RECORDS, OURS, Contest
from tvm_ext.cli.options import shapes
from tvm_ext.support import files
from tvm_ext.support.tables import aligned

BUILT_IN = ["resnet18", "resnet50", "mobilenetv2", "espcn"]
ROUGH = 1e-2
PEERS = ["onnxruntime", "openvino", "mnn", "ncnn"]


def default_models() -> list[str]:
    """The built-in models, and YOLOX-nano if TVM_EXT_TEST_MODELS holds it."""
    yolox = Path(os.environ.get("TVM_EXT_TEST_MODELS", ""), "yolox_nano.onnx")
    return [*BUILT_IN, str(yolox)] if yolox.is_file() else BUILT_IN


def measure(source: str, args: argparse.Namespace) -> dict[str, list[float]]:
    """Each round's seconds for every contestant that gave an answer."""
    contest = Contest(source, shapes(args.input_shapes), threads=args.threads)
    outcome = local.run(contest, [NO_RECORDS, *args.against.split(",")], None, args.rounds)
    print(report.table(outcome), file=sys.stderr, flush=True)
    if problem := report.problem(outcome):
        sys.exit(problem)
    # A peer that is merely less exact than our bound still counts against us.
    usable = [e for e in outcome.entries if not e.failure and (e.error or 0) < ROUGH]
    return {entry.name: entry.rounds for entry in usable}


def table(
    title: str, results: dict[str, dict[str, list[float]]], ours: str, rivals: list[str]
) -> str:
    """One row for each model: our time, then how many times as fast as each rival that is."""
    rows, lines = [(title, "ms", *rivals, "fastest peer")], []
    for model, rounds in results.items():
        speed = {name: ratios.of(rounds[name], rounds[ours]).median for name in rounds}
        peers = [speed[name] for name in rivals if name in speed and name in PEERS]
        lines.append([*map(speed.get, rivals), min(peers, default=None)])
        cells = (f"{each:.2f}" if each else "failed" for each in lines[-1])
        rows.append((model, f"{statistics.median(rounds[ours]) * 1e3:.2f}", *cells))
    columns = (list(filter(None, column)) for column in zip(*lines, strict=True))
    means = (f"{statistics.geometric_mean(column):.2f}" if column else "" for column in columns)
    return "\n".join(aligned([*rows, ("geometric mean", "", *means)]))


def main() -> None:
    """A table for the untuned build, and one for the build with the shipped records."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=default_models())
    parser.add_argument("--against", default=",".join(PEERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--input-shapes")
    parser.add_argument("--chart", type=Path, help="an SVG file for the untuned build's speeds")
    args = parser.parse_args()
    warnings.simplefilter("ignore", tvm_ext.Notice)
    rivals, results = args.against.split(","), {}
    for source in args.models:
        results[Path(source).stem] = measure(source, args)
    print(table("untuned", results, NO_RECORDS, rivals), end="\n\n")
    print(table("with records", results, OURS, [NO_RECORDS, *rivals]))
    if args.chart:
        speeds = {
            model: {
                name: ratios.of(rounds["onnxruntime"], times).median
                for name, times in (rounds | {OURS: rounds[NO_RECORDS]}).items()
            }
            for model, rounds in results.items()
        }
        hardware = f"{args.threads} threads on {targets.hardware(tvm_ext.target()).name}"
        caption = f"Speed beside ONNX Runtime's: untuned, float32, batch 1, {hardware}"
        with files.atomic_path(args.chart) as staged:
            staged.write_text(chart.svg(speeds, caption), "utf-8")


if __name__ == "__main__":
    main()
