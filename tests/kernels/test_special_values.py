"""NaN, infinity and extreme magnitudes."""

import numpy as np
import pytest
from support import graphs, relative_error
from support.graphs import conv, module, number
from tvm import relax

import tvm_ext

nn = relax.op.nn


def run(body, x, target="host"):
    return tvm_ext.compile(module(body, x=x.shape), target).run(x)[0]


@pytest.mark.parametrize("target", ["host", "llvm"])
@pytest.mark.parametrize(
    "body",
    [
        nn.relu,
        lambda x: nn.relu(x * number(1)),
        lambda x: nn.relu(nn.conv2d(x, relax.const(np.ones((1, 1, 1, 1), "float32")))),
        lambda x: relax.op.clip(x, 0, float("inf")),
    ],
    ids=["alone", "after arithmetic", "fused", "clip"],
)
@pytest.mark.filterwarnings("ignore::tvm_ext.Notice")
def test_relu_keeps_nan(body, target):
    x = np.resize(np.float32([np.nan, -1, 2, np.inf, -np.inf]), (1, 1, 5, 7))
    np.testing.assert_array_equal(run(body, x, target), np.maximum(x, 0))


def test_relu_keeps_nan_when_its_shape_is_dynamic():
    from tvm import tirx

    x = np.float32([np.nan, -1, 2])
    model = tvm_ext.compile(module(nn.relu, x=(tirx.Var("n", "int64"),)))
    np.testing.assert_array_equal(model.run(x)[0], [np.nan, 0, 2])


def test_exp_and_sigmoid_over_their_whole_range():
    x = np.linspace(-86, 88.7, 100_001, dtype="float32")
    wide = x.astype("float64")
    np.testing.assert_allclose(run(relax.op.exp, x), np.exp(wide), rtol=5e-7)
    sigmoid = 1 / (1 + np.exp(-wide))
    np.testing.assert_allclose(run(relax.op.sigmoid, x), sigmoid, rtol=2e-6)
    np.testing.assert_allclose(run(nn.silu, x), wide * sigmoid, rtol=2e-6)


def test_exp_and_sigmoid_at_the_ends():
    x = np.float32([np.nan, np.inf, -np.inf, 89, 1e30, -1e30, -200, 0])
    inf = np.inf
    np.testing.assert_array_equal(run(relax.op.exp, x), [np.nan, inf, 0, inf, inf, 0, 0, 1])
    np.testing.assert_array_equal(run(relax.op.sigmoid, x), [np.nan, 1, 0, 1, 1, 0, 0, 0.5])


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_is_stable_and_keeps_masks_and_nan(axis):
    x = graphs.random(40, 40) + np.float32(1e4)
    x[0, :7], x[1, 3] = -np.inf, np.nan
    wide = np.exp(x.astype("float64") - 1e4)
    expected = wide / wide.sum(1, keepdims=True)
    turn = np.transpose if axis == 0 else np.asarray
    out = turn(run(lambda x: nn.softmax(x, axis), turn(x)))
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("length", [3, 40])
def test_log_softmax_keeps_tiny_log_probabilities(length):
    x = np.full((1, length), -18, "float32")
    x[0, 0] = 0
    expected = -np.log1p((length - 1) * np.exp(-18))
    assert run(nn.log_softmax, x)[0, 0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((1, 1_000_003), 1), ((300_000, 2), 0)])
def test_long_softmax_stays_within_the_bound(shape, axis):
    x = graphs.random(*shape) / 10
    wide = np.exp(x.astype("float64"))
    out = run(lambda x: nn.softmax(x, axis), x)
    assert relative_error(out, wide / wide.sum(axis, keepdims=True)) <= 1e-5


def test_max_pool_of_minus_infinity():
    x = np.full((1, 3, 4, 4), -np.inf, "float32")
    assert (run(lambda x: nn.max_pool2d(x, 3, padding=1), x) == -np.inf).all()


def test_without_winograd_a_nan_reaches_only_its_own_windows():
    x = graphs.random(1, 32, 24, 24)
    x[0, 5, 10, 10] = np.nan
    mod = module(lambda x: conv(x, 32, 32), x=x.shape)
    assert "winograd" in tvm_ext.compile(mod).explain()
    (out,) = tvm_ext.compile(mod, tvm_ext.target("host", winograd=False)).run(x)
    expected = np.zeros(out.shape, bool)
    expected[:, :, 9:12, 9:12] = True
    np.testing.assert_array_equal(np.isnan(out), expected)
