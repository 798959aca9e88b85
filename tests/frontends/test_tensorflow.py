"""TensorFlow and Keras models in each of their forms, against TensorFlow."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.onnx_models import normal, single
from support.references import WHOLE_MODEL, assert_match
from support.tuning import command

import tvm_ext
from tvm_ext import Error

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
FORMS = ["live", "keras", "h5", "saved_model", "pb"]


@pytest.fixture(scope="module", autouse=True)
def _tensorflow():
    """Not at collection, which every run pays for."""
    global tf, keras, layers
    import keras
    import tensorflow as tf
    from keras import layers


def seeded(model):
    """Biases and statistics start as constants, which would hide their faults."""
    rng = np.random.default_rng(0)
    for each in model.weights:
        if any(word in each.name for word in ("bias", "beta", "gamma", "moving")):
            each.assign(each + rng.uniform(-0.1, 0.1, each.shape).astype("float32"))
    return model


def built(shape, body, dtype="float32"):
    keras.utils.set_random_seed(0)
    x = keras.Input(shape, name="x", dtype=dtype)
    return seeded(keras.Model(x, body(x)))


def saved(model, form, folder):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    path = folder / f"net.{form}"
    if form == "saved_model":
        model.export(str(path), verbose=False)
    elif form == "pb":
        spec = tf.TensorSpec(model.input.shape, model.input.dtype, "x")
        traced = tf.function(lambda x: model(x, training=False)).get_concrete_function(spec)
        graph = convert_variables_to_constants_v2(traced).graph.as_graph_def()
        path.write_bytes(graph.SerializeToString())
    elif form != "live":
        model.save(path)
    return model if form == "live" else path


def checked(model, x, source=None):
    compiled = tvm_ext.compile(source or model, shapes={"x": x.shape})
    expected = [each.numpy() for each in tf.nest.flatten(model(x, training=False))]
    assert_match(compiled.run(x=x), expected, WHOLE_MODEL)
    return compiled


def ops(compiled):
    return [layer.workload.op for layer in compiled.layers if layer.workload]


def names(compiled):
    return [
        [port.name for port in side]
        for side in (compiled.signature.inputs, compiled.signature.outputs)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_an_lstm_classifier(form, tmp_path):
    def body(x):
        x = layers.Bidirectional(layers.LSTM(9, return_sequences=True))(layers.Embedding(50, 7)(x))
        return layers.Dense(3, "softmax")(layers.Dropout(0.5)(layers.LSTM(12)(x)))

    model, x = built((11,), body, "int32"), np.arange(22, dtype="int32").reshape(2, 11)
    assert ops(checked(model, x, saved(model, form, tmp_path))).count("recurrent") == 3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNetB0"])
def test_keras_applications(name, form, tmp_path):
    def body(x):
        return getattr(keras.applications, name)(
            weights=None, input_tensor=x, classifier_activation=None
        ).output

    model, x = built((96, 96, 3), body), normal(1, 96, 96, 3) * 60 + 120
    # With their initial statistics, these networks forget their input.
    for each in model.layers:
        each.momentum = 0
    model(normal(4, 96, 96, 3, seed=1) * 60 + 120, training=True)
    compiled = checked(model, x, saved(model, form, tmp_path))
    assert (compiled.run(x)[0] - compiled.run(x[:, ::-1])[0]).std() > 0.01
    assert sum(not layer.workload for layer in compiled.layers) <= 4


RECURRENT = {
    "gru": (lambda x: layers.GRU(6, return_sequences=True, go_backwards=True)(x), 1),
    "rnn": (
        lambda x: layers.SimpleRNN(5, "relu")(layers.SimpleRNN(6, return_sequences=True)(x)),
        2,
    ),
    "states": (
        lambda x: layers.LSTM(4, return_state=True, use_bias=False)(x, [x[:, 0], x[:, 1]]),
        1,
    ),
    "reset first": (lambda x: layers.GRU(6, reset_after=False, return_sequences=True)(x), 0),
    "other gates": (lambda x: layers.LSTM(6, recurrent_activation="hard_sigmoid")(x), 0),
    "masked": (lambda x: layers.LSTM(6, return_sequences=True)(layers.Masking()(x)), 0),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_are_kernels_or_else_unrolled(name, batch):
    (body, kernels), x = RECURRENT[name], normal(batch, 5, 4)
    x[0, 3:] = 0
    assert ops(checked(built((5, 4), body), x)).count("recurrent") == kernels


def test_a_transformer_has_no_generic_kernel():
    def body(x):
        x = layers.LayerNormalization()(
            x + layers.MultiHeadAttention(3, 8)(x, x, use_causal_mask=True)
        )
        return layers.Dense(12)(layers.Dense(20, "gelu")(x))

    compiled = checked(built((16, 12), body), normal(2, 16, 12))
    assert {"attention", "norm"} <= set(ops(compiled)) and all(x.workload for x in compiled.layers)


@pytest.mark.parametrize("form", ["live", "keras", "saved_model"])
def test_inputs_and_outputs_keep_their_names(form, tmp_path):
    inputs = {name: keras.Input((size,), name=name) for name, size in (("z", 3), ("a", 4))}
    inner = layers.Dense(5, name="inner")(layers.Concatenate()(list(inputs.values())))
    model = keras.Model(inputs, {"second": layers.ReLU()(inner), "first": inner * 2})
    given, source = {"z": normal(1, 3), "a": normal(1, 4)}, saved(model, form, tmp_path)
    with pytest.warns(tvm_ext.Notice, match="batch size"):
        compiled = tvm_ext.compile(source)
    assert list(map(sorted, names(compiled))) == [["a", "z"], ["first", "second"]]
    assert_match(compiled.run(**given), [model(given)[name].numpy() for name in names(compiled)[1]])
    name, shapes = "first" if form == "saved_model" else "inner", {"z": (1, 3), "a": (1, 4)}
    part = tvm_ext.compile(source, shapes=shapes, output_names=[name])
    assert_match(part.run(**given), [model(given)["first"].numpy() / (1 + (name == "inner"))])


def test_sequential_and_subclassed_models(tmp_path):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3)

        def call(self, x):
            return self.dense(x) * x[:, :3]

    checked(Own(), normal(2, 4))
    stack = keras.Sequential([keras.Input((None, 4), name="x"), layers.Conv1D(3, 2, name="last")])
    source = saved(stack, "h5", tmp_path).rename(tmp_path / "NET.H5")
    assert names(checked(stack, normal(2, 9, 4), source)) == [["x"], ["last"]]


def test_functions_and_signatures(tmp_path):
    holder, x = tf.Module(), normal(2, 3)
    holder.weight = tf.Variable(normal(3, 3))
    spec = [tf.TensorSpec((2, 3), name="x")]
    times = tf.function(lambda x: {"y": x @ holder.weight})
    expected = [x @ holder.weight.numpy()]
    for options in ({"shapes": {"x": x.shape}}, {"example_inputs": x}):
        compiled = tvm_ext.compile(times, **options)
        assert names(compiled) == [["x"], ["y"]]
        assert_match(compiled.run(x), expected)
    with pytest.raises(Error, match="needs an input_signature"):
        tvm_ext.compile(times)
    signatures = {
        "times": times.get_concrete_function(*spec),
        "minus": tf.function(lambda x: -x, spec),
    }
    tf.saved_model.save(holder, str(tmp_path), signatures)
    assert_match(tvm_ext.compile(tmp_path, signature="times").run(x), expected)
    with pytest.raises(Error, match=r"no signature 'serving_default'\.\n.*--signature.*minus"):
        tvm_ext.compile(tmp_path)


def graph_file(folder, body, name="net.pb"):
    with tf.Graph().as_default() as graph:
        body(tf.compat.v1)
    tf.io.write_graph(graph, str(folder), name, as_text=name.endswith("txt"))
    return folder / name


@pytest.mark.parametrize("name", ["net.pb", "net.pbtxt"])
def test_what_only_training_needs_falls_away(name, tmp_path):
    def body(v1):
        x, training = (
            v1.placeholder("float32", (2, 3), "x"),
            v1.placeholder("bool", None, "phase_train"),
        )
        with v1.control_dependencies([v1.assert_less(x, 1e9)]):
            x = v1.nn.dropout(
                v1.check_numerics(x, ""), keep_prob=v1.placeholder("float32", None, "keep_prob")
            )
        off, on = tf.raw_ops.Switch(data=x, pred=training)
        x = tf.raw_ops.Merge(inputs=[v1.stop_gradient(off), on + v1.random_normal((2, 3))])[0]
        v1.summary.scalar("mean", v1.reduce_mean(x))
        v1.multiply(x, v1.placeholder_with_default(2.0, (), "gain"), "y")

    with pytest.warns(tvm_ext.Notice, match="as it is at inference"):
        compiled = tvm_ext.compile(graph_file(tmp_path, body, name))
    assert names(compiled) == [["x"], ["y"]]
    assert_match(compiled.run(normal(2, 3)), [normal(2, 3) * 2])


def test_a_graph_is_cut_at_both_ends(tmp_path):
    def body(v1):
        image = v1.cast(
            v1.image.decode_jpeg(v1.placeholder("string", (), "file")), "float32", "image"
        )
        v1.linalg.det(v1.split(v1.tanh(image), 2, name="halves")[1], "last")

    path, x = graph_file(tmp_path, body), normal(4, 3, 3)
    with pytest.raises(Error, match="'file' holds strings"):
        tvm_ext.compile(path)
    with pytest.raises(Error, match="unsupported operators: MatrixDeterminant"):
        tvm_ext.compile(path, shapes={"image": x.shape})
    compiled = tvm_ext.compile(path, shapes={"image:0": x.shape}, output_names=["halves:1", "Tanh"])
    assert names(compiled) == [["image:0"], ["halves:1", "Tanh"]]
    assert_match(compiled.run(x), [np.tanh(x[2:]), np.tanh(x)])


def test_graphs_that_are_refused(tmp_path):
    def x(v1):
        return v1.placeholder("float32", (2, 3), "x")

    def trained(v1):
        v1.train.GradientDescentOptimizer(0.1).minimize(x(v1) * v1.Variable(1.0))

    for body, message in (
        (lambda v1: x(v1) * v1.Variable(1.0), "not frozen: the variable"),
        (trained, r"outputs are not clear(.|\n)*--output-names"),
        (lambda v1: v1.py_func(abs, [x(v1)], "float32"), "would run code"),
    ):
        with pytest.raises(Error, match=message):
            tvm_ext.import_model(graph_file(tmp_path, body))
    path = graph_file(tmp_path, lambda v1: x(v1) @ normal(3, 4))
    with pytest.raises(
        Error, match="cannot build the model for these inputs: Dimensions must be equal"
    ):
        tvm_ext.import_model(path, {"x": (2, 5)})
    with pytest.raises(Error, match="no input named 'y'"):
        tvm_ext.import_model(path, {"y": (2, 3)})
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(Error, match="truncated or damaged"):
        tvm_ext.import_model(path)
    onnx.save(single("Relu", [3]), path)
    with pytest.warns(tvm_ext.Notice, match="but an ONNX model"):
        tvm_ext.import_model(path)


@pytest.mark.parametrize("form", ["keras", "h5"])
def test_keras_files_that_are_refused(form, tmp_path):
    model = built((3,), layers.Lambda(lambda x: x * 2))
    with pytest.raises(Error, match="has a Lambda layer, which is never loaded"):
        tvm_ext.import_model(path := saved(model, form, tmp_path))
    checked(model, normal(1, 3))
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(Error, match="truncated or damaged"):
        tvm_ext.import_model(path)
    built((3,), layers.Dense(2)).save_weights(tmp_path / "net.weights.h5")
    with pytest.raises(Error, match="holds weights, but no model"):
        tvm_ext.import_model(tmp_path / "net.weights.h5")


def test_the_commands(tmp_path, capsys):
    path = saved(built((9, 8, 3), layers.Conv2D(4, 3, activation="relu")), "saved_model", tmp_path)
    for name, *others in (
        ["check"],
        ["compile", "-o", tmp_path / "net.so"],
        ["tune", "-o", tmp_path / "log.jsonl", "--trials", 2],
        ["bench", "--rounds", 1],
    ):
        status, printed, errors = command(capsys, name, path, "--signature", "serve", *others)
        assert status == 0 and "failed" not in printed, (name, errors)
        assert name != "check" or "TensorFlow" in printed


@pytest.mark.parametrize("first", ["tensorflow", "tvm"])
def test_either_may_be_imported_first(first):
    script = f"""import {first}, tvm_ext, tvm, tensorflow as tf, numpy as np
x = np.ones((2, 3), "float32")
print(tvm_ext.compile(tf.function(lambda x: x + 1), example_inputs=x).run(x)[0].sum())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "12.0\n"


@pytest.mark.parametrize("form", ["live", "saved_model", "pb"])
def test_named_sizes(form, tmp_path):
    def body(x):
        small = layers.BatchNormalization()(layers.Conv2D(8, 3, 2, "same", activation="relu")(x))
        small = layers.SeparableConv2D(8, 3, padding="same")(layers.MaxPooling2D()(small))
        large = layers.Conv2DTranspose(4, 3, 2, "same")(layers.UpSampling2D(2)(small))
        scores = layers.Dense(3)(layers.GlobalAveragePooling2D()(small))
        return layers.Dense(2)(large) * keras.ops.mean(scores)

    model = built((None, None, 3), body)
    compiled = tvm_ext.compile(saved(model, form, tmp_path), shapes={"x": ("n", "h=32", "w", 3)})
    assert ops(compiled)[:2] == ["conv2d", "pool2d"]
    for x in (normal(1, 32, 20, 3), normal(2, 7, 45, 3)):
        assert_match(compiled.run(x), [model(x).numpy()], WHOLE_MODEL)


@pytest.mark.parametrize("shape", [(2, "t", 4), ("n", 5, 4), ("n", "t", 4)])
def test_recurrent_layers_at_named_sizes(shape):
    def body(x):
        return layers.GRU(5)(layers.Bidirectional(layers.LSTM(6, return_sequences=True))(x))

    model = built((None, 4), body)
    compiled = tvm_ext.compile(model, shapes={"x": shape})
    assert ops(compiled).count("recurrent") == 3
    for values in ({"n": 1, "t": 1}, {"n": 3, "t": 17}):
        x = normal(*(values.get(size, size) for size in shape))
        assert_match(compiled.run(x), [model(x).numpy()], WHOLE_MODEL)
