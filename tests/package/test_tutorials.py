"""The tutorials on models and schedules run as they are written. Others are beside their topics."""

import runpy
import sys
from pathlib import Path

import onnx
import pytest

from tvm_ext import zoo

TUTORIALS = Path(__file__).parents[2] / "tutorials"


@pytest.fixture
def tutorial(own_strategies, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(TUTORIALS / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_first_model(tutorial, tmp_path):
    onnx.save(zoo.build("espcn", {"x": (1, 1, 16, 16)}), tmp_path / "small.onnx")
    assert tutorial("first_model", tmp_path / "small.onnx").count("agrees: True") == 2


@pytest.mark.full
def test_first_model_as_it_comes(tutorial):
    assert tutorial("first_model").count("agrees: True") == 2


def test_override_an_operator(tutorial):
    printed = tutorial("override_an_operator")
    assert "2 conv2d.mine" in printed
    assert "pinned" in printed
    assert "both agree: True" in printed


def test_schedule_for_your_cpu(tutorial):
    printed = tutorial("schedule_for_your_cpu")
    assert "4 conv2d.my_cpu" in printed
    assert "schedule replaced" in printed
    assert "the board agrees: True" in printed


def test_blur(tutorial):
    assert tutorial("blur_for_halide_users").count("agrees: True") == 3


@pytest.mark.full
def test_sentence_search(tutorial):
    printed = tutorial("sentence_search", "How often does a young cat eat?")
    assert "'attention': 6" in printed and "'norm': 13" in printed
    assert printed.endswith("A kitten should be fed three or four times a day.\n")
