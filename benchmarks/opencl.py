"""Times our OpenCL schedules against stock TVM's, on the same runtime and device.

    python benchmarks/opencl.py --device H100 [--layers] [--json FILE] [resnet18 ... softmax resize]

Each contestant has a process of its own, and its outputs are checked first. They then take turns,
with inputs and outputs on the device. Softmax and resize are also compared with a copy of a
buffer, counting the bytes read and written.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import turns
import tvm
from tvm import relax

import tvm_ext
from tvm_ext import api, opencl, targets
from tvm_ext.kernels import layer
from tvm_ext.support import files

MODELS = ("resnet18", "resnet50", "mobilenetv2", "espcn")
OPERATORS = ("softmax", "resize", "resize_nearest")


def model(name: str) -> tuple[tvm.IRModule, np.ndarray, np.ndarray]:
    """A built-in model, an input, and ONNX Runtime's output."""
    proto, x, expected = turns.built_in(name)
    return tvm_ext.import_model(proto), x, expected


def doubled(x: np.ndarray, axis: int) -> np.ndarray:
    """A linear resize by two along `axis`, between half-pixel centres."""
    at = (np.arange(2 * x.shape[axis]) / 2 - 0.25).clip(0, x.shape[axis] - 1)
    share = (at % 1).astype("float32").reshape(-1, *[1] * (x.ndim - 1 - axis))
    low, high = (x.take(edge(at).astype(int), axis) for edge in (np.floor, np.ceil))
    return low + (high - low) * share


def operator(name: str) -> tuple[tvm.IRModule, np.ndarray, np.ndarray]:
    """One large operator, an input, and NumPy's output."""
    shape = (4096, 4096) if name == "softmax" else (1, 64, 512, 512)
    x = np.random.default_rng(0).standard_normal(shape, "float32")
    resize = functools.partial(relax.op.image.resize2d, size=(1024, 1024))
    if name == "softmax":
        call, expected = relax.op.nn.softmax, np.exp(x) / np.exp(x).sum(1, keepdims=True)
    elif name == "resize":
        call, expected = resize, doubled(doubled(x, 2), 3)
    else:
        call = functools.partial(resize, method="nearest_neighbor")
        expected = x.repeat(2, 2).repeat(2, 3)
    return turns.one_call(call, shape), x, expected


def set_up(name: str, contestant: str, which: str) -> turns.Ready:
    device, target = opencl.device(which), tvm_ext.target("opencl", device=which)
    if contestant == "copy":
        # It is large, so that neither a cache nor the launch counts.
        ones = np.ones(min(2**30, targets.hardware(target).max_buffer // 8) // 4, "float32")
        source, sink = (tvm.runtime.tensor(ones, device) for _ in range(2))
        copy = tvm.get_global_func("tvm_ext.copy")
        return turns.Ready(lambda: copy(source, sink), device.sync, 2 * ones.nbytes)
    mod, x, expected = (model if name in MODELS else operator)(name)
    with tvm_ext.disabled() if contestant == "stock" else contextlib.nullcontext():
        built = tvm.compile(mod, "opencl" if contestant == "stock" else target)
    bound = 5e-4 if name in MODELS else 1e-5
    return turns.on_device(built, device, x, f"The {contestant} build of {name}", expected, bound)


def contests(
    names: Sequence[str], which: str, rounds: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """The figures for each name."""
    set_ups = {
        (name, each): functools.partial(set_up, name, each, which)
        for name in names
        for each in ["ours", "stock"] + ["copy"] * (name in OPERATORS)
    }
    with turns.field(set_ups) as field:
        for name in names:
            times = field.rounds([key for key in set_ups if key[0] == name], rounds)
            seconds = {each: statistics.median(found) for (_, each), found in times.items()}
            figures = {f"{each}_ms": seconds[each] * 1e3 for each in ("ours", "stock")}
            figures["speedup"] = seconds["stock"] / seconds["ours"]
            if name in OPERATORS:
                ours, peak = (field.moved[name, each] / seconds[each] for each in ("ours", "copy"))
                figures |= {"ours_gb_s": ours / 1e9, "copy_gb_s": peak / 1e9}
                figures["of_copy"] = ours / peak
            yield name, figures


def print_layers(name: str, which: str) -> None:
    """Each layer's time when it is repeated by itself, launch included."""
    mod, x, _ = (model if name in MODELS else operator)(name)
    plan, device = api.schedule(mod, tvm_ext.target("opencl", device=which)), opencl.device(which)
    rows, times = list(map(layer.row, plan.layers)), []

    def watch(function: Any, callee: str, before: bool, result: Any, *args: Any) -> int:
        if before and any(callee == row["function"] for row in rows):
            ready = turns.Ready(lambda: function(*args), device.sync)
            times.append(turns.turn(ready, 0.05, 100)())
        return relax.VMInstrumentReturnKind.NO_OP

    machine, data = relax.VirtualMachine(plan.executable(), device), tvm.runtime.tensor(x, device)
    machine["main"](data)
    machine.set_instrument(watch)
    machine["main"](data)
    print(f"{name}: {len(rows)} layers take {sum(times) * 1e3:.3f} ms")
    for seconds, row in zip(times, rows, strict=True):
        print(
            f"{seconds * 1e6:9.1f} µs  {row['implementation']}  {row['workload']}  {row['knobs']}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"Default: {' '.join(MODELS + OPERATORS)}")
    parser.add_argument("--device", required=True, help="Text that the device's name must have.")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--layers", action="store_true", help="Time our layers instead.")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names) - {*MODELS, *OPERATORS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    device = opencl.device(options.device).device_name
    if options.device.lower() not in device.lower():
        sys.exit(f"The device is {device}, which is not {options.device}.")
    print(targets.hardware(tvm_ext.target("opencl", device=options.device)), flush=True)
    names, results = options.names or MODELS + OPERATORS, {}
    if options.layers:
        for name in names:
            print_layers(name, options.device)
        return
    at_once = max(len(os.sched_getaffinity(0)) // 2, 1)
    for start in range(0, len(names), at_once):
        for name, figures in contests(
            names[start : start + at_once], options.device, options.rounds
        ):
            results[name] = figures
            print(
                f"{name:<15}",
                *(f"{key} {value:.4g} " for key, value in figures.items()),
                flush=True,
            )
    if options.json:
        with files.atomic_path(options.json) as staged:
            staged.write_text(json.dumps({"device": device, "results": results}, indent=1))


if __name__ == "__main__":
    try:
        main()
    except tvm_ext.Error as error:
        sys.exit(str(error))
