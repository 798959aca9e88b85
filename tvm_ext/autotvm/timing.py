"""Checks built kernels and times them in turns, with the caches as a model would leave them.

Within a model a layer's input is fresh, while its weights were last read a whole model ago. On
this machine's CPU or CUDA device the kernel therefore cycles through copies of its weights. A board
has no such loop, so there large weights are flushed from the CPU's caches before each run.
"""

import contextlib
import functools
import itertools
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import tvm
from tvm.rpc import RPCSession
from tvm.runtime import Device, Module, Tensor
from tvm.target import Target
from tvm_ffi import Function

from tvm_ext import targets
from tvm_ext.autotvm import backend, cuda_replay
from tvm_ext.autotvm.program import Built, Check, Outcome
from tvm_ext.records.record import ErrorNo
from tvm_ext.support import turns
from tvm_ext.support.errors import Error, gist
from tvm_ext.support.turns import Turn

if TYPE_CHECKING:
    from tvm_ext.boards import Session

_FLUSH = "cache_flush_cpu_non_first_arg"
_MOST_COPIES = 256
_MOST_COPIED_BYTES = 64 << 20
_MOST_FLUSHED_RUNS = 10
#: In a graph of this many calls, its own launch does not count.
_REPLAYED_CALLS = 64
_SHORTEST_LAUNCH = 1e-6
_SHORTEST_SECONDS = 1e-9
_SPIN_SECONDS = 0.2


@dataclass(frozen=True)
class Heat:
    """Kernels that take `rounds` turns each, of `turn_seconds`."""

    entrants: Sequence[tuple[Built, Check]]
    target: Target
    footprint: int
    rounds: int
    turn_seconds: float


def run_here(heat: Heat) -> list[Outcome]:
    """Run the heat in this process, which must be a worker."""
    try:
        backend.start_runtime(heat.target)
        return _run(heat, None)
    except (Error, RuntimeError, ValueError, TypeError) as error:
        return failed(heat, ErrorNo.RUNTIME_DEVICE, gist(error))


def run_on(session: "Session", heat: Heat) -> list[Outcome]:
    """Run the heat on the board of `session`."""
    return _run(heat, session)


def failed(heat: Heat, error_no: ErrorNo, reason: str) -> list[Outcome]:
    """The outcomes of a heat that did not finish."""
    return [Outcome([], error_no, reason) for _ in heat.entrants]


def _run(heat: Heat, session: "Session | None") -> list[Outcome]:
    device, remote = backend.device(heat.target, session), session.remote if session else None
    outcomes: list[Outcome] = []
    entered: list[tuple[Turn, Outcome]] = []
    for built, check in heat.entrants:
        module = _load(built, remote)
        arrays = [np.load(path, mmap_mode="r") for path in built.arguments]
        tensors = [tvm.runtime.tensor(array, device) for array in arrays]
        module[backend.ENTRY](*tensors)
        if complaint := check.complaint([tensors[at].numpy() for at in built.outputs]):
            outcomes.append(Outcome([], ErrorNo.WRONG_ANSWER, complaint))
            continue
        turn = None
        if not remote and heat.target.kind.name in ("llvm", "cuda"):
            calls = _with_copied_weights(built, arrays, tensors, heat.footprint)
            way = _by_cycling if backend.is_cpu(heat.target) else _by_replay
            turn = way(module[backend.ENTRY], calls, heat)
        if not turn:
            cold = backend.is_cpu(heat.target) and _should_flush(built, arrays, remote)
            turn = _by_evaluator(module, device, tensors, heat, cold)
        outcomes.append(Outcome([]))
        entered.append((turn, outcomes[-1]))
    if len(entered) > 1 and backend.is_cpu(heat.target) and targets.libs(heat.target):
        entered = [(functools.partial(_once_idle, turn, remote), at) for turn, at in entered]
    times = turns.take([turn for turn, _ in entered], heat.rounds)
    for (_, outcome), found in zip(entered, times, strict=True):
        outcome.costs.extend(float(f"{max(each, _SHORTEST_SECONDS):.5g}") for each in found)
    return outcomes


def _once_idle(turn: Turn, remote: RPCSession | None) -> float:
    """A library has threads of its own, which must not meet ours still spinning."""
    time.sleep(_SPIN_SECONDS) if remote else turns.wait_until_idle()
    return turn()


def _load(built: Built, remote: RPCSession | None) -> Module:
    if not remote:
        return tvm.runtime.load_module(str(built.library))
    # A loader hands back the library that it already has under a name, so each gets its own.
    name = f"kernel-{secrets.token_hex(8)}.so"
    remote.upload(str(built.library), name)
    module = remote.load_module(name)
    remote.remove(name)
    return module


def _with_copied_weights(
    built: Built, arrays: list[np.ndarray], tensors: list[Tensor], footprint: int
) -> list[list[Tensor]]:
    """The arguments of calls whose weights together fill `footprint`."""
    size = sum(arrays[at].nbytes for at in built.weights)
    copies = min(min(footprint, _MOST_COPIED_BYTES) // size, _MOST_COPIES) if size else 1
    calls = [tensors]
    for _ in range(copies - 1):
        fresh = {at: tvm.runtime.tensor(arrays[at], tensors[at].device) for at in built.weights}
        calls.append([fresh.get(at, tensor) for at, tensor in enumerate(tensors)])
    return calls


def _by_replay(kernel: Function, calls: list[list[Tensor]], heat: Heat) -> Turn | None:
    """None for a kernel that a graph cannot hold, such as one that waits for the device."""
    device = calls[0][0].device
    bound = [functools.partial(kernel, *arguments) for arguments in calls]
    try:
        with cuda_replay.captured(device, bound[:1]) as replay:
            once = max(min(replay(1), replay(1)), _SHORTEST_LAUNCH)
    except RuntimeError:
        return None
    length = min(math.ceil(heat.turn_seconds / once / 2), max(len(bound), _REPLAYED_CALLS))

    def turn() -> float:
        chosen = list(itertools.islice(itertools.cycle(bound), length))
        with cuda_replay.captured(device, chosen) as replay:
            return replay(math.ceil(heat.turn_seconds / max(replay(1), _SHORTEST_LAUNCH) / length))

    return turn


def _by_cycling(kernel: Function, calls: list[list[Tensor]], heat: Heat) -> Turn:
    if targets.libs(heat.target):
        for call in calls[1:]:
            kernel(*call)  # a library reorders the weights that it has not seen
    cycle = itertools.cycle(calls)
    return turns.of_calls(lambda: kernel(*next(cycle)), heat.turn_seconds)


def _should_flush(built: Built, arrays: list[np.ndarray], remote: RPCSession | None) -> bool:
    """TVM's flush takes the output too, so it is the truer picture only if that is smaller."""
    weights, outputs = (
        sum(arrays[at].nbytes for at in of) for of in (built.weights, built.outputs)
    )
    with contextlib.suppress(AttributeError):
        return bool(remote and weights > outputs and remote.get_function(_FLUSH))
    return False


def _by_evaluator(
    module: Module, device: Device, tensors: list[Tensor], heat: Heat, cold: bool
) -> Turn:
    def times(runs: int) -> Sequence[float]:
        each = {"number": 1, "repeat": runs, "f_preproc": _FLUSH}
        settings = each if cold else {"number": runs, "repeat": 1}
        return list(module.time_evaluator(backend.ENTRY, device, **settings)(*tensors).results)

    return turns.of_batches(times, heat.turn_seconds, _MOST_FLUSHED_RUNS if cold else None)
