"""The built-in models, quantized by the tools that people use."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from tvm_ext import zoo

SHAPE = (1, 3, 224, 224)


def samples() -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((3, *SHAPE), "float32"))


class _Reader:
    def __init__(self) -> None:
        self._left = iter(samples())

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"x": x} for x in self._left), None)


def folded(name: str, path: Path) -> onnx.ModelProto:
    """A built-in model whose batch norms are folded into its convolutions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(zoo.build(name).SerializeToString(), options)
    return onnx.load(path)


def qdq(name: str, path: Path, reduce_range: bool = False) -> None:
    """Per channel, with uint8 activations."""
    from onnxruntime import quantization  # It imports PyTorch, which takes seconds.

    quantization.quantize_static(
        folded(name, path),
        path,
        _Reader(),
        per_channel=True,
        reduce_range=reduce_range,
        activation_type=quantization.QuantType.QUInt8,
    )


def nodes(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, dict, list[np.ndarray]]]:
    """Each node, its attributes, and those of its inputs that are constants."""
    known = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    for node in model.graph.node:
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        yield node, attributes, [known[name] for name in node.input if name in known]


def tflite_mobilenet(path: Path) -> None:
    """MobileNetV2 in full int8, through TensorFlow's converter. It pads as Keras's does."""
    import tensorflow as tf

    model = folded("mobilenetv2", path)

    def convolution(x: tf.Tensor, attributes: dict, weight: np.ndarray, bias: np.ndarray):
        strides = [1, *attributes.get("strides", (1, 1)), 1]
        if attributes.get("group", 1) > 1:
            return tf.nn.depthwise_conv2d(x, weight.transpose(2, 3, 0, 1), strides, "SAME") + bias
        return tf.nn.conv2d(x, weight.transpose(2, 3, 1, 0), strides, "SAME") + bias

    layers = {
        "Conv": convolution,
        "Clip": lambda x, *_: tf.nn.relu6(x),
        "Add": lambda x, y, _: x + y,
        "GlobalAveragePool": lambda x, _: tf.reduce_mean(x, [1, 2]),
        "Flatten": lambda x, _: x,
        "Gemm": lambda x, _, weight, bias: x @ weight.T + bias,
    }

    @tf.function(input_signature=[tf.TensorSpec([1, 224, 224, 3])], autograph=False)
    def network(x: tf.Tensor) -> tf.Tensor:
        values = {"x": x}
        for node, attributes, constants in nodes(model):
            given = (values[name] for name in node.input if name in values)
            values[node.output[0]] = layers[node.op_type](*given, attributes, *constants)
        return values[model.graph.output[0].name]

    converter = tf.lite.TFLiteConverter.from_concrete_functions([network.get_concrete_function()])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x.transpose(0, 2, 3, 1)] for x in samples())
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
