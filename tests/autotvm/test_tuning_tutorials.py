"""The tutorials on tuning run as they are written."""

import runpy
import sys
from pathlib import Path

import onnx
from onnx.utils import Extractor
from support import boards as lab

TUTORIALS = Path(__file__).parents[2] / "tutorials"


def follow(monkeypatch, capsys, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(TUTORIALS / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out


def test_tune_a_template(monkeypatch, capsys, log):
    assert "agrees: True" in follow(monkeypatch, capsys, "tune_a_template", 32, 3, log)


def test_tune_on_boards(monkeypatch, capsys, model, log):
    whole = onnx.shape_inference.infer_shapes(onnx.load(model))
    onnx.save(Extractor(whole).extract_model(["b"], ["c"]), small := log.with_name("small.onnx"))
    with lab.sshd(isolate=True) as sshd:
        options = ["--ssh-config", sshd.config, "--model", small, "--trials", 2, "--log", log]
        printed = follow(monkeypatch, capsys, "tune_on_boards", "board", "board", *options)
    assert f"record in {log.name}" in printed
    assert "the board agrees: True" in printed
