"""Oclgrind, a simulated device, watches every access for races and for its bounds."""

import shutil

import pytest
from support import sweep
from support.opencl import python

import tvm_ext
from tvm_ext.hardware import gpus
from tvm_ext.kernels import registry


@pytest.fixture
def simulate(tmp_path):
    """Gives what some calls of `support.simulated` print, and Oclgrind's log."""
    assert shutil.which("oclgrind"), "oclgrind is missing: run tools/system-packages"

    def run(*calls):
        program = "\n".join(["from support.simulated import *", *calls])
        checks = ["--data-races", "--uniform-writes", "--check-api", "--max-errors", "100000"]
        # The optimiser would drop accesses, and makes vectors of bits that Oclgrind 21 misreads.
        checks += ["--build-options", "-cl-opt-disable"]
        under = ["oclgrind", *checks, "--log", tmp_path / "log"]
        printed = python(program, under=under, TVM_EXT_OPENCL_CACHE="none")
        # It exits with 0 whatever it has found.
        return printed, (tmp_path / "log").read_text()

    return run


def test_no_template_races_or_leaves_its_buffers(simulate):
    printed, log = simulate("templates('desktop-gpu')", "templates('mali', 0)", "other_operators()")
    assert log[:3000] == ""
    target = tvm_ext.target("desktop-gpu")
    drawn = (sweep.draw(kind, 4, seed) for kind in sweep.KINDS for seed in range(2))
    offered = {each.name for drew in drawn for each in registry.implementations(drew, target)}
    assert offered <= set(printed.split())


@pytest.mark.full
@pytest.mark.parametrize("preset", gpus.PRESETS)
def test_nor_with_other_knobs(simulate, preset):
    _, log = simulate(*(f"templates({preset!r}, {seed})" for seed in (None, 1, 2)))
    assert log[:3000] == ""


def test_nor_do_sequences_halves_and_images(simulate):
    printed, log = simulate("sequences_halves_and_images()")
    assert log[:3000] == ""
    assert {"matmul.tiles", "attention.streaming", "norm.rows", "recurrent.steps"} <= set(
        printed.split()
    )


def test_nor_do_staged_products(simulate):
    assert simulate("staged()")[1][:3000] == ""


@pytest.mark.parametrize(
    "call",
    [
        "'desktop-gpu', 1, 'pointwise', 'softmax', 'matmul'",
        *(
            pytest.param(f"{preset!r}, {seed}", marks=pytest.mark.full)
            for seed, preset in enumerate(["desktop-gpu", "desktop-gpu", "adreno", "mali"])
        ),
    ],
)
def test_nor_do_kernels_of_open_sizes(simulate, call):
    printed, log = simulate(f"open_sizes({call})")
    assert "conv2d.pointwise" in printed
    assert log[:3000] == ""


def test_planted_faults_are_found(simulate):
    _, log = simulate("without_barriers()", "without_the_test_for_the_tail()")
    assert "data race at local memory" in log
    assert "Invalid write of size 4 at global memory" in log


def test_indices_out_of_range_stay_within_their_buffers(simulate):
    printed, log = simulate("indices_out_of_range()")
    assert "ScatterND" in printed
    assert log[:3000] == ""
