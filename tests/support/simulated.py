"""What runs under Oclgrind: every template on sizes that leave tails, and two planted faults."""

import dataclasses
import re

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

import tvm_ext
from support import bad_indices, graphs, open_trials, sweep, trials
from support.opencl import DeviceCase, cases, check_all, staged_cases
from tvm_ext import opencl
from tvm_ext.hardware import gpus
from tvm_ext.kernels import registry
from tvm_ext.workloads import (
    Attention,
    Conv2D,
    Dense,
    Matmul,
    Norm,
    Pool2D,
    Recurrent,
    Relu,
    Resize,
    Softmax,
    Step,
)

_STEPS = (Step("bias"), Step("residual"), Step("relu"))
_PADDED = {"padding": (1, 2, 0, 1), "epilogue": _STEPS}

WORKLOADS = [
    Conv2D((2, 3, 6, 7), 5, (3, 2), (2, 1), dilation=(1, 2), **_PADDED),
    Conv2D((1, 9, 5, 6), 6, (3, 3), **_PADDED),
    Conv2D((1, 23, 3, 7), 19, (1, 1), epilogue=_STEPS),
    Conv2D((2, 6, 6, 7), 6, (3, 3), (1, 2), groups=6, **_PADDED),
    Conv2D((1, 6, 4, 5), 9, (2, 2), groups=3, **_PADDED),
    Conv2D((1, 5, 3, 4), 6, (3, 3), (2, 2), transposed=True, **_PADDED),
    Dense((3, 21), 11, True, _STEPS),
    Relu((1, 5, 3, 7)),
    Softmax((3, 301), 1),
    Softmax((2, 5, 7), 1, log=True),
    Pool2D((1, 5, 6, 7), "max", (3, 2), (4, 4), (2, 2), (1, 0, 1, 1)),
    Pool2D((1, 5, 9, 9), "avg", (9, 9), (1, 1), (1, 1), (0, 0, 0, 0)),
    Resize((1, 5, 3, 5), (1, 5, 6, 10), (1, 1, 2, 2), "linear"),
    Resize((1, 2, 5, 3), (1, 2, 3, 5), (1, 1, 0.6, 1.7), "cubic", antialias=True),
]
SEQUENCES = [
    Matmul((2, 5, 7), 12, scale=0.5),
    Attention(2, 5, 11, 6, 12, 0.4, "keep", diagonal=3, zeroed="empty"),
    Norm((5, 70), epilogue=(Step("scale"), Step("bias")), summed=True),
    Norm((1, 6, 3, 3), channels=True),
    Recurrent(3, 2, 10, "lstm", backwards=True),
    Recurrent(2, 1, 12, "gru"),
]


def templates(preset, seed=None):
    """Runs each implementation, with its defaults or with random knobs, and prints its name."""
    assert "Oclgrind" in opencl.device().device_name
    found = [case for each in WORKLOADS for case in cases(each, tvm_ext.target(preset), seed)]
    check_all(found)
    print(*(case.kernel.implementation.name for case in found))


def staged():
    """The products that share their loads through local memory."""
    target = tvm_ext.target("desktop-gpu")
    weighted = [each for each in WORKLOADS if isinstance(each, Conv2D)]
    check_all([case for each in weighted for case in staged_cases(each, target, 0)])


def other_operators():
    """Unpooling with equal and stray indices, and the generic schedule's maps and reductions."""
    at = np.array([[0, 4, 4, -1, 9]] * 3)

    def body(x, wide):
        base = relax.const(np.zeros((3, 7), "float32"))
        spread = relax.op.scatter_elements(base, relax.const(at), x, axis=1)
        return relax.Tuple([spread, relax.op.sum(relax.op.exp(wide), axis=1)])

    mod = graphs.module(body, x=(3, 5), wide=(3, 301))
    (x, wide), target = graphs.inputs_for(mod), tvm_ext.target("desktop-gpu", strict=True)
    expected = np.zeros((3, 7))
    expected[:, [0, 4, 6]] = x[:, [0, 2, 3]]
    # The pooled allocator rounds sizes up, which would hide a write past the end.
    machine = relax.VirtualMachine(tvm.compile(mod, target), opencl.device(), memory_cfg="naive")
    outputs = machine["main"](*(tvm.runtime.tensor(each, opencl.device()) for each in (x, wide)))
    graphs.assert_close([each.numpy() for each in outputs], [expected, np.exp(wide).sum(1)])


def planted(name, workload, pattern, replacement):
    """Runs an implementation whose source has `replacement` in the place of `pattern`."""

    def spoil(source, _target):
        spoilt, count = re.subn(pattern, replacement, source)
        assert count
        return spoilt

    tvm_ffi.register_global_func("tvm_callback_opencl_postproc", spoil, override=True)
    target = tvm_ext.target("desktop-gpu")
    (chosen,) = (each for each in registry.implementations(workload, target) if each.name == name)
    DeviceCase(chosen, workload, target).run(device=opencl.device())


def without_barriers():
    planted("softmax.group", Softmax((3, 301), 1), r"barrier\(\w+\);", "")


def without_the_test_for_the_tail():
    planted("relu.vector", Relu((105,)), r"if \(.*\) \{", "if (1) {")


def indices_out_of_range():
    for name in bad_indices.MODELS:
        proto, good = bad_indices.build(name)
        compiled = tvm_ext.compile(proto, "opencl")
        for value in bad_indices.VALUES:
            compiled.run(bad_indices.spoilt(good, value))
        print(name)


def sequences_halves_and_images():
    """An Adreno reads images. Prints the implementations' names."""
    gpu = dataclasses.replace(gpus.PRESETS["adreno"], fp16=False)
    found = []
    for precision, workloads in (
        ("float32", SEQUENCES),
        ("float16", [*WORKLOADS[1:4], *SEQUENCES]),
    ):
        target = tvm_ext.target(gpu, precision=precision)
        for workload in (dataclasses.replace(each, dtype=precision) for each in workloads):
            found += [
                trials.Trial(it, workload, target, to)
                for it, to in sweep.variants(workload, target)
            ]
    trials.check_all(found, opencl.device())
    print(*(each.task.name for each in found))


def open_sizes(preset, seed, *kinds):
    """Each buffer ends where its tensor does. Prints the implementations' names."""
    chosen = [getattr(sweep, name) for name in kinds] or open_trials.KINDS
    found = open_trials.drawn(chosen, tvm_ext.target(preset), seed)
    open_trials.check_all(found, opencl.device(), count=1, margin=0)
    print(*(each.task.name for each in found))
