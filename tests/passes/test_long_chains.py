"""The code of a run of elementwise operators grows with its length, and no faster."""

import numpy as np
import pytest
import tvm
from support import chains
from support.references import WHOLE_MODEL, assert_match, onnx_runtime

import tvm_ext
from tvm_ext import api
from tvm_ext.kernels.lowering.tir import find


def loads(proto):
    """How many loads the kernels' expressions hold, each counted as often as it is repeated."""
    lowered = api.schedule(tvm_ext.import_model(proto), tvm_ext.target("host")).lowered
    kernels = [func for func in lowered.functions.values() if isinstance(func, tvm.tirx.PrimFunc)]
    return sum(len(find(kernel.body, tvm.ir.TensorLoad)) for kernel in kernels)


@pytest.mark.parametrize("after_conv", [False, True])
@pytest.mark.parametrize(
    ("op", "count"), [("Sigmoid", 6), ("Tanh", 8), ("Double", 16), ("HardSwish", 8)]
)
def test_a_run_of_one_operator(op, count, after_conv):
    proto = chains.of([op] * count, after_conv=after_conv)
    assert_match(tvm_ext.compile(proto).run(chains.X), onnx_runtime(proto, chains.X))


def test_the_count_of_loads_sees_repeats():
    assert loads(chains.of(["Double"] * 4)) >= 16
    assert loads(chains.of(["Double"] * 24)) <= 24 * 16


@pytest.mark.parametrize("target", ["host", "opencl"])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("length", [10, 40, pytest.param(1000, marks=pytest.mark.full)])
def test_mixed_chain(length, quantized, target):
    proto = chains.mixed(length, quantized=quantized)
    (out,), (ref,) = tvm_ext.compile(proto, target).run(chains.X), onnx_runtime(proto, chains.X)
    assert len(np.unique(ref)) > 10
    if quantized:
        assert np.abs(out - ref).mean() < 0.0371 / 10
    else:
        assert_match([out], [ref], WHOLE_MODEL)
