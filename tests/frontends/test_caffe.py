"""Caffe models, against OpenCV's reader of the same two files."""

import numpy as np
import pytest
from support.caffe_nets import Net, Random
from support.onnx_models import normal
from support.references import WHOLE_MODEL, assert_match, onnx_runtime
from support.tuning import command

import tvm_ext
from tvm_ext import Error
from tvm_ext.frontends import importing
from tvm_ext.frontends.caffe.layers import CONVERTERS

HEADER = 'input: "data" input_shape { dim: 1 dim: 3 dim: 9 dim: 8 }'
X = normal(1, 3, 9, 8)


def opencv(path, outputs, **inputs):
    import cv2  # It starts threads, which the tests of other files need not have.

    net = cv2.dnn.readNetFromCaffe(str(path.with_suffix(".prototxt")), str(path))
    for name, array in inputs.items():
        net.setInput(array, name)
    return list(net.forward(outputs)) if outputs else [net.forward()]


def expected_of(seed, folder, x):
    twin = Random(seed, for_opencv=True)
    return opencv(twin.save(folder, "twin"), twin.outputs, data=x)


def translated(path, shapes=None):
    return importing.load(path, shapes).model.proto


def small(header=HEADER):
    net = Net(header)
    fields = "convolution_param { num_output: 4 kernel_size: 3 }"
    x = net.add("Convolution", "data", fields, net.weight(4, 3, 3, 3), net.weight(4))
    net.add("Softmax", net.add("ReLU", x, tops=[x]), tops=["prob"])
    return net


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.full) for n in range(3, 12))]
)
def test_random_nets(seed, tmp_path):
    net = Random(seed)
    path, x = net.save(tmp_path), normal(*net.input_shape)
    assert_match(tvm_ext.compile(path).run(x), expected_of(seed, tmp_path, x), WHOLE_MODEL)


def test_the_translations_of_many_more(tmp_path):
    """ONNX Runtime stands in for the compiler, which takes far longer."""
    seen = ""
    for seed in range(150):
        net = Random(seed)
        path, x, seen = net.save(tmp_path), normal(*net.input_shape), seen + net.text
        assert_match(onnx_runtime(translated(path), x), expected_of(seed, tmp_path, x), WHOLE_MODEL)
    assert [kind for kind in CONVERTERS if f'"{kind}"' not in seen] == ["LSTM"]


def test_translations_for_named_sizes_give_the_same(tmp_path):
    for seed in range(40):
        net = Random(seed)
        path, x = net.save(tmp_path), normal(*net.input_shape)
        named = [f"size{at}={size}" for at, size in enumerate(x.shape)]
        opened, fixed = translated(path, {"data": named}), translated(path)
        assert_match(onnx_runtime(opened, x), onnx_runtime(fixed, x))


def test_less_usual_fields(tmp_path):
    net, other = Net(HEADER + ' input: "other" input_shape { dim: 3 dim: 9 }'), normal(3, 9, seed=1)
    weight, slope, row = net.weight(72, 5), np.float32([0.3]), net.weight(8)
    net.add("Scale", ["data", "other"])
    net.add("Bias", "data", "bias_param { axis: -1 }", row)
    net.add("PReLU", "data", "prelu_param { channel_shared: true }", slope)
    net.add(
        "InnerProduct",
        "data",
        "inner_product_param { num_output: 5 axis: 2 transpose: true bias_term: false }",
        weight,
    )
    net.add("ELU", "data", "elu_param { alpha: 0.5 }")
    net.add("LRN", "data", "lrn_param { local_size: 1 k: 2 beta: 1 }")
    net.add("Pooling", "data", "pooling_param { kernel_size: 2 stride: 2 round_mode: FLOOR }")
    net.add("Permute", "data", "permute_param { order: 3 }")
    net.add("Flatten", "data", "flatten_param { axis: 0 end_axis: -2 }")
    expected = [
        X * other[..., None],
        X + row,
        np.where(X < 0, X * slope, X),
        X.reshape(1, 3, 72) @ weight,
    ]
    expected += [np.where(X < 0, np.expm1(X) / 2, X), X / (2 + X * X)]
    expected += [
        X[:, :, :8].reshape(1, 3, 4, 2, 4, 2).max((3, 5)),
        X.transpose(3, 0, 1, 2),
        X.reshape(27, 8),
    ]
    assert_match(tvm_ext.compile(net.save(tmp_path)).run(X, other), expected)


def test_an_lstm(tmp_path):
    """OpenCV's LSTM has Caffe's gates, but its own order of weights, and takes no marks."""
    x, marks = normal(7, 2, 5), np.ones((7, 2), "float32")
    marks[0] = marks[4] = 0
    header = 'input: "data" input_shape { dim: 7 dim: 2 dim: 5 }'
    ours, fields = (
        Net(header + ' input: "cont" input_shape { dim: 7 dim: 2 }'),
        "recurrent_param { num_output: 6 }",
    )
    of_input, bias, of_state = ours.weight(24, 5), ours.weight(24), ours.weight(24, 6)
    ours.add("LSTM", ["data", "cont"], fields, of_input, bias, of_state)
    theirs, zeros = Net('input: "data"'), np.zeros((2, 6), "float32")
    theirs.add("Power", theirs.add("LSTM", "data", "", of_state, of_input, bias, zeros, zeros))
    path = theirs.save(tmp_path, "theirs")
    expected = np.concatenate([opencv(path, None, data=part)[0] for part in (x[:4], x[4:])])
    assert_match(tvm_ext.compile(ours.save(tmp_path)).run(x, marks), [expected])


def test_an_lstm_with_static_data_goes_on_from_its_states(tmp_path):
    sizes = {"data": (4, 2, 5), "cont": (4, 2), "fixed": (2, 3), "h": (1, 2, 6), "c": (1, 2, 6)}
    net = Net(" ".join(f'input: "{x}" input_shape {{ dim: {list(sizes[x])} }}' for x in sizes))
    weights = [net.weight(24, 5), net.weight(24), net.weight(24, 3), net.weight(24, 6)]
    net.add(
        "LSTM",
        list(sizes),
        "recurrent_param { num_output: 6 expose_hidden: true }",
        *weights,
        tops=3,
    )
    inputs = x, _, fixed, h, c = [
        normal(*shape, seed=at) for at, shape in enumerate(sizes.values())
    ]
    inputs[1][:], outputs = 1, []
    for step in x:
        sums = step @ weights[0].T + weights[1] + fixed @ weights[2].T + h @ weights[3].T
        enter, stay, leave, _ = np.split(1 / (1 + np.exp(-sums)), 4, 2)
        c = stay * c + enter * np.tanh(sums[..., 18:])
        outputs.append(h := leave * np.tanh(c))
    assert_match(tvm_ext.compile(net.save(tmp_path)).run(*inputs), [np.concatenate(outputs), h, c])


def test_a_net_for_training_loses_its_data_and_its_losses(tmp_path, fresh_notices):
    net = small(
        """layer { name: "train" type: "Data" top: "data" top: "label" include { phase: TRAIN } }
        layer { name: "test" type: "Data" top: "data" top: "label" include: { phase: TEST }
                transform_param { scale: 0.5 } data_param { backend: LMDB } }"""
    )
    net.add("Power", "prob", "power_param { scale: 9 } exclude { phase: TEST }", tops=["prob"])
    net.add("TanH", "prob", 'include { stage: "other" }', tops=["prob"])
    net.add("Accuracy", ["prob", "label"])
    net.add("SoftmaxWithLoss", ["prob", "label"])
    path = net.save(tmp_path, "train_val")
    with pytest.warns(tvm_ext.Notice, match="transform_param of layer 'test'"):
        with pytest.raises(Error, match="'data' has no declared shape"):
            translated(path)
        found = translated(path, {"data": X.shape})
    assert_match(onnx_runtime(found, X), opencv(small().save(tmp_path), ["softmax2"], data=X))


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: f"# a net\n{text}".replace("\n", "\r").encode(),
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "comments": lambda text: text.replace("\n", ' # 卷积 { "\n').encode("gbk"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "other punctuation": lambda text: (
        text.replace('"', "'").replace("layer {", "layer: {").replace("4 k", "4, k").encode()
    ),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_prototxt_as_people_save_it(how, tmp_path):
    net = small()
    clean = translated(path := net.save(tmp_path))
    path.with_suffix(".prototxt").write_bytes(SAVED_AS[how](net.text))
    assert translated(path) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "num_output: 4",
            "num_output: 5",
            r"does not match .* needs weights of shape \[5, 3, 3, 3\], but has \[4,",
        ),
        (
            'name: "convolution0"',
            'name: "conv"',
            "does not match .* 'conv' needs weights .* missing",
        ),
        ("kernel_size: 3", "kernel_size: 3 bias_term: false", "does not match .* has no use for"),
        ('"Softmax"', '"PriorBox"', r"unsupported operators: PriorBox \('softmax2'\)"),
        (
            "kernel_size: 3",
            "kernel_size: 3 strid: 2",
            "layer 'convolution0' .* field strid is unknown",
        ),
        ("kernel_size: 3", "kernel_size: 3.5", "kernel_size is 3.5, which is no int"),
        (
            "kernel_size: 3",
            "kernel_size: 3 dilation: 9",
            r"does not fit an input of shape \[1, 3, 9, 8\]",
        ),
        ('bottom: "data"', 'bottom: "date"', "gives the blob 'date'"),
        ("kernel_size: 3 }", "kernel_size: 3", "is missing"),
        ('"data"', "“data”", "not a valid .prototxt: 1:8"),
        ("input:", "a {" * 5000 + "input:", "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_prototxt(old, new, message, tmp_path):
    net = small()
    net.text = net.text.replace(old, new)
    with pytest.raises(Error, match=message):
        tvm_ext.import_model(net.save(tmp_path))


def test_finding_the_other_file(tmp_path):
    weights = small().save(tmp_path)
    text, expected = weights.with_suffix(".prototxt"), translated(weights).graph.node
    assert translated(text).graph.node == expected
    text = text.rename(tmp_path / "deploy.prototxt")
    (tmp_path / "solver.prototxt").write_text('net: "train_val.prototxt"\nbase_lr: 0.01')
    assert translated(weights).graph.node == translated(text).graph.node == expected
    text = text.rename(tmp_path / "other.prototxt")
    with pytest.raises(
        Error, match=r"several: other\.prototxt, solver\.prototxt\.\nName it with --proto"
    ):
        tvm_ext.import_model(weights)
    with pytest.raises(Error, match="describes a solver"):
        tvm_ext.import_model(weights, prototxt=tmp_path / "solver.prototxt")
    tvm_ext.import_model(weights, prototxt=text)
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(Error, match="truncated or damaged"):
        tvm_ext.import_model(text)


@pytest.mark.parametrize("seed", [3, 4])
def test_check_compares_with_opencv(seed, tmp_path, capsys):
    status, printed, _ = command(capsys, "check", Random(seed, for_opencv=True).save(tmp_path))
    assert status == 0 and "OpenCV" in printed


def test_check_names_the_layer_that_differs(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Softmax", CONVERTERS["TanH"])
    report = tvm_ext.check(small().save(tmp_path))
    assert not report.ok and "Tanh node 'softmax2" in str(report)


def test_named_sizes(tmp_path):
    net, shapes = Net(HEADER), {"data": ("n", 3, "h", "w")}
    window = "convolution_param { num_output: 4 kernel_size: 4 stride: 2 pad: %d }"
    x = net.add("Convolution", "data", window % 1, net.weight(4, 3, 4, 4), net.weight(4))
    x = net.add("Pooling", x, "pooling_param { kernel_size: 3 stride: 2 pad: 1 }")
    large = net.add("Deconvolution", x, window % 0, net.weight(4, 4, 4, 4), net.weight(4))
    net.add("Flatten", net.add("Crop", [large, x], "crop_param { offset: 1 }"), tops=["flat"])
    net.add("Slice", x, "slice_param { axis: 3 slice_point: 1 }", tops=["left", "right"])
    x = net.add("Pooling", x, "pooling_param { pool: AVE global_pooling: true }")
    fields = "inner_product_param { num_output: 5 }"
    net.add("InnerProduct", x, fields, net.weight(5, 4), net.weight(5), tops=["scores"])
    path = net.save(tmp_path)
    model = tvm_ext.compile(path, shapes=shapes)
    for x in (X, normal(2, 3, 23, 14)):
        expected = onnx_runtime(translated(path, {"data": x.shape}), x)
        assert_match(model.run(x), expected)
    assert tvm_ext.check(path, shapes=shapes).ok
