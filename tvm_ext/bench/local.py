"""A benchmark on this machine."""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx

from tvm_ext import api, targets
from tvm_ext.bench.contest import (
    NO_LIBS,
    OURS,
    TURN_SECONDS,
    Conditions,
    Contest,
    Entry,
    Outcome,
)
from tvm_ext.bench.contestants import CONTESTANTS, Job
from tvm_ext.bench.examiner import Examiner
from tvm_ext.frontends import importing
from tvm_ext.hardware import probe
from tvm_ext.records import store
from tvm_ext.runtime import arrays
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import progress, turns
from tvm_ext.support.errors import Error, notice, suggest
from tvm_ext.support.plugins import import_plugins
from tvm_ext.targets import gpu_targets

T = TypeVar("T")
#: A contestant's outputs, and the seconds of its set-up.
_Ready = tuple[list[np.ndarray], float]

_WARM_UP_SECONDS = 0.1


def run(
    contest: Contest, against: Sequence[str] | None, inputs: Path | None, rounds: int
) -> Outcome:
    """Set the contestants up one by one, check their outputs, and let them take turns."""
    threads = contest.threads or probe.thread_count()
    target = api.supported_target(contest.local_target(threads))
    hardware = targets.hardware(target)
    if targets.is_gpu(target):  # A preset does not say what is being timed.
        hardware = gpu_targets.local(target.kind.name, targets.placement(target).device)
    # The contestants' processes are silent, so a log for other hardware is pointed out here.
    conditions = Conditions.of(target)
    names = [OURS, *_rivals(against, contest.format)]
    names += [NO_LIBS] if against is None and targets.libs(target) else []
    mod = api.prepare(contest.source, contest.shapes)
    signature = Signature.of(mod["main"])
    given = arrays.read_inputs(inputs, signature) if inputs else arrays.random_inputs(signature)
    examiner = Examiner.of(contest, mod, target, given)
    del mod
    entries = [Entry(name, CONTESTANTS[name].version()) for name in names]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tvm_ext-")))
        file = _file_for_peers(contest, signature, folder)
        contestants, outputs = [], {}
        for entry in entries:
            progress.report(f"Setting up {entry.name}")
            (scratch := folder / entry.name).mkdir()
            job = Job(contest, file, signature, threads, scratch)
            apart = turns.Apart(functools.partial(_set_up, entry.name, job, given))
            stack.callback(apart.close)
            contestants.append(functools.partial(_unless_failed, entry, apart.turn))
            if ready := _unless_failed(entry, apart.ready):
                outputs[entry.name], entry.setup_seconds = ready
            elif entry.name == OURS:
                raise Error(entry.failure)
        for entry, times in zip(entries, turns.take(contestants, rounds), strict=True):
            entry.rounds = times
    trusted = next(name for name in CONTESTANTS if name in outputs)
    reference, judge = examiner.mark(entries, outputs, trusted), examiner.judge
    facts = (False, judge.is_quantized, judge.tolerance, conditions)
    return Outcome(contest.source, str(hardware), threads, reference, entries, *facts)


def _rivals(against: Sequence[str] | None, file_format: str) -> list[str]:
    if against is None:
        own = [
            name for name in ("onnxruntime", "litert") if CONTESTANTS[name].format == file_format
        ]
        for name in own:
            if not CONTESTANTS[name].version():
                notice(f"{name} is left out. To add it: pip install {CONTESTANTS[name].package}")
        return ["tvm", *(name for name in own if CONTESTANTS[name].version())]
    rivals = [name for name in dict.fromkeys(against) if name != OURS]
    if not rivals:
        raise Error("--against names no rival.", suggest("", CONTESTANTS))
    for name in rivals:
        if name not in CONTESTANTS:
            raise Error(f"There is no contestant {name!r}.", suggest(name, CONTESTANTS))
        rival = CONTESTANTS[name]
        if rival.format not in ("", file_format):
            raise Error(
                f"{name} is given only .{rival.format} models.", "Leave it out of --against."
            )
        # Run from a checkout, this package has no metadata.
        if rival.package != OURS and not rival.version():
            raise Error(f"{name} is not installed.", f"Run: pip install {rival.package}")
    return rivals


def _file_for_peers(contest: Contest, signature: Signature, folder: Path) -> Path:
    """An ONNX model gets the fixed shapes and constant weights that we compile it with."""
    if contest.format not in ("onnx", "tflite"):
        return Path(contest.source).resolve()
    framework, model, *_ = importing.load(contest.source, contest.shapes)
    if framework == "tflite":  # It may have been cut.
        (folder / "model.tflite").write_bytes(model._tab.Bytes)
        return folder / "model.tflite"
    model = model.proto if framework == "caffe" else model
    graph, shapes = model.graph, {port.name: port.shape or () for port in signature.inputs}
    model.ir_version = max(model.ir_version, 4)  # earlier ones list weights among the inputs
    for declared in list(graph.input):
        if declared.name not in shapes:
            graph.input.remove(declared)
    del graph.value_info[:]
    shapes |= {port.name: port.shape or () for port in signature.outputs}
    for declared, port in zip(graph.output, signature.outputs, strict=False):
        if not declared.type.tensor_type.elem_type:  # with a shape, ONNX Runtime demands a type
            kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
            declared.type.tensor_type.elem_type = kind
    for declared in (*graph.input, *graph.output):
        declared.type.tensor_type.shape.ClearField("dim")
        for size in shapes[declared.name]:
            declared.type.tensor_type.shape.dim.add(**{_dim_field(size): size})
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def _dim_field(size: int | str) -> str:
    return "dim_value" if isinstance(size, int) else "dim_param"


def _set_up(name: str, job: Job, inputs: list[np.ndarray]) -> tuple[_Ready, turns.Turn]:
    """In the contestant's own process."""
    os.environ["TVM_NUM_THREADS"] = str(job.threads)
    import_plugins(job.contest.plugins)
    start = time.perf_counter()
    with store.applying(store.load(job.contest.records)):
        model = CONTESTANTS[name].load(job)
    outputs = [np.array(each) for each in model(inputs)]
    turn = turns.of_calls(lambda: model(inputs), TURN_SECONDS, _WARM_UP_SECONDS)
    return (outputs, time.perf_counter() - start), turn


def _unless_failed(entry: Entry, step: Callable[[], T]) -> T | None:
    """What `step` gives, or None once the contestant has failed."""
    try:
        return None if entry.failure else step()
    except Error as error:
        entry.failure = " ".join(str(error).splitlines())
        return None
