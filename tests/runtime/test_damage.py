"""A saved model that is damaged is refused before any of its code runs, or else is unharmed."""

import ctypes
import random
import subprocess

import pytest
from support import graphs, serving

import tvm_ext
from tvm_ext import deploy

X = graphs.random(*serving.SHAPE)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "net.so"
    tvm_ext.compile(serving.scaling(2, ballast=2**15)).save(path)
    return path


def damaged(contents):
    """Zeroed blocks and flipped bits, of which a third lie in the headers."""
    rng = random.Random(0)
    for number in range(200):
        spoilt, at = bytearray(contents), rng.randrange(len(contents) if number % 3 else 700)
        if number % 2:
            spoilt[at] ^= 1 << rng.randrange(8)
        else:
            size = min(rng.choice([8, 4096]), len(contents) - at)
            spoilt[at : at + size] = bytes(size)
        yield spoilt


def test_from_python(whole, tmp_path):
    path, refused = tmp_path / "net.so", 0
    for contents in damaged(whole.read_bytes()):
        path.write_bytes(contents)
        try:
            model = tvm_ext.load(path)
        except tvm_ext.Error:
            refused += 1
        else:
            graphs.assert_close(model.run(X), [X * 2])
    assert refused > 150


def test_from_c(whole, tmp_path):
    deploy.export(whole, tmp_path / "net")
    api = ctypes.CDLL(str(tmp_path / "net/lib/libtvm_ext.so"))
    api.tvm_ext_open.restype = ctypes.c_void_p
    path, opened = tmp_path / "net.so", []
    for contents in [whole.read_bytes(), *damaged(whole.read_bytes())]:
        path.write_bytes(contents)
        model, out = ctypes.c_void_p(api.tvm_ext_open(bytes(path))), X * 0
        opened.append(bool(model))
        if model:
            ends = (ctypes.byref(ctypes.c_void_p(each.ctypes.data)) for each in (X, out))
            assert api.tvm_ext_run(model, *ends) == 0
            api.tvm_ext_close(model)
            graphs.assert_close([out], [X * 2])
    assert opened[0] and sum(opened) < 50


@pytest.mark.parametrize("compiler", [True, False])
def test_stripping_is_no_damage(compiler, whole, tmp_path, monkeypatch):
    if not compiler:
        monkeypatch.setattr("tvm_ext.native.pool.library", lambda arch: None)
        tvm_ext.compile(serving.scaling(2)).save(whole := tmp_path / "whole.so")
    subprocess.run(["strip", whole, "-o", tmp_path / "net.so"], check=True)
    assert (tmp_path / "net.so").stat().st_size < whole.stat().st_size
    graphs.assert_close(tvm_ext.load(tmp_path / "net.so").run(X), [X * 2])


def test_a_file_for_another_cpu_is_checked_too(tmp_path):
    from tvm_ext.runtime import saved

    for target in ("cortex-a7", "cortex-a72"):
        tvm_ext.compile(serving.scaling(2, ballast=2**16), target).save(path := tmp_path / "a.so")
        saved.read_manifest(path)
        contents = bytearray(path.read_bytes())
        contents[len(contents) // 2] ^= 1
        path.write_bytes(contents)
        with pytest.raises(tvm_ext.Error, match="damaged"):
            saved.read_manifest(path)
