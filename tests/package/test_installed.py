"""The package as users get it: from a wheel built from an sdist, and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import real_model, relative_error
from support.references import onnx_runtime

from tvm_ext import zoo

ROOT = Path(__file__).parents[2]
SOURCES = ["pyproject.toml", "setup.py", "README.md", ".gitignore"]
FOLDERS = ["tvm_ext", "schedules", "strategies", "tuning_logs"]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_of_the_checkout(folder):
    folder.mkdir()
    for name in SOURCES:
        shutil.copy(ROOT / name, folder)
    for name in FOLDERS:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignored)
    return folder


def wheel(checkout):
    call(sys.executable, "-m", "build", cwd=checkout)
    return next(checkout.glob("dist/*.whl"))


def git_url(checkout):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for step in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        call("git", *identity, *step, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("form", [wheel, git_url])
def test_installed_elsewhere(form, tmp_path):
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    call(*pip, "install", "--no-deps", form(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"tvm_ext"}
    for member in ("schedules/cpu/tiles.py", "tuning_logs/README.md", "native/src/tvm_ext.h"):
        assert (site / "tvm_ext" / member).is_file()
    assert (site / "tvm_ext/standalone/templates/net.h.jinja").is_file()
    # The dependencies are borrowed; a folder named in a .pth file brings no editable install along.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    if os.environ.get("TVM_EXT_TEST_MODELS"):
        model = onnx.load(real_model("mnist_cntk.onnx"))
    else:
        model = zoo.build("espcn", {"x": (1, 1, 28, 28)})
    onnx.save(model, tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).random((1, 1, 28, 28), "float32"))
    call("env/bin/tvm-ext", "compile", "net.onnx", cwd=tmp_path)
    call("env/bin/tvm-ext", "run", "net.so", "-i", "x.npy", "-o", "y.npy", cwd=tmp_path)
    assert relative_error(np.load(tmp_path / "y.npy"), onnx_runtime(model, x)[0]) <= 5e-4
