"""The CUDA kernels for each kind of core, run on the CPU against the references."""

import pytest
from support import cuda_on_cpu, sweep, trials

import tvm_ext
from tvm_ext.schedules.cuda import launch

SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.full) for seed in (0, *range(2, 12)))]
PRODUCTS = [sweep.general, sweep.first_layer, sweep.pointwise, sweep.grouped, sweep.transposed]
PRODUCTS += [sweep.dense, sweep.matmul, sweep.transposed_matmul, sweep.attention, sweep.gated]


def check(found):
    assert found
    for trial, run in zip(found, cuda_on_cpu.runners([x.func for x in found]), strict=True):
        trial.check(run(trial.program.arguments))


def drawn(kinds, arch, precision, seed):
    target = tvm_ext.target({"kind": "cuda", "arch": arch}, precision=precision)

    def wanted(implementation):
        is_asked_for = implementation.is_reduced == (precision == "tf32")
        return implementation.schedule is launch.schedule and is_asked_for

    dtype = "float16" if precision == "float16" else "float32"
    return trials.drawn(kinds, target, seed, dtype, wanted, lanes=8)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("arch", "precision"),
    [
        ("sm_90", "float16"),
        ("sm_87", "float16"),
        ("sm_70", "float16"),
        ("sm_80", "tf32"),
        ("sm_90", "float32"),
    ],
)
def test_products(arch, precision, seed):
    check(drawn(PRODUCTS, arch, precision, seed + 100 * int(arch[3:])))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("precision", ["float16", "float32"])
def test_windows(precision, seed):
    kinds = [sweep.depthwise, sweep.pool, sweep.large_pool]
    check([each for n in (0, 100) for each in drawn(kinds, "sm_90", precision, seed + n)])
