"""The tutorials on OpenCL run as they are written."""

import runpy
import sys
from pathlib import Path

import pytest

from tvm_ext import opencl
from tvm_ext.runtime import saved

TUTORIALS = Path(__file__).parents[2] / "tutorials"


@pytest.fixture
def tutorial(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(TUTORIALS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_pytorch_to_opencl(tutorial):
    printed = tutorial("pytorch_to_opencl.py")
    assert "Copies between input and output: none." in printed
    assert f"ran on {opencl.devices()[0].name}\nagrees: True" in printed
    assert saved.read_manifest("segment_mali.so").target["gpu"]["family"] == "mali"


def test_host_fallback(tutorial):
    printed = tutorial("host_fallback.py")
    assert printed.count("agrees: True") == 3
    counts = [text[0] for text in printed.split("Copies between input and output: ")[1:]]
    assert counts == ["2", "1", "4"]
    assert "refused: sort cannot run on the device" in printed
