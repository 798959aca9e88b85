"""Implementations on workloads of any kind and type, against the workloads' own references."""

import random
import subprocess
import sys

import tvm

from support import sweep
from tvm_ext.autotvm.task_kinds import OpTask
from tvm_ext.workloads.operands import with_dtype


class Trial:
    """With a `seed`, the knobs that are not given are random."""

    def __init__(self, implementation, workload, target, arrives="NCHW", seed=None, knobs=None):
        self.task, self.target = OpTask(implementation, workload, target, arrives), target
        chosen = {}
        if seed is not None:
            rng, space = random.Random(f"{workload} {seed}"), self.task.instantiate({}).cfg.knobs
            chosen = {name: rng.choice(knob.candidates) for name, knob in space.items()}
        knobs = chosen | (knobs or {})
        self.program = self.task.instantiate(knobs)
        self.func = self.program.func

    def check(self, arrays):
        outputs = [arrays[at] for at in self.program.outputs]
        complaint = self.task.check().complaint(outputs)
        assert not complaint, (complaint, self.task.workload, self.task, self.program.cfg.values())

    def run(self, function, device):
        tensors = [tvm.runtime.tensor(each, device) for each in self.program.arguments]
        function(*tensors)
        return [each.numpy() for each in tensors]


def drawn(kinds, target, seed, dtype="float32", wanted=lambda _: True, lanes=4):
    """Each wanted implementation on a workload of each kind. An odd seed draws the knobs too."""
    workloads = (with_dtype(sweep.draw(kind, lanes, seed), dtype) for kind in kinds)
    return [
        Trial(implementation, workload, target, arrives, seed if seed % 2 else None)
        for workload in workloads
        for implementation, arrives in sweep.variants(workload, target)
        if wanted(implementation)
    ]


def built(trials):
    """Their functions, from one module, which a driver compiles faster."""
    assert trials
    names = [f"trial{number}" for number in range(len(trials))]
    functions = {
        n: it.func.with_attr("global_symbol", n) for n, it in zip(names, trials, strict=True)
    }
    with trials[0].target:
        module = tvm.tirx.build(tvm.IRModule(functions), trials[0].target)
    return module, names


def check_all(trials, device):
    module, names = built(trials)
    for trial, name in zip(trials, names, strict=True):
        trial.check(trial.run(module[name], device))


def sanitize(tool, test):
    """Runs one test under compute-sanitizer."""
    program = "import sys; sys.modules['torch'] = None; import pytest; sys.exit(pytest.main())"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    # TVM counts the devices by asking for one too many.
    command += ["--report-api-errors", "no", sys.executable, "-c", program, "-q", test]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout[-3000:]
    assert "0 errors" in done.stdout
