"""Tunes ResNet-18 for this CPU with its caches misdescribed, and times it beside the right build.

    python benchmarks/wrong_caches.py [--factors 4 0.25] [--minutes 5]

With `--minutes 0` it only shows what the wrong description costs.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import turns

import tvm_ext
from tvm_ext import targets
from tvm_ext.bench import ratios
from tvm_ext.support.tables import aligned

MODEL = "resnet18"


def described(path: Path, factor: float, threads: int) -> Path:
    cpu = targets.cpu(tvm_ext.target("host"))
    path.write_text(
        f'arch = "{cpu.arch}"\nmcpu = "{cpu.mcpu}"\ncores = {threads}\n'
        f"vector_width = {cpu.vector_bytes * 8}\nregisters = {cpu.registers}\n"
        f"l1 = {int(cpu.l1 * factor)}\nl2 = {int(cpu.l2 * factor)}\n"
    )
    return path


def built(target: Path, log: Path | None) -> turns.Ready:
    _, x, expected = turns.built_in(MODEL)
    model = tvm_ext.compile(MODEL, tvm_ext.target(target), records=log)
    turns.check(target.stem, model.run(x)[0], expected, 5e-4)
    return turns.Ready(lambda: model.run(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--factors", type=float, nargs="+", default=[4, 0.25])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    os.environ.update(TVM_EXT_RECORDS="none", TVM_NUM_THREADS=str(args.threads))
    with tempfile.TemporaryDirectory() as folder:
        builds = {"right": (described(Path(folder, "right.toml"), 1, args.threads), None)}
        for factor in args.factors:
            target = described(Path(folder, f"times{factor:g}.toml"), factor, args.threads)
            builds[f"caches x {factor:g}"] = target, None
            if args.minutes:
                log = target.with_suffix(".jsonl")
                flags = ["--target", target, "--minutes", str(args.minutes), "-o", log]
                command = [sys.executable, "-m", "tvm_ext", "tune", MODEL, *flags]
                subprocess.run(command, check=True, stdout=sys.stderr)
                builds[f"caches x {factor:g}, tuned"] = target, log
        with turns.field({k: functools.partial(built, *v) for k, v in builds.items()}) as field:
            times = field.rounds(list(builds), args.rounds)
    rows = [
        (
            name,
            f"{statistics.median(each) * 1e3:.2f}",
            f"{ratios.of(each, times['right']).median:.3f}",
        )
        for name, each in times.items()
    ]
    print("\n".join(aligned([("description", "ms", "over the right one's"), *rows])))


if __name__ == "__main__":
    main()
