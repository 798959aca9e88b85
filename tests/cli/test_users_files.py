"""Users' files: none is written over, damage is an error, and the names in them stay text."""

import io
import os
import py_compile
import random
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from support import onnx_models, tuning

import tvm_ext
from tvm_ext.runtime import arrays
from tvm_ext.runtime.signature import Port, Signature

ROOT = Path(__file__).parents[2]
X = onnx_models.normal(1, 2, 4, 4)
HOSTILE = "\x1b[2J\x9b1m\r\n\u202e"


def conv(name="x", out="y"):
    nodes = [helper.make_node("Conv", [name, "w"], [out], name=out)]
    return onnx_models.model(nodes, {name: X}, [out], {"w": onnx_models.normal(2, 2, 1, 1)})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    onnx.save(conv(), "net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    np.save("in.npy", X)
    shutil.copy(ROOT / "tests/data/tuning_log_format_1.jsonl", "log.jsonl")
    shutil.copy(ROOT / "tutorials/my_cpu.toml", "cpu.toml")
    Path("my_plugin.py").write_text("import my_helper\n")
    Path("my_helper.py").write_text("# nothing yet\n")
    py_compile.compile("my_helper.py")
    Path("soft").symlink_to("net.onnx")
    Path("out.so.tir").symlink_to("log.jsonl")
    os.link("in.npy", "hard")
    yield tmp_path
    for name in ("my_plugin", "my_helper"):
        sys.modules.pop(name, None)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run net.onnx -o net.onnx",
        "run net.onnx -o soft",
        "run soft -o ./net.onnx",
        "run net.onnx -o w.bin",
        "run net.onnx -i in.npy -o in.npy",
        "run net.onnx -i in.npy -o hard",
        "run net.onnx --tuning-records log.jsonl -o log.jsonl",
        "compile net.onnx -o w.bin",
        "compile net.onnx --target cpu.toml -o cpu.toml",
        "compile net.onnx --target mali --target-host cpu.toml -o cpu.toml",
        "compile net.onnx --plugin my_plugin.py -o my_plugin.py",
        "compile net.onnx --plugin my_plugin -o my_helper.py",
        "compile net.onnx --tuning-records log.jsonl -o out.so --dump-code tir",
        "tune net.onnx --plugin my_helper.py -o my_helper.py --trials 1",
        "bench net.onnx --json w.bin",
        "bench relu --target cpu.toml --html cpu.toml",
        "bench relu --plugin my_helper --tuning-log my_helper.py",
        "bench relu --plugin my_plugin.py --csv my_plugin.py",
    ],
)
def test_no_command_writes_over_what_it_reads(folder, capsys, line):
    before = contents(folder)
    status, _, errors = tuning.command(capsys, *line.split())
    assert (status, "would replace" in errors) == (1, True), errors
    assert contents(folder) == before


def test_an_earlier_output_is_replaced_and_a_saved_model_is_not(folder, capsys):
    Path("net.so").write_text("old")
    assert tuning.command(capsys, "compile", "net.onnx")[0] == 0
    assert tuning.command(capsys, "run", "net.so", "-o", "net.so")[0] == 1
    assert tvm_ext.load("net.so").run(X)[0].shape == X.shape


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damaged_arrays_are_refused_or_harmless(tmp_path, save):
    save(whole := io.BytesIO(), X)
    signature = Signature((Port("x", X.shape, "float32"),), ())
    rng, refused = random.Random(0), 0
    for at in range(len(whole.getvalue())):
        for byte in (ord("("), rng.randrange(256)):
            damaged = bytearray(whole.getvalue())
            damaged[at] = byte
            (path := tmp_path / f"{at}-{byte}").write_bytes(damaged)
            try:
                (found,) = arrays.read_inputs(path, signature)
            except tvm_ext.Error:
                refused += 1
            else:  # An .npy file has no checksum.
                assert found.shape == X.shape if save is np.save else np.array_equal(found, X)
    assert refused > 100


def test_no_output_unpacks_outside_its_folder(tmp_path):
    stored = {"../x": "..%2Fx", "/head/out": "/head/out", "a\\..\\..\\x": "a%5C..%5C..%5Cx"}
    stored |= {"a\0b": "a%00b", "head/scores:0": "head/scores:0", "x:0": "x:0", "é": "é"}
    stored |= {"..%2Fx": "..%2Fx_7"}
    ports = tuple(Port(name, (), "int64") for name in stored)
    with pytest.warns(tvm_ext.Notice, match="is stored as"):
        arrays.write_outputs(
            tmp_path / "out.npz", Signature((), ports), list(np.arange(8)[:, None])
        )
    with zipfile.ZipFile(tmp_path / "out.npz") as archive:
        assert archive.namelist() == [f"{name}.npy" for name in stored.values()]
    np.savez(tmp_path / "in.npz", **{"..%2Fx": 5})
    assert arrays.read_inputs(tmp_path / "in.npz", Signature(ports[:1], ())) == [5]


@pytest.mark.parametrize(
    "arguments",
    [
        ["explain", "{model}"],
        ["run", "{model}", "-o", "{model}.npz"],
        ["run", "{model}", "-i", "cpu.toml{model}"],
        ["explain", "{model}", "--input-shapes", "z:[1]"],
        ["explain", "net.onnx", "{model}"],
        ["explain", "net.onnx", "--target", "named.toml"],
    ],
    ids=" ".join,
)
def test_no_name_steers_the_terminal(folder, capsys, arguments):
    model = "net\x1b[2J.onnx"
    onnx.save(conv(f"x{HOSTILE}", f"y{HOSTILE}"), model)
    Path("named.toml").write_text('name = "\\u001b[2J"\n' + Path("cpu.toml").read_text())
    _, *printed = tuning.command(capsys, *(each.format(model=model) for each in arguments))
    text = "".join(printed)
    assert "\\x1b[2J" in text
    assert text.replace("\n", "").isprintable()


def test_nor_does_one_in_python():
    model = tvm_ext.compile(conv(f"x{HOSTILE}"))
    assert "input   x\\x1b[2J\\x9b1m\\r\\n\\u202e: float32" in model.explain()
    with pytest.raises(tvm_ext.Error) as refusal:
        model.run(X, X)
    assert "\x1b" not in str(refusal.value)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"explain espcn --input-shapes x:[{'0' * 5000}1]", "too many digits"),
        (f"bench resize scale={'9' * 5000}", "too many digits"),
        (f"bench relu --threads {10**30}", "from 1 to 4096"),
    ],
    ids=["shapes", "field", "threads"],
)
def test_huge_numbers(capsys, line, cause):
    status, _, errors = tuning.command(capsys, *line.split())
    assert (status, cause in errors) == (1, True)


def test_endless_budgets_are_no_limit(folder, capsys):
    limits = ["--minutes", "1e308", "--timeout", "1e300", "--parallel", 10**30, "--seed", 10**30]
    status, printed, _ = tuning.command(capsys, "tune", "net.onnx", "--trials", 2, *limits)
    assert (status, "trials in" in printed, "failed" in printed) == (0, True, False)


def test_an_image_too_large_to_index_says_so():
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)]
    model = onnx_models.model(nodes, {"x": X[:, :1]}, ["y"], {"w": onnx_models.normal(1, 1, 3, 3)})
    with pytest.raises(tvm_ext.Error, match=r"(?s)2,147,483,64.*smaller batch or image"):
        tvm_ext.compile(model, "avx2", {"x": (1, 1, 16384, 16384)})
