"""Building on first use."""

import subprocess
import sys

import pytest

import tvm_ext
from tvm_ext.hardware import probe
from tvm_ext.native import build, cache, runtime, toolchain


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_EXT_CACHE", str(tmp_path / "cache"))


def test_it_is_loaded_on_demand_and_concurrent_processes_fill_a_folder_once():
    program = """
import os, sys, time, tvm_ext
assert not {"tvm_ext.boards", "tvm_ext.deploy", "tornado"} & set(sys.modules)
from tvm_ext.native.cache import cached
def fill(folder):
    os.write(1, b"filling ")
    time.sleep(1)
    (folder / "maker").write_text(f"{os.getpid()} ")
os.fork(), os.fork()
os.write(1, (cached("thing", ["a"], fill) / "maker").read_bytes())
os._exit(0)
"""
    first, *makers = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert first == "filling"
    assert makers == [makers[0]] * 4


def test_a_failed_fill_leaves_nothing_to_reuse():
    def fail(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("thing", [], fail)
    folder = cache.cached("thing", [], lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_a_changed_source_is_built_again(tmp_path):
    source = tmp_path / "main.cc"
    for status in (3, 4):
        source.write_text(f"int main() {{ return {status}; }}")
        program = build.build("main", [source], probe.host_arch())
        assert subprocess.run([program]).returncode == status
    source.write_text("int main() { return nonsense; }")
    with pytest.raises(tvm_ext.Error, match=r"failed.*nonsense"):
        build.build("main", [source], probe.host_arch())


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(tvm_ext.Error, match="TVM_EXT_CACHE"):
        cache.cached("thing", [], print)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("TVM_EXT_CXX_AARCH64", "no-such-compiler")
    with pytest.raises(tvm_ext.Error, match=r"no-such-compiler(.|\n)*apt-get install g\+\+"):
        toolchain.cxx("aarch64")


def test_a_runtime_that_cannot_be_downloaded(monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    foreign = next(arch for arch in runtime.ARCHITECTURES if arch != probe.host_arch())
    with pytest.raises(tvm_ext.Error, match=r"Cannot download(.|\n)*PIP_FIND_LINKS"):
        runtime.runtime_folder(foreign)
