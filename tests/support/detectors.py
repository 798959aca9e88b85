"""The last operators of detectors, at their real sizes, with crowded boxes."""

import numpy as np
from flatbuffers import flexbuffers
from onnx import helper

from support import onnx_models, tflite_models
from support.onnx_models import floats, ints


def ssd(folder, regular, floor, boxes=1917, classes=90):
    """SSD MobileNet's last operator, and inputs for it."""
    rng = np.random.default_rng(0)
    codes = rng.standard_normal((1, boxes, 4), "float32")
    # They are distinct, since LiteRT's order of ties is its sort's.
    ranks = rng.permutation(boxes * (classes + 1)).reshape(1, boxes, -1)
    scores = np.float32((ranks / ranks.size) ** 4)
    anchors = np.hstack([rng.random((boxes, 2)), rng.uniform(0.3, 0.6, (boxes, 2))])
    settings = {"num_classes": classes, "max_detections": 100, "max_classes_per_detection": 1}
    settings |= {"nms_iou_threshold": 0.4, "nms_score_threshold": floor, "use_regular_nms": regular}
    settings |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    built = tflite_models.Builder()
    inputs = [built.input(codes), built.input(scores), built.constant(anchors, "float32")]
    outputs = [built.tensor([]) for _ in range(4)]
    options = bytes(flexbuffers.Dumps(settings | {"detections_per_class": 2}))
    built.op("TFLite_Detection_PostProcess", inputs, outputs, custom=options)
    return built.save(folder, *outputs), [codes, scores]


def onnx_nms(limit, floor, boxes=8400, classes=80, batch=1):
    rng = np.random.default_rng(0)
    centres, sizes = rng.random((batch, boxes, 2)), rng.uniform(0.1, 0.4, (batch, boxes, 2))
    corners = np.float32(np.concatenate([centres + sizes, centres - sizes], 2))
    scores = np.float32(rng.integers(-20, 1000, (batch, classes, boxes)) / 1000)
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", "n", "iou", "floor"], ["y"])
    weights = {"n": ints(limit), "iou": floats(0.45), "floor": floats(floor)}
    inputs = {"boxes": corners, "scores": scores}
    return onnx_models.model([node], inputs, weights=weights), [corners, scores]
