"""Convolutions whose groups end within a vector."""

from dataclasses import replace

import numpy as np
import pytest
from support import graphs, relative_error
from support.graphs import module
from support.kernels import Case
from tvm import relax

import tvm_ext
from tvm_ext import targets
from tvm_ext.kernels import registry
from tvm_ext.workloads import Conv2D


@pytest.mark.parametrize(
    ("cpu", "width", "side", "expected"),
    [
        ("avx512", 8, 3, "conv2d.grouped"),
        ("avx512", 56, 3, "conv2d.widened"),
        ("avx512", 120, 3, "conv2d.widened"),
        ("avx2", 4, 3, "conv2d.grouped"),
        ("avx2", 20, 1, "conv2d.widened"),
        ("avx2", 24, 3, "conv2d.winograd_f4x3"),
        ("avx2", 24, 2, "conv2d.direct"),
    ],
)
def test_narrow_groups_are_gathered_and_wide_ones_widened(cpu, width, side, expected):
    conv = Conv2D((1, 6 * width, 14, 14), 6 * width, (side, side), groups=6)
    offered = registry.implementations(conv, tvm_ext.target(cpu))
    assert max(offered, key=lambda each: each.plevel).name == expected


@pytest.mark.parametrize("name", ["conv2d.grouped", "conv2d.widened"])
def test_a_nan_stays_within_its_group(name):
    x, weight = graphs.random(1, 33, 4, 5), relax.const(graphs.random(33, 11, 1, 1))
    x[0, 12, 1, 2] = np.nan
    with tvm_ext.pin("conv2d_0", name):
        model = tvm_ext.compile(
            module(lambda x: relax.op.nn.conv2d(x, weight, groups=3), x=x.shape)
        )
    expected = np.zeros(x.shape, bool)
    expected[0, 11:22, 1, 2] = True
    np.testing.assert_array_equal(np.isnan(model.run(x)[0]), expected)


@pytest.mark.filterwarnings("ignore::tvm_ext.Notice")
def test_weights_may_arrive_at_run_time():
    x, w = graphs.random(1, 33, 4, 5), graphs.random(33, 11, 1, 1)
    mod = module(lambda x, w: relax.op.nn.conv2d(x, w, groups=3), x=x.shape, w=w.shape)
    expected = (w.reshape(3, 11, 11) @ x.reshape(3, 11, 20)).reshape(x.shape)
    assert relative_error(tvm_ext.compile(mod).run(x, w)[0], expected) <= 1e-5


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize("inputs", [2, 6])
def test_each_task_pads_the_few_lanes_of_its_group(lanes, inputs):
    target = tvm_ext.target(replace(targets.cpu(tvm_ext.target("host")), lanes=lanes, cores=4))
    conv = Conv2D((2, 4 * inputs, 5, 9), 8 * lanes, (3, 3), padding=(1, 1, 1, 1), groups=4)
    direct = next(x for x in registry.implementations(conv, target) if x.name == "conv2d.direct")
    case = Case(direct, conv, target, knobs={"parts": 4, "band_rows": 5})
    case.check(case.run())
