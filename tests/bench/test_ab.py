"""A/B of operators and layers, and the forms of its results."""

import csv
import io
import json
import math
from html.parser import HTMLParser

import pytest
from support import boards, graphs, tuning
from support.tuning import command
from tvm import te

import tvm_ext
from tvm_ext.bench import operators, page, ratios, sheet
from tvm_ext.bench.sheet import Match, Row, Sheet
from tvm_ext.workloads import Conv2D, Step


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bench(capsys, *arguments):
    """The results by layer and contestant, and the table."""
    status, printed, errors = command(capsys, "bench", *arguments, "--json", "out.json")
    assert status == 0, errors
    with open("out.json") as file:  # noqa: PTH123
        results = json.load(file)["results"]
    return {(each["layer"], each["contestant"]): each for each in results}, printed


def test_one_operator_counts_conversions_for_those_who_need_them(capsys):
    fields = ["shape=1x6x9x9", "kernel=1", "epilogue=bias,relu"]
    results, printed = bench(capsys, "conv2d", *fields, "--libs", "dnnl", "--rounds", 6)
    names = ["conv2d.pointwise", "conv2d.direct", "conv2d.dnnl", "tvm (stock)"]
    assert [name for _, name in results] == names
    assert all(len(each["rounds"]) == 6 and each["gflops"] > 0 for each in results.values())
    converts = [each["kernel"] < each["median"] for each in results.values()]
    assert converts == [True, True, False, False]
    assert "GFLOP/s" in printed


def test_a_contestant_that_is_wrong_or_crashes_is_a_row(capsys, own_strategies):
    def stray(cfg, workload, data):
        return te.compute(data.shape, lambda i: data[i.astype("int64") << 40])

    tuning.plant("relu", "relu.wrong", lambda c, w, x: te.compute(x.shape, lambda i: x[i]), 30)
    tuning.plant("relu", "relu.stray", stray, 1)
    results, _ = bench(capsys, "relu shape=64", "--rounds", 2)
    assert "off by" in results["relu", "relu.wrong"]["failure"]
    assert "crashed" in results["relu", "relu.stray"]["failure"]
    assert results["relu", "relu.vector"]["verdict"] == "baseline"
    assert results["relu", "tvm (stock)"]["gbytes_per_second"] > 0


def test_the_winners_of_each_layer_steer_a_compile(capsys, tmp_path):
    model = tuning.write_model(tmp_path / "net.onnx")
    options = ["--per-layer", "--libs", "dnnl", "--against", "dnnl,direct", "--rounds", 2]
    results, _ = bench(capsys, model, *options, "--tuning-log", "won.jsonl")
    assert {layer for layer, _ in results} == {"conv2d_0", "conv2d_1", "softmax_0"}
    assert not any(each["failure"] for each in results.values())
    compiled = tvm_ext.compile(model, tvm_ext.target("host", libs=["dnnl"]), records="won.jsonl")
    assert compiled.explain().count("record in won.jsonl") == 3
    x = graphs.random(*tuning.SHAPE)
    graphs.assert_close(compiled.run(x), tvm_ext.compile(model).run(x))


def test_a_whole_model_with_and_without_its_library(capsys, tmp_path):
    model = tuning.write_model(tmp_path / "net.onnx")
    options = ["--libs", "dnnl", "--against", "no-libs", "--rounds", 1, "--csv", "out.csv"]
    assert command(capsys, "bench", model, *options, "--html", "out.html")[0] == 0
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row["contestant"] for row in csv.DictReader(file)] == ["tvm_ext", "no-libs"]
    assert (tmp_path / "out.html").read_text().count("<rect") == 2


def test_on_an_opencl_device(capsys):
    results, _ = bench(capsys, "resize", "shape=1x2x8x8", "--target", "opencl", "--rounds", 1)
    assert [each["median"] > 0 for each in results.values()] == [True, True]


def test_on_an_emulated_board(capsys):
    with boards.emulated_board(boards.unique_key()) as board:
        where = ["--rpc-tracker", board.tracker, "--rpc-key", board.key]
        results, printed = bench(capsys, "softmax", "shape=3x40", "--rounds", 1, *where)
    assert len(results) == 3
    assert not any(each["failure"] for each in results.values())
    assert "emulated µs" in printed


def test_fields_may_be_written_loosely():
    words = ["Shape = [1, 8, 9, 9]", "out-channels=4", "kernel=3X5", "epilogue=Bias+clip"]
    steps = (Step("bias"), Step("clip", (0.0, 6.0)))
    expected = Conv2D((1, 8, 9, 9), 4, (3, 5), padding=(1, 2, 1, 2), epilogue=steps)
    assert operators.parse("conv2d", words) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conv2d", "kernal=3"], "Did you mean kernel"),
        (["conv2d", "shape=1x2x3"], "Give 4 numbers"),
        (["conv2d", "strides=0"], "1 or more"),
        (["conv2d", "groups=5"], "do not divide"),
        (["conv2d", "shape=1x1x2x2", "padding=0"], "no output"),
        (["relu", "shape=99999x99999"], "1 GiB"),
        (["softmax", "axis=2"], "2 axes"),
        (["resize", "scale=nan"], "positive"),
        (["relu", "--against", "mnn"], "no contestant"),
        (["espcn", "kernel=3"], "no op"),
        (["espcn", "--tuning-log", "x"], "--per-layer"),
        (["relu", "--json", "x", "--csv", "./x"], "named twice"),
    ],
)
def test_bad_input(capsys, arguments, message):
    status, _, errors = command(capsys, "bench", *arguments)
    assert (status, message in errors) == (1, True)


@pytest.mark.parametrize(
    ("values", "expected", "verdict"),
    [
        (range(2, 13), (7, 3, 11), "faster"),
        ([0.9, 0.95, 1.1, 1.1, 1.2, 1.3, 1.4], (1.1, 0.9, 1.4), "inconclusive"),
        ([0.84, 5, 5, 5.49, 6, 6, 8.68], (5.49, 0.84, 8.68), "inconclusive"),
        ([0.94, 1, 1, 1.03, 1.05, 1.05, 1.09], (1.03, 0.94, 1.09), "tie"),
        ([1.01] * 9, (1.01, 1.01, 1.01), "tie"),
        ([0.5] * 6, (0.5, 0.5, 0.5), "slower"),
        ([3] * 5, (3, 0, math.inf), "unsure"),
    ],
)
def test_the_interval_is_the_sign_tests(values, expected, verdict):
    ratio = ratios.of(values, [1] * len(values))
    assert ((ratio.median, ratio.low, ratio.high), ratio.verdict) == (expected, verdict)


def test_names_stay_text():
    hostile = '=1+1</td><script>alert("x")</script>\n"'
    rows = [Row(hostile, [1.0] * 6), Row("-b", [2.0] * 6), Row("@c", failure=hostile)]
    results = Sheet(hostile, hostile, [Match(hostile, hostile, rows, flops=8)], emulated=True)
    lines = list(csv.DictReader(io.StringIO(sheet.as_csv(results), newline="")))
    assert [line["contestant"] for line in lines] == [f"'{hostile}", "'-b", "'@c"]
    assert (lines[1]["layer"], lines[1]["speed"]) == (f"'{hostile}", "0.5")

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page.render(results))
    assert not tags & {"script", "src", "href"}
    assert sum(hostile in text for text in texts) == 7
