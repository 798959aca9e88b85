"""Whole models on the NEON schedules, under qemu and through the tracker."""

import numpy as np
import pytest
from support import photos, real_model
from support.onnx_models import normal
from support.references import WHOLE_MODEL, assert_match, litert, onnx_runtime
from support.tflite_models import RELU6, SAME, Builder

import tvm_ext

pytestmark = pytest.mark.filterwarnings("ignore::tvm_ext.Notice")


def on_board(board, model, x):
    with board.connect() as session:
        return session.load(model).run(x)


def test_a_small_tflite_model(board, tmp_path):
    b, x = Builder(), normal(1, 9, 11, 3)
    window = {"padding": SAME, "strideH": 1, "strideW": 1, "fusedActivationFunction": RELU6}
    y = b.input(x)
    for name, table, shape in (
        ("CONV_2D", "Conv2DOptions", (10, 3, 3, 3)),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", (1, 3, 3, 10)),
    ):
        inputs = [y, b.constant(normal(*shape) / 3), b.constant(normal(10))]
        extra = {"depthMultiplier": 1} if "DEPTHWISE" in name else {}
        y = b.op(name, inputs, b.tensor([1, 9, 11, 10]), table, **window, **extra)
    large = [1, 18, 22, 10]
    size = b.constant(large[1:3], "int32")
    y = b.op("RESIZE_BILINEAR", [y, size], b.tensor(large), "ResizeBilinearOptions")
    path = b.save(tmp_path, b.op("SOFTMAX", [y], b.tensor(large), "SoftmaxOptions", beta=1.0))
    model = tvm_ext.compile(path, board.target)
    assert_match(on_board(board, model, x), litert(path, x), WHOLE_MODEL)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("mnist_cntk.onnx", 0, 255),
        ("superres_pytorch_tutorial.onnx", 0, 1),
        ("tiny_resnet8_f32.tflite", 0, 255),
        ("tiny_vww_f32.tflite", 0, 1),
        ("mp_face_short_f16.tflite", -1, 1),
        ("mp_hair_segmentation.tflite", 0, 1),
        ("ultraface_rfb320.onnx", -1, 1),
        ("yolox_nano.onnx", 0, 255),
        ("yunet_n_dynamic.onnx", 0, 255),
    ],
)
def test_a_real_model(board, name, low, high):
    path = real_model(name)
    shapes = {"input": (1, 3, 160, 224)} if "dynamic" in name else None
    model = tvm_ext.compile(path, board.target, shapes)
    is_tflite, shape = path.suffix == ".tflite", list(model.signature.inputs[0].shape)
    # On the astronaut, the hair segmenter's pools have ties that rounding decides.
    x = photos.photo("coffee", shape, channels_last=is_tflite, dtype="float32", low=low, high=high)
    expected = (litert if is_tflite else onnx_runtime)(path, x)
    assert all(np.ptp(each) > 0 for each in expected)
    assert_match(on_board(board, model, x), expected, WHOLE_MODEL)
