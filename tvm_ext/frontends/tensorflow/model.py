"""Settles a TensorFlow model's input shapes, and has TensorFlow's converter turn it into TFLite."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tflite

from tvm_ext.frontends.importing import Imported
from tvm_ext.frontends.reading import Reading
from tvm_ext.frontends.shapes import Shapes, resolve_open, written
from tvm_ext.frontends.tensorflow import graphs, lists, sources
from tvm_ext.frontends.tensorflow.graphs import Function
from tvm_ext.frontends.tensorflow.library import (
    Concrete,
    GraphDef,
    frozen,
    keras,
    quietly,
    tf,
)
from tvm_ext.frontends.tflite import model as tflite_model
from tvm_ext.frontends.tflite.ops.operator import inputs_of, tensor_name
from tvm_ext.support.errors import Error, gist
from tvm_ext.support.sizes import Size


@dataclass(frozen=True)
class Converted:
    """The model in TFLite, its own names, and the function by which TensorFlow runs it."""

    flatbuffer: tflite.Model
    input_names: Sequence[str]
    output_names: Sequence[str]
    traced: Concrete

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [each.numpy() for each in self.traced(*map(tf.constant, inputs))]


def load(
    model: object, kind: str, shapes: Shapes, examples: object, reading: Reading
) -> tuple[Converted, Shapes]:
    """`kind` is what `formats.detect` says of a path. Named sizes are handed on, for TFLite."""
    with quietly():
        function = _function(model, kind, shapes, examples, reading)
        settled, rules = resolve_open(function.declared, shapes)
        specs = [sources.spec(settled[name], x.dtype) for name, x in function.inputs.items()]
        try:
            # Unlike tf.function, it adds no order among nodes, which would break the old loops.
            traced = tf.compat.v1.wrap_function(function.call, specs)
        except Exception as error:  # The model's own code runs here.
            raise Error(
                f"TensorFlow cannot build the model for these inputs: {_reason(error)}",
                "Check the input shapes, and that the model runs in TensorFlow.",
            ) from error
        flatbuffer = _flatbuffer(traced, list(settled.values()))
    converted = Converted(flatbuffer, list(settled), function.output_names, traced)
    return converted, written(settled, rules)


def convert(model: Converted, shapes: Shapes) -> Imported:
    graph = model.flatbuffer.Subgraphs(0)
    ports = zip(model.input_names, inputs_of(graph), strict=True)
    named = {tensor_name(graph, index): shapes[name] for name, index in ports if shapes}
    module, inputs, outputs, _ = tflite_model.convert(model.flatbuffer, named)
    assert (len(inputs), len(outputs)) == (len(model.input_names), len(model.output_names))
    return Imported(module, model.input_names, model.output_names)


def _function(
    model: object, kind: str, shapes: Shapes, examples: object, reading: Reading
) -> Function:
    if isinstance(model, Path):
        if kind == "graphdef":
            return graphs.function(graphs.read(model), shapes, reading)
        if kind == "saved_model":
            return sources.saved_model(model, reading)
        model = sources.keras_file(model)
    if isinstance(model, keras.Model):
        return sources.keras_model(model, shapes, reading)
    if isinstance(model, GraphDef):
        return graphs.function(model, shapes, reading)
    if isinstance(model, Concrete):
        return sources.concrete(model, reading)
    if isinstance(model, tf.types.experimental.PolymorphicFunction):
        return sources.traced(model, shapes, examples, reading)
    raise Error(
        f"Cannot import a {type(model).__name__} as a model.",
        "Give a Keras model or a tf.function.",
    )


def _flatbuffer(traced: Concrete, shapes: Sequence[Sequence[Size]]) -> tflite.Model:
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [lists.settled(frozen(traced), shapes)]
    )
    # What TFLite lacks keeps its name, by which our importer refuses it.
    converter.allow_custom_ops = True
    try:
        return tflite.Model.GetRootAs(converter.convert())
    except Exception as error:  # Its own class is not public.
        raise Error(
            f"TensorFlow cannot convert the model: {_reason(error)}",
            "Cut it before that node with --output-names (in Python, output_names=).",
        ) from error


def _reason(error: Exception) -> str:
    """TensorFlow's messages hold stack traces and IR, around a line that says what is wrong."""
    found = re.search(
        r"(?:error|Error): (?:loc\(.*?\): )?(.+)|(Dimensions? .+|Input \d+ .+)", str(error)
    )
    return (found[1] or found[2])[:300] if found else gist(error)
