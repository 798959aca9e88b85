"""Times each layer from inside the running model, so with the caches as the model leaves them."""

import math
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import Function

from tvm_ext import api
from tvm_ext.bench import peaks as peaking
from tvm_ext.bench.contest import Contest
from tvm_ext.bench.peaks import Peaks
from tvm_ext.codegen.scheduled import Scheduled
from tvm_ext.kernels import layer
from tvm_ext.runtime import arrays
from tvm_ext.support import progress
from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import at as at_sizes
from tvm_ext.support.tables import aligned

_SECONDS = 1.5
_MIN_RUNS = 5


@dataclass(frozen=True)
class Timing:
    """A layer's median time, the operations of its direct algorithm, and its arguments' size."""

    layer: layer.Layer
    seconds: float
    flops: int
    bytes: int


def report(contest: Contest, inputs: Path | None) -> str:
    """The table of the contest's model, on this machine's CPU."""
    if contest.threads:
        os.environ["TVM_NUM_THREADS"] = str(contest.threads)
    target = contest.local_target(contest.threads)
    if target.kind.name != "llvm":
        raise Error("--profile works only on a CPU.", "Leave it out.")
    plan = api.schedule(api.prepare(contest.source, contest.shapes), target)
    signature = plan.manifest.signature
    given = arrays.read_inputs(inputs, signature) if inputs else arrays.random_inputs(signature)
    peaks = peaking.measure(target)
    return table(measure(plan, given), peaks)


def measure(plan: Scheduled, inputs: Sequence[np.ndarray]) -> list[Timing]:
    """One timing for each layer of the plan."""
    machine = relax.VirtualMachine(plan.executable(), tvm.cpu())
    kernels = {layer.row(each)["function"] for each in plan.layers}
    times: list[float] = []
    sizes: list[int] = []

    def watch(function: Function, name: str, before: bool, result: object, *args: object) -> int:
        if not before or name not in kernels:
            return relax.VMInstrumentReturnKind.NO_OP
        if len(sizes) < len(plan.layers):
            tensors = [each for each in args if isinstance(each, tvm.runtime.Tensor)]
            sizes.append(sum(math.prod(t.shape) * tvm.DataType(t.dtype).bits // 8 for t in tensors))
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
        return relax.VMInstrumentReturnKind.SKIP_RUN

    progress.report("Profiling")
    machine.set_instrument(watch)
    tensors = list(map(tvm.runtime.tensor, inputs))
    values = plan.manifest.signature.sizes_in([each.shape for each in inputs])
    machine["main"](*tensors)
    deadline, count = time.perf_counter() + _SECONDS, len(plan.layers)
    while time.perf_counter() < deadline or len(times) <= _MIN_RUNS * count:
        machine["main"](*tensors)
    return [
        Timing(each, statistics.median(times[count + at :: count]), _flops(each, values), sizes[at])
        for at, each in enumerate(plan.layers)
    ]


def _flops(each: layer.Layer, values: Mapping[str, int]) -> int:
    return at_sizes(each.workload.flops, values) if each.workload else 0


def table(timings: Sequence[Timing], peaks: Peaks) -> str:
    """The layers, with the one that loses most time against the machine's peaks first."""

    def loss(timing: Timing) -> float:
        return timing.seconds - max(timing.flops / peaks.flops, timing.bytes / peaks.bandwidth)

    total = sum(timing.seconds for timing in timings)
    rows = [("layer", "workload", "implementation", "µs", "share", "of peak", "GB/s", "lost µs")]
    for timing in sorted(timings, key=loss, reverse=True):
        row, seconds = layer.row(timing.layer), timing.seconds
        rows.append(
            (
                *(row["name"][:32], row["workload"][:64], row["implementation"]),
                *(f"{seconds * 1e6:.0f}", f"{seconds / total:.1%}"),
                f"{timing.flops / seconds / peaks.flops:.0%}" if timing.flops else "",
                f"{timing.bytes / seconds / 1e9:.0f}",
                f"{max(loss(timing), 0) * 1e6:.0f}",
            )
        )
    heading = (
        f"{len(timings)} layers take {total * 1e3:.2f} ms. This machine's peaks: "
        f"{peaks.flops / 1e9:.0f} GFLOP/s, and {peaks.bandwidth / 1e9:.0f} GB/s from memory."
    )
    note = "Operations are counted for the direct algorithm, so Winograd can pass 100% of peak."
    return "\n".join([heading, *aligned(rows), note])
