"""ONNX's own node tests, with every input but the data frozen as an initializer."""

import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_tests

import tvm_ext
from tvm_ext import Error
from tvm_ext.frontends import import_model

# fmt: off
OPS = (
    "Conv", "ConvTranspose", "Softmax", "LogSoftmax", "Relu", "Resize", "Upsample", "MaxPool",
    "AveragePool", "MaxUnpool", "BatchNormalization", "Gemm",
)
# fmt: on
REFUSED = {
    "test_batchnorm_example_training_mode": "training mode",
    "test_batchnorm_epsilon_training_mode": "training mode",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "disagree",
}


def collect():
    # Importing a module generates its cases; `collect_testcases` would import all two hundred.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in OPS:
            module = "batch_normalization" if op == "BatchNormalization" else op.lower()
            importlib.import_module(f"{node_tests.__name__}.{module}")
    return [
        case
        for case in node_tests._NodeTestCases
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPS
    ]


CASES = collect()


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPS)
    assert len(CASES) - len(REFUSED) >= 150


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (data, *parameters), expected = case.data_sets[0]
    for put, value in zip(model.graph.input[1:], parameters, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, put.name))
    if case.name in REFUSED:
        with pytest.raises(Error, match=REFUSED[case.name]):
            import_model(model)
        return
    outputs = tvm_ext.compile(import_model(model)).run(data)
    assert len(outputs) == len(expected)
    for out, ref in zip(outputs, expected, strict=True):
        assert (out.shape, out.dtype) == (ref.shape, ref.dtype)
        np.testing.assert_allclose(out, ref, rtol=case.rtol, atol=case.atol)
