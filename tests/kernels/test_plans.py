"""What the cost models choose, and what a record may hold in its place."""

from dataclasses import replace

import pytest
from support import sweep
from support.kernels import Case, named

import tvm_ext
from tvm_ext import targets
from tvm_ext.autotvm.task_kinds import OpTask
from tvm_ext.hardware.cpus import KIB, PRESETS
from tvm_ext.kernels import registry
from tvm_ext.kernels.config import Config, InstantiationError
from tvm_ext.schedules.cpu import direct_tiling
from tvm_ext.workloads import Conv2D

AVX2, AVX512 = replace(PRESETS["avx2"], cores=2), replace(PRESETS["avx512"], cores=1)


def three_by_three(channels, side, **fields):
    return Conv2D((1, channels, side, side), channels, (3, 3), padding=(1, 1, 1, 1), **fields)


@pytest.mark.parametrize("blocks", [11, 37, 43, 128, 3 * 41])
def test_a_prime_number_of_panels_leaves_no_core_idle(blocks):
    conv = Conv2D((1, 512, 14, 14), blocks * AVX2.lanes, (3, 3), (2, 2), (1, 1, 1, 1))
    tiling = direct_tiling.choose(Config(AVX2), conv)
    assert tiling.parts * conv.out_shape[2] // tiling.band_rows >= AVX2.cores


def test_slow_memory_gets_a_transform_with_fewer_weights():
    def default(**rates):
        target = tvm_ext.target(replace(AVX512, l2=2048 * KIB, **rates))
        return registry.implementations(three_by_three(256, 14), target)[0].name

    assert default(memory_bandwidth=32) == "conv2d.winograd_f4x3"
    assert default(memory_bandwidth=5) == default(mcpu="sapphirerapids") == "conv2d.winograd_f2x3"
    assert default(memory_bandwidth=5, fma_ports=1) == "conv2d.winograd_f4x3"


@pytest.mark.parametrize(
    ("name", "kind", "knobs"),
    [
        ("conv2d.winograd_f4x3", sweep.three_by_three, {"patch": [1, 1], "tile": [1, 1]}),
        ("conv2d.pointwise", sweep.pointwise, {"band_pixels": 1, "tile": [1, 1]}),
        ("conv2d.direct", sweep.general, {"tile": [1, 1]}),
        ("dense.packed", sweep.dense, {"tile": [2, 3]}),
    ],
)
def test_a_record_may_hold_what_the_cost_model_would_not_offer(name, kind, knobs):
    target = tvm_ext.target("host", threads=2)
    workload = sweep.draw(kind, targets.hardware(target).lanes, 1)
    implementation = named(name, workload, target)
    case = Case(implementation, workload, target, knobs=knobs)
    assert list(case.kernel.cfg["tile"].val) == knobs["tile"]
    case.check(case.run())
    with pytest.raises(InstantiationError, match="not among the candidates"):
        Case(implementation, workload, target, knobs={"tile": [0, 1]})


def test_no_record_gets_a_panel_that_spans_two_groups():
    conv, target = three_by_three(48, 9, groups=2), tvm_ext.target(AVX2)
    with pytest.raises(InstantiationError):
        Case(named("conv2d.direct", conv, target), conv, target, knobs={"tile": [4, 2]})


@pytest.mark.parametrize("factor", [4, 1 / 4])
def test_the_tuner_guesses_the_plan_for_the_true_caches(factor):
    def task(cpu):
        conv, target = three_by_three(64, 56), tvm_ext.target(cpu)
        return OpTask(named("conv2d.winograd_f6x3", conv, target), conv, target)

    right = task(AVX2).config_space
    wrong = task(replace(AVX2, l1=int(AVX2.l1 * factor), l2=int(AVX2.l2 * factor)))
    assert wrong.config_space.get(wrong.config_space.default) != right.get(right.default)
    assert right.get(right.default) in wrong.guesses()


@pytest.mark.parametrize(
    "conv",
    [
        three_by_three(19, 57),
        three_by_three(16, 59, groups=2),
        three_by_three(21, 53, strides=(2, 2)),
        Conv2D((2, 17, 49, 31), 9, (7, 1), padding=(3, 0, 2, 0)),
    ],
    ids=str,
)
def test_winograd_fetches_the_next_patch_of_a_large_input(conv):
    cpu = replace(targets.cpu(tvm_ext.target("host")), lanes=8, registers=16, l2=32 * KIB)
    target = tvm_ext.target(cpu)
    *_, last = (it for it in registry.implementations(conv, target) if "winograd" in it.name)
    case = Case(last, conv, target, knobs={"patch": [1, 2], "prefetch": False})
    assert "prefetch" in case.func.script()
    case.check(case.run())


@pytest.mark.parametrize(
    ("channels", "side", "name"),
    [(32, 112, "direct"), (1024, 56, "pointwise"), (32, 14, "pointwise")],
)
def test_a_strided_1x1_layer_copies_its_pixels_only_where_that_pays(channels, side, name):
    conv = Conv2D((1, channels, side, side), 64, (1, 1), (2, 2))
    assert registry.implementations(conv, tvm_ext.target(AVX2))[0].name == f"conv2d.{name}"
