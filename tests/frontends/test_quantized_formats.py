"""The quantized graphs of TFLite and PyTorch become integer layers, unless they are damaged."""

import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed
from support import relative_error
from support.tflite_models import Builder

import tvm_ext

OPS = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def ops(model):
    return [each.workload.op for each in model.layers if each.workload]


@pytest.mark.parametrize(
    ("details", "message"),
    [
        ({"scale": 0.0}, "scale 0"),
        ({"scale": -0.5}, "scale -0.5"),
        ({"scale": 0.5, "zero": 200}, "zero point 200"),
        ({"scale": [0.5] * 3}, "3 scales for 4 channels"),
    ],
)
def test_bad_tflite_parameters_are_refused_by_the_tensors_name(details, message, tmp_path):
    b = Builder()
    x = b.input(np.zeros((1, 5), "int8"), scale=0.1)
    weight = b.constant(np.ones((4, 5), "int8"), name="kernel", **details)
    out = b.op("FULLY_CONNECTED", [x, weight], b.tensor((1, 4), "int8", scale=0.1))
    with pytest.raises(tvm_ext.Error, match=f"'kernel' has (the )?{message}"):
        tvm_ext.import_model(b.save(tmp_path, out))


class Quantized(torch.nn.Module):
    """As `convert_pt2e` leaves a layer."""

    def __init__(self, form, shape):
        super().__init__()
        torch.manual_seed(0)
        self.form, groups = form, shape[:1] + (2,) * (form == "groups")
        most = 8 if form == "groups" else 128
        self.register_buffer("weight", torch.randint(1 - most, most, shape, dtype=torch.int8))
        self.register_buffer("scales", (torch.rand(groups) + 1) / 2000)
        self.register_buffer("zeros", torch.zeros(groups, dtype=torch.int64))

    def forward(self, x):
        if self.form == "groups":
            given = self.weight, self.scales, self.zeros, -8, 7, torch.int8, 16, torch.float32
            return torch.nn.functional.linear(x, OPS.dequantize_per_channel_group(*given))
        weight = OPS.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *INT8)
        if self.form == "dynamic":
            grid = (*OPS.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8), *INT8)
            x = OPS.dequantize_per_tensor.tensor(OPS.quantize_per_tensor.tensor(x, *grid), *grid)
            return torch.nn.functional.linear(x, weight)
        x = OPS.dequantize_per_tensor(OPS.quantize_per_tensor(x, 0.02, 3, *INT8), 0.02, 3, *INT8)
        y = torch.nn.functional.conv2d(x, weight, padding=1).relu()
        return OPS.quantize_per_tensor(y, 0.005, 0, 0, 127, torch.uint8)


@pytest.mark.parametrize(
    ("form", "weights", "shape", "expected"),
    [
        ("static", (9, 5, 3, 3), (1, 5, 6, 7), ["qconv2d"]),
        ("dynamic", (9, 32), (2, 3, 32), ["extreme", "extreme", "qdense"]),
        ("groups", (9, 32), (3, 32), ["narrow_dense"]),
    ],
)
def test_pytorchs_exported_graphs(form, weights, shape, expected, tmp_path):
    module, x = Quantized(form, weights), torch.randn(shape)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "model.pt2")
    model = tvm_ext.compile(tmp_path / "model.pt2")
    (found,), wanted = model.run(x.numpy()), module(x).numpy()
    assert ops(model) == expected
    if form == "static":
        assert wanted.max() == 127
        assert np.abs(found.astype(int) - wanted).max() <= 1
    else:
        assert relative_error(found, wanted) < 1e-5
