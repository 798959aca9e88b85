"""Tunes each model for some minutes, and times it beside its untuned build and MetaSchedule's."""

import argparse
import functools
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import turns
import tvm
from models import default_models
from tvm import relax

import tvm_ext
from tvm_ext import targets
from tvm_ext.accuracy.bounds import TOLERANCE
from tvm_ext.bench import ratios
from tvm_ext.codegen import shared_library
from tvm_ext.hardware import probe
from tvm_ext.runtime import arrays
from tvm_ext.support import workers
from tvm_ext.support.tables import aligned


def build_candidate(candidate: Any, folder: Path) -> str:
    """One of MetaSchedule's candidates as a library, in a folder that it will delete."""
    rewrite = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)
    path = Path(tempfile.mkdtemp(dir=folder), "candidate.so")
    shared_library.save(
        tvm.tirx.build(rewrite(candidate.mod), candidate.target), probe.host_arch(), path
    )
    return str(path)


def metaschedule(source: str, minutes: float, folder: Path, batch: int) -> Path:
    """The library that MetaSchedule makes. Its minutes start once its slow imports are done."""
    importlib.import_module("tvm.s_tir.tensor_intrin")
    from tvm.s_tir import meta_schedule as ms

    os.environ["TVM_NUM_THREADS"] = str(probe.thread_count())  # for its runner's process
    plain = targets.as_json(tvm_ext.target("host"))
    target = tvm.target.Target({key: value for key, value in plain.items() if key != "model"})
    mod = tvm_ext.import_model(source)
    with tvm_ext.disabled(), target:
        mod = relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(mod))
        # The convolutions come first, in case its time ends before its first round does.
        extracted = ms.relax_integration.extract_tasks(mod, target)
        extracted = sorted(extracted, key=lambda task: "conv2d" not in task.task_name)
        tasks, weights = ms.relax_integration.extracted_tasks_to_tune_contexts(
            extracted, str(folder)
        )
        database = ms.database.JSONDatabase(work_dir=str(folder))
        scheduler = ms.task_scheduler.GradientBased()
        deadline = time.monotonic() + 60 * minutes

        # Its own builder imports for a minute in every batch, so it is lent our forks instead.
        # It has no budget of time: a builder that is called after the deadline ends the search.
        @tvm.ir.utils.derived_object
        class UntilDeadline(ms.builder.PyBuilder):
            def build(self, inputs):
                if time.monotonic() > deadline:
                    raise TimeoutError("the budget is spent")
                jobs = [functools.partial(build_candidate, each, folder) for each in inputs]
                made = {at: it for at, it, _ in workers.run_all(jobs, probe.thread_count(), 30)}
                return [
                    ms.builder.BuilderResult(
                        *((it, None) if isinstance(it, str) else (None, str(it)))
                    )
                    for _, it in sorted(made.items())
                ]

        try:
            ms.tune_tasks(
                tasks=tasks,
                task_weights=weights,
                work_dir=str(folder),
                max_trials_global=10**6,
                num_trials_per_iter=batch,
                builder=UntilDeadline(),
                database=database,
                task_scheduler=scheduler,
            )
        except Exception:
            if time.monotonic() < deadline:
                raise
        for number in range(len(tasks)):
            scheduler.touch_task(number)  # This records a batch that is measured but not yet read.
        records = database.get_all_tuning_records()
        tuned = sum(bool(database.query_tuning_record(t.mod, target, "main")) for t in tasks)
        print(f"MetaSchedule: {len(records)} trials; {tuned} of {len(tasks)} tasks have a record")
        if not records:
            sys.exit("MetaSchedule measured nothing, so there is nothing to compare with.")
        with database, tvm.transform.PassContext(opt_level=3):
            mod = relax.transform.MetaScheduleApplyDatabase()(mod)
        tvm.compile(mod, target).export_library(str(folder / "model.so"))
    return folder / "model.so"


def set_up(library: Path, x: np.ndarray, expected: np.ndarray) -> turns.Ready:
    module = tvm.runtime.load_module(str(library))
    return turns.on_device(module, tvm.cpu(), x, str(library), expected, TOLERANCE)


def compare(source: str, args: argparse.Namespace, folder: Path) -> tuple[str, ...]:
    """One row of the table. Each build has its own process; each ratio is the rounds' median."""
    log = folder / f"{Path(source).stem}.jsonl"
    if not log.exists():
        command = [sys.executable, "-m", "tvm_ext", "tune", source, "-o", str(log)]
        subprocess.run([*command, "--minutes", str(args.minutes)], check=True, stdout=sys.stderr)
    builds = {name: log.with_suffix(f".{name}.so") for name in ("tuned", "untuned")}
    tvm_ext.compile(source, records=log).save(builds["tuned"])
    (untuned := tvm_ext.compile(source)).save(builds["untuned"])
    if source in args.metaschedule.split(","):
        work = Path(tempfile.mkdtemp(prefix="metaschedule-", dir=folder))
        builds["MetaSchedule"] = metaschedule(source, args.minutes, work, args.metaschedule_batch)
    (x,) = arrays.random_inputs(untuned.signature)
    (expected,) = untuned.run(x)
    set_ups = {name: functools.partial(set_up, path, x, expected) for name, path in builds.items()}
    with turns.field(set_ups) as field:
        times = field.rounds(list(builds), args.rounds)
    row = [Path(source).stem, f"{statistics.median(times['tuned']) * 1e3:.2f}"]
    for name in ("untuned", "MetaSchedule"):
        if name not in times:
            row += ["", ""]
            continue
        ratio = ratios.of(times[name], times["tuned"])
        row += [
            f"{statistics.median(times[name]) * 1e3:.2f}",
            f"{ratio.median:.3f} ({ratio.interval})",
        ]
    return tuple(row)


def main() -> None:
    """One row for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=default_models())
    parser.add_argument("--minutes", type=float, default=10, help="for each model and tuner")
    parser.add_argument("--metaschedule", default="resnet18", help="the models that it tunes too")
    parser.add_argument(
        "--metaschedule-batch", type=int, default=8, help="small, so that it reaches every task"
    )
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--keep", type=Path, help="a folder for the logs; one there is used as is")
    args = parser.parse_args()
    os.environ["TVM_EXT_RECORDS"] = "none"
    rows = [("", "tuned ms", "untuned ms", "speed-up", "MetaSchedule ms", "speed-up")]
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        for source in args.models:
            rows.append(compare(source, args, folder))
            print(*rows[-1], file=sys.stderr, flush=True)
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
