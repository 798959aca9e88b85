"""Runs GPU templates on the OpenCL device, beside the NumPy references."""

import os
import random
import re
import subprocess
import sys

import numpy as np
import tvm

from support import sweep
from support.kernels import Case, random_inputs
from tvm_ext import opencl, targets
from tvm_ext.kernels import layouts
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.targets import opencl_devices


class DeviceCase(Case):
    """`Case` for a GPU's target. With `rng`, the other knobs are random."""

    def __init__(self, implementation, workload, target, arrives="NCHW", knobs=None, rng=None):
        self.workload, self.target, gpu = workload, target, targets.hardware(target)
        self.plain = random_inputs(workload, np.random.default_rng(0))

        def arrange(array, layout):
            real = layouts.arrange(np.ones_like(array), layout, gpu.lanes)
            return np.where(real == 1, layouts.arrange(array, layout, gpu.lanes), np.nan)

        def define(chosen):
            self.kernel = Kernel(implementation, workload, Config(gpu, chosen), arrives)
            arguments = self.kernel.arguments(self.plain, arrange)
            self.arguments = [np.ascontiguousarray(array) for array in arguments]
            return self.kernel.define(self.arguments)

        if rng:
            define(None).scheduled()
            space = self.kernel.cfg.knobs
            drawn = {name: rng.choice(knob.candidates) for name, knob in space.items()}
            knobs = drawn | (knobs or {})
        self.func = define(knobs).lowered()


def cases(workload, target, seed=None):
    """Each implementation of `workload`: with its defaults, or with knobs drawn from `seed`."""
    rng = None if seed is None else random.Random(f"{workload} {seed}")
    variants = sweep.variants(workload, target)
    return [DeviceCase(each, workload, target, arrives, rng=rng) for each, arrives in variants]


def staged_cases(workload, target, seed):
    """The implementations that can share their loads through local memory, doing so."""
    found = cases(workload, target)
    knobs = (each.kernel.cfg.knobs.get("staged") for each in found)
    able = [each for each, it in zip(found, knobs, strict=True) if it and True in it.candidates]
    options = {"knobs": {"staged": True}, "rng": random.Random(f"{workload} {seed}")}
    return [DeviceCase(each.kernel.implementation, workload, target, **options) for each in able]


def local_memory(source):
    """The most bytes of local memory that a kernel in `source` declares."""
    declared = (re.findall(r"__local float(\d*) \w+\[(\d+)\]", k) for k in source.split("__kernel"))
    return max(sum(4 * int(lanes or 1) * int(size) for lanes, size in each) for each in declared)


def check_all(found):
    """Builds the cases as one program, which the driver compiles faster, and checks each."""
    functions = {
        f"case{number}": case.func.with_attr("global_symbol", f"case{number}")
        for number, case in enumerate(found)
    }
    built = tvm.tirx.build(tvm.IRModule(functions), found[0].target)
    allowed = targets.hardware(found[0].target).local_memory
    assert local_memory(built.imports[0].inspect_source()) <= allowed
    for name, case in zip(functions, found, strict=True):
        case.check(case.run(built[name], opencl.device()))


def traffic(model, *arrays):
    """The outputs of a run after the first, and how many tensors it uploads and downloads."""
    model.run(*arrays)
    before = opencl_devices.counters()
    outputs = model.run(*arrays)
    return outputs, tuple(
        opencl_devices.counters()[key] - before[key] for key in ("uploads", "downloads")
    )


def python(program, *arguments, under=(), **env):
    """What `program` prints in a process of its own, since a driver reads its settings once."""
    command = [*under, sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{program}"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    done = subprocess.run(
        [*command, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
