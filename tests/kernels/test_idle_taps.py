"""Taps that read nothing but padding are left out of the direct convolution."""

import itertools

import numpy as np
import pytest
from support import kernels, sweep
from support.kernels import Case

import tvm_ext
from tvm_ext import targets
from tvm_ext.kernels import registry
from tvm_ext.schedules.cpu import idle_taps, padding
from tvm_ext.workloads import Conv2D


def test_trimming_changes_no_result():
    rng, trimmed = np.random.default_rng(0), 0
    sides = (0, 1, 2, 5)
    for size, taps, stride, step, top, bottom in itertools.product(
        (1, 2, 4), (1, 2, 3, 5), (1, 2, 3), (1, 3), sides, sides
    ):
        conv = Conv2D((1, 1, size, 1), 1, (taps, 1), (stride, 1), (top, 0, bottom, 0), (step, 1))
        if conv.out_shape[2] < 1 or (live := padding.trimmed(conv)) == conv:
            continue
        x, weight = rng.integers(1, 9, conv.shape), rng.integers(1, 9, conv.weight_shape)
        out = kernels.reference(live, [x, weight[:, :, padding.live_taps(conv, 0)]])
        np.testing.assert_array_equal(out, kernels.reference(conv, [x, weight]), str(conv))
        assert min(live.padding) >= 0
        trimmed += 1
    assert trimmed > 100


@pytest.mark.parametrize(
    ("conv", "taps"),
    [
        (Conv2D((1, 12, 1, 2), 16, (3, 3), (2, 2), (1, 1, 1, 1)), 2),
        (Conv2D((2, 3, 9, 5), 16, (3, 3), (1, 1), (6, 6, 6, 6), (6, 6)), 3),
    ],
)
def test_only_the_live_weights_are_stored(conv, taps):
    target = tvm_ext.target("host", winograd=False)
    for implementation, _ in sweep.variants(conv, target):
        case = Case(implementation, conv, target)
        case.check(case.run())
        assert np.prod(case.arguments[1].shape[2:4]) == taps


@pytest.mark.parametrize(
    "conv",
    [
        Conv2D((1, 5, 1, 2), 7, (5, 5), padding=(2, 2, 2, 2), transposed=True),
        Conv2D((1, 22, 1, 1), 22, (3, 3), padding=(1, 1, 1, 1), groups=2),
    ],
)
def test_the_templates_that_build_on_it(conv):
    target = tvm_ext.target("host")
    for implementation, _ in sweep.variants(conv, target):
        case = Case(implementation, conv, target)
        case.check(case.run())


@pytest.mark.parametrize("knobs", [{"slabs": 1}, {"slabs": 2, "band_rows": 1}], ids=str)
@pytest.mark.parametrize("strides", [(1, 1), (2, 3)], ids=str)
def test_rows_and_tiles_skip_their_taps_beside_the_image(strides, knobs):
    conv = Conv2D((1, 64, 13, 40), 16, (3, 3), strides, (9, 30, 9, 30), (9, 30))
    target = tvm_ext.target("host")
    direct = next(x for x in registry.implementations(conv, target) if x.name == "conv2d.direct")
    case = Case(direct, conv, target, knobs=knobs | {"tile": [3, 1]})
    case.check(case.run())
    cpu = targets.hardware(target)
    assert max(idle_taps.summed(cpu, conv, 3)) < 0.6
    assert idle_taps.bordering(cpu, conv, 3).padding == (0, 2 * strides[1]) * 2
