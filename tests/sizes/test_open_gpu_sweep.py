"""The kernel sweep with open sizes: on OpenCL, on the stand-in for CUDA, and on an NVIDIA GPU."""

import numpy as np
import pytest
import tvm
from support import cuda_on_cpu, open_trials, sweep, trials
from support.open_trials import KINDS
from tvm import te, tirx

import tvm_ext
from tvm_ext import opencl
from tvm_ext.kernels.lowering import division
from tvm_ext.schedules.cuda import launch

full = pytest.mark.full
needs_a_gpu = pytest.mark.skipif(not tvm.cuda().exist, reason="no NVIDIA GPU")
QUICK = [sweep.pointwise, sweep.depthwise, sweep.softmax, sweep.large_pool, sweep.resize]
QUICK += [sweep.matmul, sweep.attention, sweep.norm, sweep.recurrent]
#: By the seed.
PRESETS = ["desktop-gpu", "desktop-gpu", "opencl", "adreno", "mali", "desktop-gpu"]


def name(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(kind, seed, marks=[full] * (seed > 0 or kind not in QUICK))
        for kind in KINDS
        for seed in range(len(PRESETS))
        if kind is not sweep.gated
    ],
    ids=name,
)
def test_on_opencl(kind, seed):
    precision = "float16" if seed == 5 and kind is not sweep.recurrent else "float32"
    target = tvm_ext.target(PRESETS[seed], precision=precision)
    lanes = tvm_ext.targets.hardware(target).lanes
    open_trials.check_all(
        open_trials.drawn([kind], target, seed, precision, lanes=lanes), opencl.device()
    )


def for_cuda(spec, precision, seed, wanted=lambda _: True):
    return open_trials.drawn(
        KINDS,
        tvm_ext.target(spec, precision=precision),
        seed,
        "float16" if precision == "float16" else "float32",
        lambda it: it.is_reduced == (precision == "tf32") and wanted(it),
        lanes=8,
    )


@pytest.mark.parametrize(
    ("arch", "precision", "seed"),
    [
        ("sm_90", "float16", 1),
        *(
            pytest.param(*each, seed, marks=full)
            for each in [("sm_90", "float16"), ("sm_80", "tf32"), ("sm_70", "float32")]
            for seed in range(2, 6)
        ),
    ],
)
def test_on_the_stand_in_for_cuda(arch, precision, seed):
    spec = {"kind": "cuda", "arch": arch}
    found = for_cuda(spec, precision, seed, lambda it: it.schedule is launch.schedule)
    assert found
    for trial, run in zip(found, cuda_on_cpu.runners([x.func for x in found]), strict=True):
        trial.check(run, 2)


@needs_a_gpu
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=full) for x in range(2, 6))])
@pytest.mark.parametrize("precision", ["float32", "tf32", "float16"])
def test_on_cuda(precision, seed):
    open_trials.check_all(for_cuda("cuda", precision, seed), tvm.cuda())


@needs_a_gpu
@full
@pytest.mark.parametrize("precision", ["tf32", "float16"])
def test_under_the_sanitizer(precision):
    trials.sanitize("memcheck", f"{__file__}::test_on_cuda[{precision}-1]")


def test_division_by_a_reciprocal_is_exact():
    edges = [n + d for power in range(32) for n in (2**power, 3**power) for d in (-1, 0, 1)]
    divisors = np.int32([n for n in edges if 0 < n < 2**31])
    last = (2**31 - 1) // divisors * divisors
    dividends = np.concatenate([[0], divisors, last, last - 1, -divisors, -last]).astype("int32")
    x, d = (te.placeholder(each.shape, "int32") for each in (dividends, divisors))
    out = te.compute(
        (x.shape[0], d.shape[0]), lambda i, j: division.floored(x[i], *division.reciprocal(d[j]))
    )
    result = tvm.runtime.empty(tuple(map(int, out.shape)), "int32")
    given = map(tvm.runtime.tensor, (dividends, divisors))
    tirx.build(te.create_prim_func([x, d, out]), "llvm")(*given, result)
    np.testing.assert_array_equal(result.numpy(), dividends[:, None] // divisors)
