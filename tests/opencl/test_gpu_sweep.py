"""Every GPU template against a NumPy reference, for each preset and for the device itself."""

import numpy as np
import pytest
from support import sweep
from support.opencl import DeviceCase, cases, check_all, local_memory, staged_cases

import tvm_ext
from tvm_ext import opencl, targets
from tvm_ext.hardware import gpus
from tvm_ext.kernels import layouts, registry
from tvm_ext.workloads import Conv2D, Dense, Relu, Resize, Softmax

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 5))]


def drawn(target, seed):
    name, lanes = targets.hardware(target).family, targets.hardware(target).lanes
    return [sweep.draw(kind, lanes, f"{name} {seed}") for kind in sweep.KINDS]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("preset", [*gpus.PRESETS, "opencl"])
def test_default_knobs(preset, seed):
    target = tvm_ext.target(preset)
    check_all([case for workload in drawn(target, seed) for case in cases(workload, target)])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_knobs(seed):
    target = tvm_ext.target(["desktop-gpu", "mali", "adreno", "opencl"][seed % 4])
    check_all([case for each in drawn(target, 100 + seed) for case in cases(each, target, seed)])


@pytest.mark.parametrize("seed", SEEDS)
def test_staged_products(seed):
    target = tvm_ext.target(["desktop-gpu", "adreno"][seed % 2])
    weighted = [each for each in drawn(target, 200 + seed) if isinstance(each, Conv2D | Dense)]
    check_all([case for each in weighted for case in staged_cases(each, target, seed)])


@pytest.mark.parametrize(("images", "staged"), [(1, False), (67, True)])
def test_a_product_that_fills_the_device_is_staged_across_images(images, staged):
    conv = Conv2D((images, 47, 11, 7), 127, (1, 1), epilogue=sweep.EPILOGUES[2])
    (case,) = cases(conv, tvm_ext.target("desktop-gpu"))
    assert case.kernel.cfg["staged"].val == staged
    check_all([case])


def test_every_resize_mode():
    target, shape = tvm_ext.target("mali"), (1, 3, 6, 8)
    crop = {"roi": ((0, 1), (0, 1), (-0.2, 0.7), (0.1, 1.3)), "extrapolation_value": 7.0}
    workloads = [
        Resize(shape, (1, 3, 12, 16), (1, 1, 2, 2), "nearest", "asymmetric", "floor"),
        Resize(shape, (1, 3, 12, 32), (1, 1, 2, 4), "linear"),
        Resize(shape, (1, 3, 12, 16), (1, 1, 2, 2), "cubic", exclude_outside=True),
        Resize(shape, (1, 3, 2, 3), (1, 1, 0.4, 0.4), "cubic", antialias=True),
        Resize(shape, (1, 3, 5, 9), (1, 1, 5 / 6, 9 / 8), "linear", "tf_crop_and_resize", **crop),
        Resize((9,), (18,), (2,), "linear"),
    ]
    check_all([case for workload in workloads for case in cases(workload, target)])


@pytest.mark.parametrize(
    ("preset", "softmax", "winner"),
    [
        ("desktop-gpu", Softmax((1, 1000), 1), "softmax.group"),
        ("desktop-gpu", Softmax((64, 4096), 1), "softmax.group"),
        ("desktop-gpu", Softmax((1, 300_001), 1), "softmax.passes"),
        ("desktop-gpu", Softmax((1, 21, 32, 32), 1), "softmax.columns"),
        ("desktop-gpu", Softmax((1, 2, 200, 2), 2), "softmax.group"),
        ("mali", Softmax((1, 1000), 1), "softmax.passes"),
        ("mali", Softmax((4096, 100), 1), "softmax.passes"),
        ("mali", Softmax((4096, 10), 1), "softmax.columns"),
    ],
)
def test_each_shape_of_softmax_gets_its_template(preset, softmax, winner):
    target = tvm_ext.target(preset)
    best = registry.implementations(softmax, target)[0]
    assert best.name == winner
    check_all([DeviceCase(best, softmax, target)])


def test_slices_that_do_not_divide_the_tile_take_no_more_local_memory():
    conv, target = Conv2D((1, 48, 7, 7), 40, (1, 1)), tvm_ext.target("desktop-gpu")
    (pointwise,) = registry.implementations(conv, target)
    case = DeviceCase(
        pointwise, conv, target, knobs={"tile": (2, 4), "group": (16, 2), "slices": 6}
    )
    assert local_memory(case.build().imports[0].inspect_source()) == 6 * 16 * 2 * 2 * 4 * 16
    check_all([case])


def test_mali_kernels_use_no_local_memory():
    target = tvm_ext.target("mali")
    for workload in (Conv2D((1, 256, 2, 2), 8, (1, 1)), Softmax((2, 512), 1)):
        for case in cases(workload, target):
            assert "__local" not in case.build().imports[0].inspect_source()


@pytest.mark.parametrize(
    "workload", [Relu((8,)), Conv2D((1, 4, 3, 3), 4, (3, 3), (2, 2), transposed=True)]
)
def test_a_nan_reaches_just_the_outputs_that_depend_on_it(workload):
    case = cases(workload, tvm_ext.target("mali"))[0]
    case.arguments[0].flat[0] = np.nan
    out = case.run(device=opencl.device())
    out = layouts.restore(out, case.kernel.out_layout, workload.out_shape)
    assert np.isnan(out).sum() == (1 if isinstance(workload, Relu) else 4 * 3 * 3)


def test_buffers_are_reached_through_vector_pointers():
    (case,) = cases(Relu((64,)), tvm_ext.target("desktop-gpu"))
    assert "vload" not in case.build().imports[0].inspect_source()
    with tvm_ext.disabled():
        assert "vload4" in case.build().imports[0].inspect_source()
