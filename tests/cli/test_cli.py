"""The `tvm-ext` command."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper
from support import boards, onnx_models, relative_error
from support.references import onnx_runtime

from tvm_ext import cli
from tvm_ext.accuracy.bounds import Verdict
from tvm_ext.bench import report
from tvm_ext.bench.contest import Entry, Outcome

X = onnx_models.normal(1, 3, 9, 9)
NAME, OUT = "in/put:0", "file"


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs in a folder that holds "é net.ONNX" and "in.npz". Gives the exit code and the output."""
    nodes = [
        helper.make_node("Conv", [NAME, "w"], ["c"], pads=[1] * 4),
        helper.make_node("Relu", ["c"], [OUT]),
    ]
    model = onnx_models.model(nodes, {NAME: X}, [OUT], {"w": onnx_models.normal(5, 3, 3, 3)})
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "é net.ONNX", format="protobuf")
    np.savez("in.npz", **{NAME: X.astype("float64")})

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli.main(list(map(str, arguments)))
        out, err = capfd.readouterr()
        return stop.value.code, out, err

    run.expected = onnx_runtime(model, X)[0]
    return run


def test_compile_run_and_explain(command, tmp_path):
    shapes = f" {NAME} : [1, 3, 9, 9] "
    code, _, err = command(
        "compile", "é net.ONNX", "--input-shapes", shapes, "--dump-code", "tir,ll,asm"
    )
    assert code == 0
    assert "Generating code" in err
    for suffix in ("tir", "ll", "s"):
        assert "conv2d_0" in (tmp_path / f"é net.so.{suffix}").read_text()
    assert command("run", "é net.so", "--inputs", "in.npz", "--outputs", "out.npz")[0] == 0
    assert relative_error(np.load("out.npz")[OUT], command.expected) <= 1e-5
    np.save("in.npy", np.asfortranarray(X))
    assert command("run", "é net.ONNX", "-i", "in.npy", "-o", "out.npy")[0] == 0
    assert relative_error(np.load("out.npy"), command.expected) <= 1e-5
    assert "conv2d.first_layer" in command("explain", "é net.so")[1]
    explained = json.loads(command("explain", "é net.ONNX", "--json", "--target", "rk3399")[1])
    assert (explained["arch"], explained["layers"][0]["fused"]) == ("aarch64", ["relu_0"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "absent.onnx", "-o", "old.so"], "absent.onnx"),
        (["compile", "in.npz", "-o", "old.so"], "in.npz"),
        (["compile", "é net.ONNX", "--target", "z80", "-o", "old.so"], "Unknown target 'z80'"),
        (["compile", "é net.ONNX", "-o", "no/such/net.so"], "Cannot write no/such/net.so"),
        (["compile", "é net.ONNX", "-o", "é net.ONNX"], "would replace the model"),
        (["compile", "é net.ONNX", "--dump-code", "ams"], "Did you mean asm"),
        (["compile", "é net.ONNX", "--input-shapes", "x:[1,3,9,9]"], "'x'"),
        (["compile", "é net.ONNX", "--plugin", "absent.py"], "Cannot import absent.py"),
        (["run", "old.so"], "not a saved model"),
        (["run", "old.so", "--target", "host"], "already compiled"),
        (["run", "é net.ONNX", "-i", "old.so"], "not a NumPy file"),
        (["run", "é net.ONNX", "-i", "cut.npz"], "Cannot read cut.npz"),
        (["run", "é net.ONNX", "-i", "pickle.npy"], "Cannot read pickle.npy"),
        (["run", "é net.ONNX", "-i", "misnamed.npz", "-o", "old.so"], "no input 'x'"),
        (["run", "é net.ONNX", "--rpc-key", "pi"], "go together"),
        (["bench", "é net.ONNX", "--against", "onnxrutime"], "Did you mean onnxruntime"),
        (["bench", "é net.ONNX", "--against", "litert"], ".tflite"),
    ],
)
def test_errors_are_short_and_lose_nothing(command, tmp_path, arguments, message):
    (tmp_path / "old.so").write_bytes(b"old")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "in.npz").read_bytes()[:200])
    np.save("pickle.npy", np.array([{}]))
    np.savez("misnamed.npz", x=X)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, err = command(*arguments)
    error = err[err.index("error: ") :]
    assert (code, message in error, len(error.splitlines()) <= 2) == (1, True, True), err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_bench_checks_outputs_and_profiles(command, tmp_path):
    code, out, _ = command("bench", "é net.ONNX", "--rounds", 2, "--json", "b.json", "--profile")
    entries = json.loads((tmp_path / "b.json").read_text())["entries"]
    assert (code, [entry["name"] for entry in entries]) == (0, ["tvm_ext", "tvm", "onnxruntime"])
    assert entries[0]["error"] <= 1e-5
    assert all(len(entry["rounds"]) == 2 for entry in entries)
    assert "as fast" in out
    assert "conv2d.first_layer" in out


def test_a_wrong_result_fails_the_bench_and_a_failed_rival_is_a_row():
    ours = Entry("tvm_ext", rounds=[1.0], error=0.01, verdict=Verdict("y", 0.01, 5e-4, "error"))
    entries = [ours, Entry("mnn", failure="no such op")]
    outcome = Outcome("net", "a CPU", 2, "onnxruntime", entries)
    assert "differ" in report.problem(outcome)
    assert "WRONG" in report.table(outcome)
    assert "failed: no such op" in report.table(outcome)


def test_run_and_bench_on_an_emulated_board(command, tmp_path):
    with boards.emulated_board(boards.unique_key()) as board:
        rpc = ("--rpc-tracker", board.tracker, "--rpc-key", board.key)
        assert command("run", "é net.ONNX", "-i", "in.npz", "-o", "out.npy", *rpc)[0] == 0
        code, out, _ = command("bench", "é net.ONNX", "--rounds", 1, "--json", "b.json", *rpc)
    assert relative_error(np.load("out.npy"), command.expected) <= 1e-5
    assert (code, "emulated ms" in out) == (0, True)
    assert json.loads((tmp_path / "b.json").read_text())["emulated"]


def test_doctor_gives_remedies(command, monkeypatch):
    assert command("doctor")[0] == 0
    monkeypatch.setenv("PATH", "")
    code, out, _ = command("doctor")
    assert code == 1
    assert "apt install gcc" in out
    assert "apt install qemu-user" in out
