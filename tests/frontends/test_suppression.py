"""Non-maximum suppression at a detector's sizes, with crowded boxes and tied scores."""

import pytest
from support.detectors import onnx_nms, ssd
from support.references import assert_match, litert, onnx_runtime

import tvm_ext
from tvm_ext import api
from tvm_ext.codegen import call_list


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize("floor", [1e-8, 0.999])
def test_ssd(regular, floor, tmp_path):
    path, inputs = ssd(tmp_path, regular, floor)
    outputs, expected = tvm_ext.compile(path).run(*inputs), litert(path, *inputs)
    count = int(expected[3].item())
    assert outputs[3] == count and count > 5
    # LiteRT leaves the rest undefined.
    assert_match([each[:, :count] for each in outputs[:3]], [x[:, :count] for x in expected[:3]])


def test_ssd_is_a_flat_list_of_calls(tmp_path):
    scheduled = api.schedule(api.prepare(ssd(tmp_path, True, 0.3)[0]), tvm_ext.target("host"))
    assert call_list.of(scheduled.module, [])


@pytest.mark.parametrize(("limit", "floor"), [(2**62, -1), (7, 0.5), (0, 0.5), (5, 2)])
def test_onnx(limit, floor):
    model, inputs = onnx_nms(limit, floor, boxes=1001, classes=3, batch=2)
    assert_match(tvm_ext.compile(model).run(*inputs), onnx_runtime(model, *inputs))
