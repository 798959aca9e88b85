"""What a whole model's benchmark may claim: checked outputs, its conditions, and its doubts."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from support import onnx_models, tuning

import tvm_ext
from tvm_ext import workloads
from tvm_ext.bench import page, report
from tvm_ext.bench.contest import Contest, Entry, Outcome
from tvm_ext.bench.examiner import Examiner
from tvm_ext.records import log

X = np.random.default_rng(0).random((1, 4, 6, 6), "float32")
PLUGIN = """
import tvm_ext
from tvm import te

@tvm_ext.register_strategy("softmax", "cpu")
def strategy(workload, target):
    def compute(cfg, workload, x):
        return te.compute(x.shape, lambda *at: x[at] * 1.0)

    found = tvm_ext.OpStrategy()
    found.add_implementation(compute, lambda cfg, workload, sch: None, "softmax.wrong", 99)
    return found
"""


@pytest.fixture
def quantized(tmp_path, monkeypatch):
    nodes = [
        helper.make_node("Softmax", ["x"], ["s"], axis=1),
        helper.make_node("QuantizeLinear", ["s", "scale", "zero"], ["y"]),
    ]
    weights = {"scale": np.array(1 / 255, "float32"), "zero": np.array(0, "uint8")}
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx_models.model(nodes, {"x": X}, ["y"], weights), "net.onnx")
    return "net.onnx"


def test_a_wrong_kernel_fails_a_quantized_model(quantized, tmp_path, capsys, own_strategies):
    (tmp_path / "wrong_softmax.py").write_text(PLUGIN)
    other = tuning.made_up("relu.vector", workloads.Relu((64,)), 1e-3)
    log.append("mine.jsonl", [other])
    options = ["--plugin", "wrong_softmax.py", "--tuning-records", "mine.jsonl", "--libs", "dnnl"]
    options += ["--against", "onnxruntime", "--rounds", 1, "--json", "out.json"]
    status, printed, errors = tuning.command(capsys, "bench", quantized, *options)
    assert (status, "WRONG" in printed, "mean error in steps" in errors) == (1, True, True)
    assert "Libraries: dnnl. Tuning records: mine.jsonl" in printed
    data = json.loads((tmp_path / "out.json").read_text())
    assert (data["libs"], data["records"][0], data["quantized"]) == (["dnnl"], "mine.jsonl", True)
    assert (data["entries"][0]["wrong"], data["entries"][0]["check"]["bound"]) == (True, 1)
    before = {"source", "hardware", "threads", "reference", "emulated", "tolerance", "format"}
    assert before <= set(data)


@pytest.mark.parametrize("has_runtime", [True, False])
def test_the_bound_is_that_of_check(quantized, monkeypatch, has_runtime):
    mod, (right,) = tvm_ext.import_model(quantized), tvm_ext.compile(quantized).run(X)
    if has_runtime:
        examiner = Examiner.of(Contest(quantized), mod, tvm_ext.target(), [X])
    else:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
        with pytest.warns(tvm_ext.Notice, match="pip install onnxruntime"):
            examiner = Examiner.of(Contest(quantized), mod, tvm_ext.target(), [X])
    nearly = right + (np.arange(right.size) % 2).astype("uint8").reshape(right.shape)
    outputs = {"tvm": [right], "near": [nearly[0]], "far": [right + 2], "short": [right[:, 1:]]}
    entries = list(map(Entry, outputs))
    assert examiner.mark(entries, outputs, "tvm") == ("onnxruntime" if has_runtime else "tvm")
    assert [entry.is_wrong for entry in entries] == [False, False, True, True]


def test_a_wide_interval_is_no_tie():
    rival = Entry("tvm", rounds=[0.84, 5, 5, 5.49, 6, 6, 8.68])
    outcome = Outcome("net", "a CPU", 2, "tvm", [Entry("tvm_ext", rounds=[1] * 7), rival])
    for text in (report.table(outcome), page.render(report.as_sheet(outcome))):
        assert ("inconclusive" in text, "--rounds 28" in text) == (True, True)
        assert "Libraries: none. Tuning records: none." in text
    assert "a tie" not in report.table(outcome)
    assert report.as_json(outcome)["entries"][1]["verdict"] == "inconclusive"
