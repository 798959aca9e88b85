"""Every registered implementation against a NumPy reference, at 4, 8 and 16 lanes."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import sweep
from support.kernels import Case

import tvm_ext
from tvm_ext import targets
from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cpu import direct_tiling
from tvm_ext.workloads import Conv2D

LANES = (4, 8, 16)
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 12))]


def target_with(lanes):
    """LLVM splits vectors that are wider than this machine's, so every width runs anywhere."""
    cpu = targets.hardware(tvm_ext.target("host"))
    return tvm_ext.target(replace(cpu, lanes=lanes, registers=32 if lanes == 16 else 16, cores=3))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lanes", LANES)
@pytest.mark.parametrize("kind", sweep.CPU_KINDS)
def test_default_knobs(kind, lanes, seed):
    workload, target = sweep.draw(kind, lanes, seed), target_with(lanes)
    for implementation, arrives in sweep.variants(workload, target):
        case = Case(implementation, workload, target, seed, arrives=arrives)
        case.check(case.run())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", sweep.CPU_KINDS)
def test_random_knobs(kind, seed):
    rng = random.Random(f"{kind.__name__} {seed}")
    lanes = rng.choice(LANES)
    workload, target = sweep.draw(kind, lanes, 1000 + seed), target_with(lanes)
    for implementation, arrives in sweep.variants(workload, target):
        space = Case(implementation, workload, target, arrives=arrives).kernel.cfg.knobs
        knobs = {name: rng.choice(knob.candidates) for name, knob in space.items()}
        case = Case(implementation, workload, target, seed, knobs, arrives)
        case.check(case.run())


@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
@pytest.mark.parametrize("fields", [{}, {"transposed": True}, {"padding": (1, 0, 0, 1)}])
def test_one_tap_over_many_planes(fields, strides):
    """These prefetch their input, unless they read a copy of it."""
    workload, target = Conv2D((1, 72, 5, 13), 20, (1, 1), strides, **fields), target_with(8)
    for implementation, arrives in sweep.variants(workload, target):
        case = Case(implementation, workload, target, arrives=arrives)
        case.check(case.run())


@pytest.mark.parametrize("name", ["avx2", "avx512", "raspberry-pi-4", "cortex-a7"])
def test_the_sweep_reaches_slabs(name):
    cpu = targets.hardware(tvm_ext.target(name))
    assert direct_tiling.choose(Config(cpu), sweep.draw(sweep.deep, cpu.lanes, 0)).slabs > 1


@pytest.mark.parametrize("lanes", LANES)
def test_the_sweep_reaches_every_implementation(lanes):
    from tvm_ext.strategies import cpu_conv2d

    sources = Path(cpu_conv2d.__file__).parent.glob("cpu*.py")
    named = {n for path in sources for n in re.findall(r'"(\w+\.\w+)", \d', path.read_text())}
    reached = {
        implementation.name
        for kind in (*sweep.CPU_KINDS, *sweep.SEQUENCES)
        for implementation, _ in sweep.variants(sweep.draw(kind, lanes, 0), target_with(lanes))
    }
    assert len(named) > 10
    assert reached >= named | set(cpu_conv2d._WINOGRADS)
