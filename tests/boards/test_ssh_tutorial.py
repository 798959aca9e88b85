"""Runs tutorials/super_resolution_over_ssh.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support import boards as lab
from support import real_model

TUTORIAL = Path(__file__).parents[2] / "tutorials/super_resolution_over_ssh.py"


def follow(folder, *arguments):
    command = [sys.executable, TUTORIAL, "--output", folder, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"([\d.]+) dB", done.stdout))
    assert after > before > 20
    for name in ("before.png", "after.png"):
        with Image.open(folder / name) as picture:
            assert picture.size == (512, 512)
    return done.stdout


def test_the_picture_improves_on_a_board_behind_ssh(tmp_path):
    Image.new("RGB", (50, 7), (200, 30, 90)).save(small := tmp_path / "small.png")
    with lab.sshd(isolate=True) as sshd:
        told = follow(tmp_path, "board", "--ssh-config", sshd.config, "--upscale", small)
    assert "emulated" not in told
    with Image.open(tmp_path / "small.png.x3.png") as large:
        assert large.size == (150, 21)
        assert large.getpixel((75, 10)) == pytest.approx((200, 30, 90), abs=4)


@pytest.mark.full
def test_a_trained_network_on_an_emulated_board(tmp_path):
    model = real_model("superres_pytorch_tutorial.onnx")
    assert "ms (emulated)" in follow(tmp_path, "--model", model)
