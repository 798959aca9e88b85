"""Matmul, attention, norms and recurrent layers; and every template with its tensors in float16."""

import pytest
from support import sweep, trials

import tvm_ext
from tvm_ext import opencl

SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 12))]
PRESETS = ["desktop-gpu", "desktop-gpu", "mali", "adreno", "opencl", "mali"]


@pytest.mark.parametrize("seed", SEEDS)
def test_sequences(seed):
    target = tvm_ext.target(PRESETS[seed % 6])
    trials.check_all(trials.drawn(sweep.SEQUENCES, target, seed), opencl.device())


@pytest.mark.parametrize("seed", SEEDS[1:])
def test_half_storage(seed):
    target = tvm_ext.target(PRESETS[seed % 6], precision="float16")
    found = trials.drawn([*sweep.KINDS, *sweep.SEQUENCES], target, seed, "float16")
    assert "cl_khr_fp16" not in trials.built(found[:3])[0].imports[0].inspect_source()
    trials.check_all(found, opencl.device())
