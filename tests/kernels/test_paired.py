"""Winograd's inner product adds inputs to weights, so their sizes must not matter."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import graphs, relative_error, sweep
from support.kernels import Case
from support.tuning import made_up
from tvm import relax

import tvm_ext
from tvm_ext.hardware.cpus import PRESETS
from tvm_ext.kernels import registry
from tvm_ext.workloads import Conv2D, Dense

ZEN_3 = replace(PRESETS["avx2"], mcpu="znver3", cores=2)
#: The same kernels, but in instructions that every CPU with AVX2 has.
TARGET = tvm_ext.target(replace(ZEN_3, mcpu="x86-64-v3"))
DEPTH, OUTPUTS, ROWS = 8200, 48, 23


def product(x, weight):
    mod = graphs.module(lambda x: relax.op.matmul(x, relax.const(weight.T.copy())), x=x.shape)
    with tvm_ext.pin("dense_0", "dense.paired"):
        return tvm_ext.compile(mod, TARGET).run(x)[0]


def spread(rng, count, digits):
    return 10 ** rng.uniform(-digits, digits, count)


def sparse(rng, array, share):
    return array * (rng.random(array.shape) < share)


KINDS = {
    "after a relu": lambda rng, x, w: (np.maximum(x, 0), w),
    "all positive": lambda rng, x, w: (abs(x) + 5, abs(w) + 1),
    "all the same": lambda rng, x, w: (x * 0 + 0.7, w * 0 + 0.3),
    "huge inputs": lambda rng, x, w: (x * 1e30, w * 1e-3),
    "tiny inputs": lambda rng, x, w: (x * 1e-30, w * 1e20),
    "pixels apart": lambda rng, x, w: (x * spread(rng, ROWS, 15)[:, None], w),
    "outputs apart": lambda rng, x, w: (x, w * spread(rng, OUTPUTS, 8)[:, None]),
    "channels apart": lambda rng, x, w: (x * (by := spread(rng, DEPTH, 8)), w / by),
    "outliers": lambda rng, x, w: (x + sparse(rng, x, 2e-3) * 1e4, w),
    "one-hot": lambda rng, x, w: (np.eye(ROWS, DEPTH), w),
    "pruned": lambda rng, x, w: (x, sparse(rng, w, 0.01)),
    "unread": lambda rng, x, w: (x + np.eye(1, DEPTH) * 1e20, w * (1 - np.eye(1, DEPTH))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_pixel_is_within_the_bound(kind):
    rng = np.random.default_rng(0)
    drawn = rng.standard_normal((ROWS, DEPTH)), rng.standard_normal((OUTPUTS, DEPTH))
    x, weight = (each.astype("float32") for each in KINDS[kind](rng, *drawn))
    out, expected = product(x, weight), x.astype("float64") @ weight.T
    if kind == "outputs apart":
        out, expected = out.T, expected.T
    assert max(map(relative_error, out, expected)) <= 1e-5


def test_zeros_are_exact_and_a_nan_stays_in_its_pixel_or_its_channel():
    x, weight = graphs.random(9, 40), graphs.random(24, 40)
    x[1], weight[2] = 0, 0
    x[3, 5], x[4, 6], weight[7, 8] = np.nan, np.inf, np.nan
    out = product(x, weight)
    with np.errstate(invalid="ignore"):
        expected = x.astype("float64") @ weight.T
    np.testing.assert_array_equal(np.isfinite(out), np.isfinite(expected))
    assert not out[expected == 0].any()
    finite = np.isfinite(expected)
    assert relative_error(out[finite], expected[finite]) <= 1e-5


@pytest.mark.parametrize("seed", range(6))
def test_with_random_knobs(seed):
    rng, workload = random.Random(seed), sweep.draw(sweep.plain_product, 8, seed)
    (paired,) = (it for it in registry.implementations(workload, TARGET) if "paired" in it.name)
    knobs = {"band_tiles": rng.randint(1, 9), "slab_steps": rng.choice([4, 16])}
    case = Case(paired, workload, TARGET, seed, knobs | {"prefetch": rng.random() < 0.5})
    case.check(case.run())


def test_it_takes_in_a_gate():
    x, gate = graphs.random(2, 24, 5, 7), graphs.random(2, 24, 1, 1)
    weight = graphs.random(13, 24, 1, 1)
    mod = graphs.module(
        lambda x, gate: relax.op.nn.conv2d(x * gate, relax.const(weight)),
        x=x.shape,
        gate=gate.shape,
    )
    logged = made_up("conv2d.paired", Conv2D(x.shape, 13, (1, 1)), 1e-6, TARGET)
    model = tvm_ext.compile(mod, TARGET, records=logged)
    assert "gated_conv2d.paired" in [each.implementation for each in model.layers]
    graphs.assert_close(
        model.run(x, gate), [np.einsum("nihw,oi->nohw", x * gate, weight[..., 0, 0])], 1e-5
    )


@pytest.mark.parametrize(
    "workload", [Dense((128, 384), 1536), Conv2D((1, 512, 28, 28), 512, (1, 1))]
)
def test_it_is_offered_but_never_the_default(workload):
    def names(**options):
        found = registry.implementations(workload, tvm_ext.target(ZEN_3, **options))
        return [each.name for each in found]

    assert f"{workload.op}.paired" in names()[1:]
    assert f"{workload.op}.paired" not in names(winograd=False)
