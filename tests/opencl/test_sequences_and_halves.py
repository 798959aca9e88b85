"""Matmul, attention, norms and recurrent layers; and every template with its tensors in float16."""

from dataclasses import replace

import pytest
from support import cuda_on_cpu, sweep, trials
from support.opencl import python

import tvm_ext
from tvm_ext import opencl, targets
from tvm_ext.targets import opencl_devices
from tvm_ext.workloads import Conv2D

SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 12))]
PRESETS = ["desktop-gpu", "desktop-gpu", "mali", "adreno", "opencl", "mali"]


def storing_only(preset):
    """PoCL lacks cl_khr_fp16."""
    return replace(targets.gpu(tvm_ext.target(preset)), fp16=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_sequences(seed):
    target = tvm_ext.target(PRESETS[seed % 6])
    trials.check_all(trials.drawn(sweep.SEQUENCES, target, seed), opencl.device())


@pytest.mark.parametrize("seed", SEEDS[1:])
def test_half_storage(seed):
    target = tvm_ext.target(storing_only(PRESETS[seed % 6]), precision="float16")
    found = trials.drawn([*sweep.KINDS, *sweep.SEQUENCES], target, seed, "float16")
    assert "cl_khr_fp16" not in trials.built(found[:3])[0].imports[0].inspect_source()
    trials.check_all(found, opencl.device())


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_an_adreno_reads_weights_and_activations_through_images(precision):
    target = tvm_ext.target(storing_only("adreno"), precision=precision)
    conv = Conv2D((1, 12, 5, 6), 8, (3, 3), epilogue=sweep.EPILOGUES[2], dtype=precision)
    found = [trials.Trial(each, conv, target) for each, _ in sweep.variants(conv, target)]
    (direct,) = (each for each in found if each.task.name == "conv2d.direct")
    before = opencl_devices.counters()["images_read"]
    trials.check_all([direct], opencl.device())
    assert opencl_devices.counters()["images_read"] - before == 4
    trials.check_all(found, opencl.device())


def test_a_buffer_beyond_the_size_of_an_image_stays_a_buffer():
    """Oclgrind's images end at 65,536 texels."""
    program = """
import tvm_ext
from support import trials
from tvm_ext import opencl
from tvm_ext.kernels import registry
from tvm_ext.targets import opencl_devices
from tvm_ext.workloads import Conv2D
from tvm_ext.workloads import Relu
target = tvm_ext.target("adreno")
for relu in (Relu((4 * 65537,)), Relu((4 * 65536,))):
    trial = trials.Trial(registry.implementations(relu, target)[0], relu, target)
    trials.check_all([trial], opencl.device())
    print(opencl_devices.counters()["images_read"])
"""
    assert python(program, under=["oclgrind"], TVM_EXT_OPENCL_CACHE="none").split() == ["0", "1"]


@pytest.mark.parametrize("seed", SEEDS[1:])
def test_half_arithmetic_on_a_stand_in(seed):
    """A Mali's work-items do not cooperate, so they can be loops on the CPU."""
    target = tvm_ext.target("mali", precision="float16")
    kinds = [sweep.general, sweep.first_layer, sweep.depthwise, sweep.transposed, sweep.dense]
    found = trials.drawn(kinds, target, seed, "float16", lambda each: each.half_run)
    assert "cl_khr_fp16" in trials.built(found[:1])[0].imports[0].inspect_source()
    for trial, run in zip(found, cuda_on_cpu.runners([it.func for it in found]), strict=True):
        trial.check(run(trial.program.arguments))
