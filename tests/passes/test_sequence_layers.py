"""What exporters write for attention, norms, GELUs and recurrent layers takes the fast path."""

import cProfile
import math
import pstats

import numpy as np
import pytest
from support import graphs, relative_error
from support.boards import emulated_board
from support.graphs import implementations, module
from support.tuning import command
from tvm import relax

import tvm_ext
from tvm_ext import api, cli
from tvm_ext.codegen import call_list

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def tensor(*shape, seed=0):
    return torch.tensor(graphs.random(*shape, seed=seed))


def checked(function, *inputs, target="host", through=None):
    """The compiled model, which has given PyTorch's outputs and its NaNs."""
    source = Calls(function).eval()
    expected = torch.utils._pytree.tree_leaves(source(*inputs))
    if through:
        torch.onnx.export(source, inputs, through, dynamo=False, opset_version=14)
    model = tvm_ext.compile(through or source, target, example_inputs=None if through else inputs)
    for out, ref in zip(model.run(*(x.numpy() for x in inputs)), expected, strict=True):
        ref = ref.detach().numpy()
        assert np.array_equal(np.isnan(out), np.isnan(ref))
        assert relative_error(np.nan_to_num(out), np.nan_to_num(ref)) < 1e-5
    return model


def ops(model):
    return [layer.workload.op for layer in model.layers if layer.workload]


Q, K, V = tensor(2, 4, 19, 6), tensor(2, 4, 23, 6, seed=1), tensor(2, 4, 23, 5, seed=2)
VISIBLE = tensor(2, 1, 19, 23) > 0
VISIBLE[1, 0, 3] = False
ADDED = torch.where(VISIBLE, tensor(2, 1, 19, 23, seed=3), -math.inf)
sdpa = F.scaled_dot_product_attention


def spelt(q, k, v, mask=lambda scores: scores, weights=lambda each: each, axis=-1):
    return weights(mask(q @ k.transpose(-1, -2) / 2.5).softmax(axis)) @ v


def split_heads(x):
    q, k, v = x.reshape(2, 19, 3, 4, 6).permute(2, 0, 3, 1, 4).unbind(0)
    return sdpa(q, k, v).transpose(1, 2).reshape(2, 19, 24)


ATTENTIONS = {
    "plain": (lambda *x: sdpa(*x, scale=3.0), Q, K, V),
    "causal": (lambda *x: sdpa(*x, is_causal=True), Q, K, V),
    "grouped heads": (lambda *x: sdpa(*x, enable_gqa=True), Q, K[:, :2], V[:, :2]),
    "an empty row is zero": (sdpa, Q, K, V, VISIBLE),
    "added": (sdpa, Q, K, V, ADDED),
    "an empty row is NaN": (lambda *x: spelt(*x[:3], lambda s: s + x[3]), Q, K, V, ADDED),
    "an empty row is even": (
        lambda *x: spelt(*x[:3], lambda s: s.masked_fill(~x[3], -1e9)),
        *(Q, K, V, VISIBLE),
    ),
    "NaNs are zeroed": (
        lambda *x: spelt(*x[:3], lambda s: s + x[3], lambda w: torch.where(w.isnan(), 0, w)),
        *(Q.index_fill(2, torch.tensor(5), math.nan), K, V, ADDED),
    ),
    "a NaN stays in its row": (spelt, Q.index_fill(2, torch.tensor(5), math.nan), K, V),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_layer(name):
    assert ops(checked(*ATTENTIONS[name])) == ["attention"]


@pytest.mark.parametrize("exported", [False, True])
def test_head_splits_are_not_copied(exported, tmp_path):
    model = checked(split_heads, tensor(2, 19, 72), through=exported and tmp_path / "a.onnx")
    assert implementations(model) == ["attention.streaming"]


NEARLY = {
    "another axis": lambda *x: spelt(*x, axis=-2),
    "capped scores": lambda *x: spelt(*x, torch.tanh),
    "squared weights": lambda *x: spelt(*x, weights=torch.square),
    "thresholded weights": lambda *x: spelt(*x, weights=lambda w: torch.where(w < 0.1, 0, w)),
    "weights that are read": lambda q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w),
    "scores that are read": lambda q, k, v: ((s := q @ k.mT).softmax(-1) @ v, s),
    "transposed weights": lambda q, k, v: (k @ k.mT * 0.3).softmax(-1).mT @ v + q.sum(),
}


@pytest.mark.parametrize("name", NEARLY)
def test_what_is_nearly_attention_is_left_alone(name):
    assert ops(checked(NEARLY[name], Q, K, V)) == ["matmul", "softmax", "matmul"]


def test_a_pinned_softmax_stays_a_layer():
    with tvm_ext.pin("softmax_0", "softmax.columns"):
        assert "softmax.columns" in implementations(checked(spelt, Q, K, V))


def test_a_long_sequence_needs_no_quadratic_buffer():
    hidden = relax.const(np.where(np.tri(4096), 0, -np.inf).astype("float32"))

    def body(x):
        scores = relax.op.matmul(x, relax.op.permute_dims(x, [0, 2, 1])) + hidden
        return relax.op.matmul(relax.op.nn.softmax(scores), x)

    scheduled = api.schedule(module(body, x=(2, 4096, 16)), tvm_ext.target("host"))
    listed = call_list.of(scheduled.module, [])
    assert listed.arena_bytes + listed.weight_bytes <= 2 * (2 * 4096 * 16 * 4)


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 1, 7, 9), (2, 9, 21)), ((9,), (2, 9, 5)), ((2, 40, 33), (33,)), ((7, 9), (2, 9, 1))],
)
def test_products_broadcast(left, right):
    def body(x, y):
        return relax.op.nn.relu(relax.op.matmul(x * graphs.number(3), y))

    model = graphs.compile_checked(module(body, x=left, y=right))
    assert ops(model)[0] == "matmul" and "generic" not in implementations(model)


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt()


def as_keras_2(x):
    mean = x.mean(-1, keepdim=True)
    factor = ((x - mean).square().mean(-1, keepdim=True) + 1e-3).rsqrt() * SCALE
    return x * factor + (SCALE.flip(0) - mean * factor)


def as_flax(x):
    mean = x.mean(-1, keepdim=True)
    variance = ((x * x).mean(-1, keepdim=True) - mean * mean).clamp(min=0)
    return (x - mean) * ((variance + 1e-6).rsqrt() * SCALE)


SCALE = tensor(21)
NORMS = {
    "layer": lambda x: F.layer_norm(x, [21], SCALE, -SCALE),
    "two axes": lambda x: F.layer_norm(x, [5, 21]),
    "spelt out": lambda x: layer_norm(x) * SCALE + SCALE,
    "rms": lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * SCALE,
    "Keras 2": as_keras_2,
    "Flax": as_flax,
    "of a sum": lambda x: F.layer_norm(x + tensor(2, 6, 5, 21, seed=1), [21], SCALE),
    "group": lambda x: F.group_norm(x, 3),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_layer(name):
    assert implementations(checked(NORMS[name], tensor(2, 6, 5, 21) + 3)) == ["norm.rows"]


def test_what_is_nearly_a_norm_is_left_alone():
    def other_axis(x):
        return x * (x.square().mean(-2, keepdim=True) + 1e-3).rsqrt()

    def other_tensor(x):
        return (x + 1) * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt()

    def other_count(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) * 1.001 + 1e-3).sqrt()

    def two_epsilons(x):
        return x / ((x.square().mean(-1, keepdim=True) + 1e-12).sqrt() + 1e-10)

    nearly = (other_axis, other_tensor, other_count, two_epsilons)
    assert ops(checked(lambda x: [each(x) for each in nearly], tensor(3, 9, 9))) == []


def test_a_norm_that_is_spelt_out_across_channels():
    def norm(x):
        centred = x - x.mean(1, keepdim=True)
        spread = (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
        return SCALE[:, None, None] * (centred / spread)

    model = checked(nn.Sequential(nn.Conv2d(3, 21, 3), Calls(norm)), tensor(2, 3, 23, 23))
    assert ops(model) == ["conv2d", "norm"] and graphs.steps(model.layers[1]) == ["scale"]


def test_a_channels_last_norm_after_a_convolution_needs_no_copy():
    conv, norm, linear = nn.Conv2d(3, 21, 3), nn.LayerNorm(21), nn.Linear(21, 8)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    network = nn.Sequential(conv, Calls(lambda x: x.permute(0, 2, 3, 1)), norm, linear)
    found = implementations(checked(network, tensor(2, 3, 7, 9)))
    assert found == ["conv2d.first_layer", "norm.rows", "dense.packed"]


def cubic(x, weight=0.044715):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + weight * x**3)).tanh())


@pytest.mark.parametrize(
    ("function", "step"),
    [
        (F.gelu, "gelu"),
        (lambda x: x * (1 + (x / math.sqrt(2)).erf()) * 0.5, "gelu"),
        (lambda x: x * 0.5 * (1 + (x * math.sqrt(0.5)).erf()), "gelu"),
        (cubic, "gelu_tanh"),
        (lambda x: cubic(x, 0.05), "bias"),
        (lambda x: x * (1 + x.erf()) * 0.5, "bias"),
    ],
)
def test_gelus_are_steps(function, step):
    model = checked(nn.Sequential(nn.Linear(9, 20), Calls(function)), tensor(7, 9) * 4)
    assert graphs.steps(model.layers[0])[-1] == step


RECURRENT = {
    "lstm": lambda: nn.LSTM(7, 13, 2, bidirectional=True, batch_first=True),
    "gru": lambda: nn.GRU(7, 19, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(7, 33, 4, bias=False),
    "relu": lambda: nn.RNN(7, 8, 2, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("cell", RECURRENT)
def test_recurrent_layers_with_their_states(cell, exported, tmp_path):
    layers = RECURRENT[cell]()
    states = [tensor(4, 5, layers.hidden_size, seed=seed) for seed in range(1 + (cell == "lstm"))]

    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, x, *states):
            return self.layers(x, states if cell == "lstm" else states[0])

    model = checked(Streaming(), tensor(5, 5, 7), *states, through=exported and tmp_path / "a.onnx")
    assert ops(model).count("recurrent") == 4


def test_an_lstm_with_a_projection_is_right_and_not_unrolled():
    assert len(checked(nn.LSTM(7, 13, proj_size=4), tensor(50, 2, 7)).layers) < 10


def test_the_code_does_not_grow_with_the_steps():
    def text(steps):
        mod = tvm_ext.import_model(nn.LSTM(7, 16).eval(), example_inputs=(tensor(steps, 1, 7),))
        return len(api.schedule(mod, tvm_ext.target("avx2")).module.script().splitlines())

    assert text(1200) <= text(12) * 1.2


@pytest.mark.parametrize("exported", [False, True])
def test_pytorch_does_not_trace_every_step(exported):
    """Each step would add calls of Python functions."""

    def calls(steps):
        model, x = nn.GRU(7, 16, batch_first=True).eval(), (tensor(2, steps, 7),)
        program = torch.export.export(model, x) if exported else None
        with cProfile.Profile() as profile:
            tvm_ext.import_model(program or model, example_inputs=None if exported else x)
        return pstats.Stats(profile).total_calls

    calls(3)  # The first one also imports modules.
    assert calls(10) * 1.2 > calls(200)


def test_on_arm():
    network = nn.Sequential(
        nn.TransformerEncoderLayer(24, 2, 40, activation="gelu"),
        nn.GRU(24, 11),
        Calls(lambda x: x[0] @ x[0].mT),
    ).eval()
    x = tensor(13, 9, 24)
    with emulated_board() as board, board.connect() as session:
        model = tvm_ext.compile(network, board.target, example_inputs=(x,))
        (out,) = session.load(model).run(x.numpy())
    assert {"attention", "matmul", "norm", "recurrent"} <= set(ops(model))
    assert relative_error(out, network(x).detach().numpy()) < 1e-5


@pytest.mark.parametrize(
    "fields",
    [
        "attention heads=2 queries=16 keys=9 depth=4 value_depth=4",
        "recurrent steps=3 batch=1 hidden=9",
        "matmul shape=2x5x9 depth=7",
        "norm shape=5x33 summed=true",
        "gated_conv2d shape=1x9x4x5 out_channels=7 kernel=1x1",
    ],
)
def test_bench_takes_them(fields, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["bench", *fields.split(), "--rounds", "1"])
    printed = capsys.readouterr().out
    assert f"{fields.split()[0]}." in printed and "failed" not in printed


def test_tune_takes_them(tmp_path, capsys):
    network = nn.Sequential(
        nn.TransformerEncoderLayer(24, 2, 24, batch_first=True),
        nn.GRU(24, 24),
        Calls(lambda x: x[0] @ x[0].mT),
    ).eval()
    path, log, x = tmp_path / "net.pt2", tmp_path / "log.jsonl", tensor(2, 17, 24)
    torch.export.save(torch.export.export(network, (x,)), path)
    assert command(capsys, "tune", path, "-o", log, "--trials", 24)[0] == 0
    model = tvm_ext.compile(path, records=log)
    tuned = {each.workload.op for each in model.layers if "record" in each.reason}
    assert {"attention", "matmul", "norm", "recurrent"} <= tuned
    assert relative_error(model.run(x.numpy())[0], network(x).detach().numpy()) < 1e-5
