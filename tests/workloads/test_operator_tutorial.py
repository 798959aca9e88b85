"""An outside module adds conv3d, and every command works on it."""

import json
import runpy
import sys
from pathlib import Path

import onnx
import pytest
from support import graphs
from support.references import assert_match, onnx_runtime
from support.tuning import command
from tvm import relax

import tvm_ext

PLUGIN = Path(__file__).parents[2] / "tutorials" / "add_an_operator.py"
pytestmark = pytest.mark.usefixtures("own_strategies")


@pytest.fixture
def tutorial(own_strategies):
    return runpy.run_path(str(PLUGIN))


@pytest.fixture
def video(tmp_path, monkeypatch):
    """The model's file. Nothing of the tutorial stays registered."""
    from tvm_ext.kernels import registry
    from tvm_ext.workloads import base

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(base, "_registered", list(base._registered))
        patch.setattr(registry, "_strategies", [])
        onnx.save(runpy.run_path(str(PLUGIN))["video_model"](), "video.onnx")
    return "video.onnx"


def test_it_runs_as_written(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(PLUGIN)])
    runpy.run_path(str(PLUGIN), run_name="__main__")
    assert "ONNX agrees: True" in capsys.readouterr().out


def test_it_folds_fuses_and_takes_a_pin(tutorial):
    proto, x = tutorial["video_model"](), graphs.random(*tutorial["SHAPE"])
    with tvm_ext.pin("conv3d_1", "conv3d.tiled"):
        model = tvm_ext.compile(proto)
    assert [(each.name, each.reason, graphs.steps(each)) for each in model.layers] == [
        ("conv3d_0", "the only one", ["bias", "relu"]),
        ("conv3d_1", "pinned", ["bias", "residual", "tanh"]),
    ]
    assert_match(model.run(x), onnx_runtime(proto, x))


def test_what_it_declines_is_left_to_us_and_takes_no_number(tutorial):
    def body(x, weight):
        strided = relax.op.nn.conv3d(x, graphs.const(3, 2, 1, 1, 1), strides=2)
        return relax.op.nn.conv3d(strided, weight)

    mod = graphs.module(body, x=(1, 2, 4, 4, 4), weight=(5, 3, 1, 2, 2))
    assert [each.name for each in graphs.compile_checked(mod).layers if each.workload] == [
        "conv3d_planes_0",
        "conv3d_0",
    ]
    on_a_gpu = [each.name for each in tvm_ext.compile(mod, "opencl").layers if each.workload]
    assert on_a_gpu == ["conv3d_planes_0", "conv3d_planes_1"]


def test_tune_and_explain(video, capsys):
    assert "conv3d.tiled" not in command(capsys, "explain", video)[1]
    options = ["--ops", "conv3d", "--trials", 4, "-o", "log.jsonl", "--plugin", PLUGIN]
    status, _, errors = command(capsys, "tune", video, *options)
    assert status == 0, errors
    records = tvm_ext.autotvm.record.load_from_file("log.jsonl")
    assert len({each.knobs["pixels"] for each in records}) > 1
    assert not any(each.error_no for each in records)
    options = ["--tuning-records", "log.jsonl", "--plugin", PLUGIN]
    assert command(capsys, "explain", video, *options)[1].count("record in log.jsonl") == 2


@pytest.mark.parametrize(
    ("arguments", "workloads"),
    [
        (
            ["conv3d", "shape=1x2x3x4x5", "out_channels=3", "padding=1", "epilogue=bias,relu"],
            ["1x2x3x4x5, 3x2x3x3x3 -> 1x3x3x4x5 +bias +relu"],
        ),
        (
            ["video.onnx", "--per-layer"],
            [
                "1x3x4x8x12, 10x3x3x3x3 -> 1x10x4x8x12 +bias +relu",
                "1x10x4x8x12, 10x10x1x3x3 -> 1x10x4x8x12 +bias +residual +tanh",
            ],
        ),
    ],
)
def test_bench_has_no_stock_row(video, capsys, arguments, workloads):
    options = ["--plugin", PLUGIN, "--rounds", 1, "--json", "out.json"]
    status, _, errors = command(capsys, "bench", *arguments, *options)
    assert status == 0, errors
    results = json.loads(Path("out.json").read_text())["results"]
    assert [each["workload"] for each in results] == workloads
    assert all(each["contestant"] == "conv3d.tiled" and each["gflops"] > 0 for each in results)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([], "needs shape, out_channels"),
        (["shape=1x2x3", "out_channels=1"], "These fields make no conv3d"),
        (["shape=1x1x1x1x1", "out_channels=1"], "no output"),
        (["shape=1x1x3x3x3", "out_channels=x"], "out_channels cannot be"),
        (["shape=1x1x3x3x3", "out_channels=1", "dtype=int8"], "No implementation applies"),
        (["kernal=3"], "Did you mean kernel"),
    ],
)
def test_bad_fields(capsys, fields, message):
    status, _, errors = command(capsys, "bench", "conv3d", *fields, "--plugin", PLUGIN)
    assert (status, message in errors) == (1, True), errors
