"""A benchmark on a board, where only TVM's builds can run."""

import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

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
from tvm_ext.bench.contestants import BUILDS, CONTESTANTS, build
from tvm_ext.bench.examiner import Examiner
from tvm_ext.boards import Session
from tvm_ext.boards.choice import target_for
from tvm_ext.runtime import arrays
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import progress, turns
from tvm_ext.support.errors import Error

_MOST_RUNS = 100


def run(
    contest: Contest,
    against: Sequence[str] | None,
    inputs: Path | None,
    rounds: int,
    connect: Callable[[], AbstractContextManager[Session]],
) -> Outcome:
    """Time tvm_ext on the board, beside stock TVM unless `against` is empty.

    Without stock TVM, the outputs are checked against its build for this machine.
    """
    if set(against or ()) - set(BUILDS):
        raise Error("Only tvm_ext and stock TVM can run on a board.", "Use --against tvm.")
    with connect() as session:
        cpu, emulated = session.cpu, session.emulated
        target = target_for(session, contest.target, winograd=contest.winograd, **contest.options)
        device = targets.placement(target).device
        hardware = str(session.gpu(device) if targets.is_gpu(target) else cpu)
    mod = api.prepare(contest.source, contest.shapes)
    signature = Signature.of(mod["main"])
    given = arrays.read_inputs(inputs, signature) if inputs else arrays.random_inputs(signature)
    examiner = Examiner.of(contest, mod, target, given)
    if against is None:
        against = ["tvm", NO_LIBS] if targets.libs(target) else ["tvm"]
    names = list(dict.fromkeys([OURS, *against]))
    entries = [Entry(name, CONTESTANTS[name].version()) for name in names]
    with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
        for entry in entries:
            start = time.perf_counter()
            build(entry.name, mod, target).save(Path(folder) / f"{entry.name}.so")
            entry.setup_seconds = time.perf_counter() - start
        with connect() as session:
            progress.report("Uploading")
            models = {
                name: session.load(Path(folder, f"{name}.so"), device=device) for name in names
            }
            outputs = {name: model.run(*given) for name, model in models.items()}
            batches = (functools.partial(model.time, given) for model in models.values())
            contestants = [turns.of_batches(each, TURN_SECONDS, _MOST_RUNS) for each in batches]
            for entry, times in zip(entries, turns.take(contestants, rounds), strict=True):
                entry.rounds = times
    if "tvm" not in outputs and not examiner.runtime:
        outputs["tvm"] = build("tvm", mod, targets.target("host")).run(*given)
    reference, judge = examiner.mark(entries, outputs, "tvm"), examiner.judge
    facts = (emulated, judge.is_quantized, judge.tolerance, Conditions.of(target))
    return Outcome(contest.source, hardware, cpu.cores, reference, entries, *facts)
