"""The tutorials on libraries run as they are written."""

import runpy
import sys
from pathlib import Path

import pytest
from support.tuning import command

TUTORIALS = Path(__file__).parents[2] / "tutorials"


def test_compare_with_a_library(monkeypatch, capfd, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--rounds", "1", "--output", str(tmp_path)])
    runpy.run_path(str(TUTORIALS / "compare_with_a_library.py"), run_name="__main__")
    printed = capfd.readouterr().out
    assert "failed" not in printed
    assert all(f"{op}.dnnl" in printed for op in ("softmax", "relu", "conv2d"))
    assert "chosen: conv2d.dnnl (plevel" in printed
    assert "(record in winners.jsonl" in printed
    assert "conv2d.dnnl" in (tmp_path / "conv2d.html").read_text()


@pytest.mark.usefixtures("own_strategies")
def test_route_to_another_library(capsys):
    runpy.run_path(str(TUTORIALS / "route_to_another_library.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "1 dense.numpy" in printed
    assert "not dense.numpy: the call would cost more" in printed
    assert "agrees: True" in printed
    options = ["shape=4x32", "epilogue=bias", "--libs", "numpy", "--rounds", 1]
    status, table, _ = command(capsys, "bench", "dense", *options)
    assert (status, "dense.numpy" in table, "failed" in table) == (0, True, False)
