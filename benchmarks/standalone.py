"""Standalone libraries: beside `Model.run`, to the first answer, and beside onnxruntime-web.

python benchmarks/standalone.py prepare FOLDER    # compiles; installs onnxruntime-web with npm
python benchmarks/standalone.py host FOLDER
python benchmarks/standalone.py web FOLDER
"""

import ctypes
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import turns

import tvm_ext
from tvm_ext import deploy
from tvm_ext.bench import ratios
from tvm_ext.runtime.calls import aligned

ON_HOST, ON_WEB = ("resnet18", "mobilenetv2", "espcn"), ("mobilenetv2", "espcn")
ROUNDS, BOUND = 21, 5e-4


def prepare(folder: Path) -> None:
    folder.mkdir()
    for name in ON_HOST:
        proto, x, y = turns.built_in(name)
        (own := folder / name).mkdir()
        onnx.save(proto, own / "net.onnx")
        np.savez(own / "case.npz", x=x, y=y)
        x.tofile(own / "x.bin")
        tvm_ext.compile(proto).save(own / "net.so")
        deploy.export_standalone(proto, own / "host")
        build = functools.partial(subprocess.run, cwd=own / "host", check=True)
        build(["cc", "-O2", "example.c", "libnet.a", "-lm", "-o", "example"])
        build(["cc", "-O2", "-shared", "-fPIC", "-pthread", "threads/pool.c", "-o", "pool.so"])
        if name in ON_WEB:
            deploy.export_standalone(proto, own / "wasm", target="wasm")
        weights = sum(len(each.raw_data) for each in proto.graph.initializer)
        size = (own / "host/libnet.so").stat().st_size
        print(f"{name}: {weights:,} bytes of weights, a library of {size:,}")
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", folder, "onnxruntime-web"], check=True
    )


def saved_model(folder: Path, threads: int) -> turns.Ready:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    case, model = dict(np.load(folder / "case.npz")), tvm_ext.load(folder / "net.so")
    turns.check("Model.run", model.run(case["x"])[0], case["y"], BOUND)
    return turns.Ready(lambda: model.run(case["x"]))


def library(folder: Path, threads: int) -> turns.Ready:
    case = dict(np.load(folder / "case.npz"))
    net, pool = (ctypes.CDLL(str(folder / "host" / each)) for each in ("libnet.so", "pool.so"))
    pool.tvm_ext_pool_start(threads)
    x, y, workspace = (
        case["x"],
        np.empty_like(case["y"]),
        aligned(net.net_workspace_bytes(threads))[0],
    )
    arguments = [ctypes.pointer(each.ctypes.data_as(ctypes.c_void_p)) for each in (x, y)]
    arguments += [workspace.ctypes.data_as(ctypes.c_void_p), threads, pool.tvm_ext_pool_for, None]
    net.net_run_parallel(*arguments)
    turns.check("The library", y, case["y"], BOUND)
    return turns.Ready(lambda: net.net_run_parallel(*arguments))


def report(label: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
    ratio = ratios.of(theirs, ours)
    times = " against ".join(f"{statistics.median(each) * 1e3:.2f} ms" for each in (ours, theirs))
    print(f"{label}: {times}, {ratio.median:.2f}x ({ratio.interval})", flush=True)


def whole_process(folder: Path) -> float:
    """The example's life: it starts, reads the input, answers on one thread, writes and ends."""
    start = time.perf_counter()
    command = [folder / "host/example", folder / "x.bin", os.devnull]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def host(folder: Path) -> None:
    for name in ON_HOST:
        for threads in (1, 2):
            keys = (library, saved_model)
            with turns.field(
                {x: functools.partial(x, folder / name, threads) for x in keys}
            ) as field:
                ours, theirs = field.rounds(keys, ROUNDS).values()
            report(f"{name}, {threads} threads, against Model.run", ours, theirs)
            if threads == 1:
                life = statistics.median(whole_process(folder / name) for _ in range(ROUNDS))
                extra = life - statistics.median(ours)
                print(f"{name}: the first answer takes {extra * 1e3:.1f} ms beside one inference")


def web(folder: Path) -> None:
    script = Path(__file__).with_name("standalone_web.mjs")
    for name in ON_WEB:
        arguments = [folder / name / "wasm", folder / name / "net.onnx", folder, str(ROUNDS)]
        times = json.loads(subprocess.check_output(["node", script, *arguments]))
        report(f"{name} under Node, against onnxruntime-web", *times.values())


if __name__ == "__main__":
    steps = {step.__name__: step for step in (prepare, host, web)}
    if len(sys.argv) != 3 or sys.argv[1] not in steps:
        sys.exit(__doc__)
    steps[sys.argv[1]](Path(sys.argv[2]).resolve())
