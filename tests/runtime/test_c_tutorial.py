"""Follows tutorials/calling_from_c.md to the letter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TUTORIAL = Path(__file__).parents[2] / "tutorials/calling_from_c.md"


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))


def test_the_tutorial_classifies_natively_and_under_qemu(tmp_path):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(32, 10)).astype("float32")
    frames = rng.normal(size=(6, 32)).astype("float32")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["z"]), helper.make_node("Softmax", ["z"], ["y"])],
        "classifier",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, 32))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, 10))],
        [numpy_helper.from_array(weight, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, tmp_path / "net.onnx")
    frames.tofile(tmp_path / "frames.bin")
    (tmp_path / "classify.c").write_text(blocks("c"))

    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["sh", "-ec", blocks("sh")]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    classes = [int(found) for found in re.findall(r"^class (\d+)$", done.stdout, re.MULTILINE)]
    assert classes == (frames @ weight).argmax(axis=1).tolist() * 2
