"""A/B of softmax, relu and conv2d: our schedules, stock TVM and a vendor's library.

    python tutorials/compare_with_a_library.py [--target cuda --libs cudnn] [--output DIR]

By default the library is oneDNN, which needs no GPU: pip install onednn-cpu-gomp
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from tvm import relax

import tvm_ext

SHAPE = (1, 64, 28, 28)


def bench(*arguments):
    """Run `tvm-ext bench`, as you would in a shell."""
    words = ["bench", *map(str, arguments)]
    print(f"\n$ tvm-ext {shlex.join(words)}", flush=True)
    subprocess.run([sys.executable, "-m", "tvm_ext", *words], check=True)


def one_convolution():
    weight = np.random.default_rng(0).standard_normal((64, 64, 3, 3), "float32")
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(SHAPE, "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.conv2d(x, relax.const(weight), padding=1))
    return builder.get()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="host")
    parser.add_argument("--libs", default="dnnl")
    parser.add_argument("--rounds", default="9")
    parser.add_argument("--output", type=Path, default=Path())
    args = parser.parse_args()
    common = ["--target", args.target, "--libs", args.libs, "--rounds", args.rounds]
    shape, log = "shape=" + "x".join(map(str, SHAPE)), args.output / "winners.jsonl"

    # Each row's speed is beside the first row's. Where the interval holds 1, it is a tie.
    bench("softmax", "shape=256x1000", *common)
    bench("relu", shape, *common)

    # The median includes the conversions from and to NCHW that a contestant needs. Inside a model
    # most of those vanish, so "kernel alone" is shown too, and `bench MODEL --per-layer` counts
    # only those that the layer's neighbours would need.
    page = args.output / "conv2d.html"
    bench("conv2d", shape, "kernel=3", *common, "--html", page, "--tuning-log", log)

    # With `libs` alone, the strategies choose who takes a layer. With the log, the winner does.
    target = tvm_ext.target(args.target, libs=args.libs)
    for records in (None, log):
        model = tvm_ext.compile(one_convolution(), target, records=records)
        layer = next(each for each in model.layers if each.workload)
        print(f"chosen: {layer.implementation} ({layer.reason})")


if __name__ == "__main__":
    main()
