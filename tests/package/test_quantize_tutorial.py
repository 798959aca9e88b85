"""The tutorial on quantizing runs as it is written."""

import subprocess
import sys
from pathlib import Path

import pytest

TUTORIAL = Path(__file__).parents[2] / "tutorials" / "quantize_resnet.py"


@pytest.mark.full
def test_the_tutorial(tmp_path):
    command = [sys.executable, TUTORIAL, "--output", tmp_path, "--rounds", "3"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "agrees: True" in printed
    assert "qconv2d.direct" in printed
    assert "onnxruntime" in printed
    sizes = [(tmp_path / f"{name}.so").stat().st_size for name in ("int8", "float32")]
    assert sizes[0] < sizes[1] / 3
