"""Measures the tuner itself: its start, its trials, its search, and the cost of a long log."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tvm_ext
from tvm_ext import api, autotvm
from tvm_ext.autotvm.trials import Candidate, Trials
from tvm_ext.records import log as logs
from tvm_ext.support.tables import aligned
from tvm_ext.workloads import Conv2D, Step

EPILOGUE = (Step("bias"), Step("relu"))
SAME = (1, 1, 1, 1)
LAYERS = [
    ("conv2d.direct", Conv2D((1, 256, 14, 14), 512, (3, 3), (2, 2), SAME, epilogue=EPILOGUE)),
    ("conv2d.pointwise", Conv2D((1, 960, 7, 7), 160, (1, 1), epilogue=EPILOGUE)),
    ("conv2d.depthwise", Conv2D((1, 144, 56, 56), 144, (3, 3), padding=SAME, groups=144)),
]
BATCH = 4


def speed(args: argparse.Namespace, folder: Path) -> None:
    """The time from the command's start to its first record, and between its later ones."""
    log = folder / "speed.jsonl"
    log.unlink(missing_ok=True)
    command = [sys.executable, "-m", "tvm_ext", "tune", args.model, "-o", str(log)]
    start = time.time()
    subprocess.run([*command, "--trials", str(args.trials)], check=True, capture_output=True)
    times = [each.timestamp for each in logs.read(log) if not each.rematch]
    each = (times[-1] - times[0]) / max(len(times) - 1, 1)
    print(f"{args.model}: first trial after {times[0] - start:.1f} s, then {each:.2f} s a trial")


def record_grid(task, path: Path, args: argparse.Namespace) -> dict[int, autotvm.record.Record]:
    """Each config's record. All take turns, so that a drifting clock favours none."""
    if not path.exists():
        task.footprint, space = 0, task.config_space  # hundreds of kernels are loaded at once
        option = autotvm.measure_option(runner=autotvm.LocalRunner(min_repeat_ms=2))
        knobs = ({} if at == space.default else space.get(at) for at in range(len(space)))
        candidates = [Candidate(task, each) for each in knobs]
        path.write_text(logs.text(Trials(option, task.target).contest(candidates, args.rounds)))
    return dict(enumerate(logs.read(path)))


def seconds(record: autotvm.record.Record) -> float:
    """The sort key of records."""
    return record.seconds


def replay(kind, task, grid, budget: int, seed: int) -> float:
    """The best time that a tuner finds in `budget` trials, given the grid's recorded times."""
    tuner, space = kind(task, seed=seed), task.config_space
    while tuner.trials < budget and tuner.has_next():
        for _, knobs in tuner.next_batch(min(BATCH, budget - tuner.trials)):
            tuner.update([grid[space.find(knobs) if knobs else space.default]])
    return tuner.fastest


def search(args: argparse.Namespace, folder: Path) -> None:
    """How far above the grid's best each tuner ends, with a quarter of the grid's trials."""
    rows = [("template", "layer", "grid", "trials", "best us", "default", "XGBTuner", "Random")]
    for name, workload in LAYERS:
        task = autotvm.task.create(name, [workload])
        grid = record_grid(task, folder / f"{name}.jsonl", args)
        best, budget = min(map(seconds, grid.values())), max(len(grid) // 4, 1)
        found = [grid[task.config_space.default].seconds]
        for kind in (autotvm.XGBTuner, autotvm.RandomTuner):
            found.append(statistics.median(replay(kind, task, grid, budget, s) for s in range(5)))
        sizes = (str(len(grid)), str(budget), f"{best * 1e6:.1f}")
        rows.append((name, str(workload), *sizes, *(f"{each / best - 1:+.1%}" for each in found)))
    print("\n".join(aligned(rows)))


def long_log(args: argparse.Namespace, folder: Path) -> None:
    """What a log adds to a compile. Its lines are real defaults' records, with other times."""
    target, mod = tvm_ext.target("host"), tvm_ext.import_model(args.model)
    tasks = autotvm.task.extract_from_program(mod, target)
    defaults = {task.layers: task for task in reversed(tasks)}.values()
    trials = Trials(autotvm.measure_option(), target)
    batch = [autotvm.RandomTuner(task).next_batch(1)[0] for task in defaults]
    real = [record for _, record in trials.measure(batch)]
    lines = (real[number % len(real)] for number in range(args.lines))
    log = folder / "long.jsonl"
    log.write_text(
        logs.text(
            each._replace(costs=[cost + number * 1e-10 for cost in each.costs])
            for number, each in enumerate(lines)
        )
    )

    def planning(records: list[Path]) -> float:
        start = time.perf_counter()
        with autotvm.apply_history_best(records):
            api.schedule(mod, target)
        return time.perf_counter() - start

    planning([])
    added = statistics.median(planning([log]) - planning([]) for _ in range(3))
    print(f"A log of {args.lines} lines adds {added:.2f} s to compiling {args.model}")


def main() -> None:
    """Run the parts that are asked for."""
    parts = {"speed": speed, "search": search, "log": long_log}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default=",".join(parts))
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--trials", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=31, help="for each config of a grid")
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="a folder for the grids, to replay them again")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        for name in args.parts.split(","):
            parts[name](args, folder)


if __name__ == "__main__":
    main()
