"""Kernels are compiled once, and whatever happens to the cache costs only a recompile."""

import errno
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from support import graphs, serving
from tvm import tirx

import tvm_ext
from tvm_ext import cli
from tvm_ext.kernels.kernel import Definition
from tvm_ext.native import kernel_cache, pool
from tvm_ext.support import progress

X = graphs.random(*serving.SHAPE)


def objects():
    return [path for path in kernel_cache.entries() if path.name.startswith("kernel")]


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Compiles and checks a model with a cache of its own, and counts the kernels built."""
    pool.library(tvm_ext.targets.host_arch(tvm_ext.target("host")))
    monkeypatch.setenv("TVM_EXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv(kernel_cache.SETTING, raising=False)
    built, build = [], tirx.build
    monkeypatch.setattr(tirx, "build", lambda *args: built.append(args) or build(*args))

    def count(factor=2, open_batch=False, **options):
        built.clear()
        target = tvm_ext.target("host", **options)
        model = tvm_ext.compile(serving.scaling(factor, open_batch), target)
        graphs.assert_close(model.run(X), [X * factor])
        return len(built)

    return count


@pytest.mark.parametrize("open_batch", [False, True])
def test_other_weights_compile_nothing(builds, open_batch):
    assert builds(2, open_batch) == len(objects()) > 1
    assert (builds(2, open_batch), builds(7, open_batch)) == (0, 0)


def test_nor_do_they_schedule_a_layer_until_our_code_changes(builds, monkeypatch):
    builds()
    monkeypatch.setattr(Definition, "scheduled", lambda *_: pytest.fail("It was scheduled."))
    builds(7)
    monkeypatch.setattr("tvm_ext.passes.kernels.package_stamp", lambda: "later")
    with pytest.raises(pytest.fail.Exception):
        builds()


def test_another_target_has_its_own_kernels(builds):
    assert builds(threads=2) > 0 and builds(threads=5) > 0


def test_a_damaged_entry_is_compiled_again(builds):
    builds()
    first, second, third = objects()
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-9] + bytes([255] * 9))
    third.write_bytes(b"")
    assert (builds(), builds()) == (3, 0)


def test_a_full_disk(builds, monkeypatch):
    write = Path.write_bytes

    def write_half(path, contents):
        if path.parent != kernel_cache.folder():
            return write(path, contents)
        write(path, contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert builds() == builds() > 0
    assert not kernel_cache.entries()


def test_a_cache_that_cannot_be_made(builds, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert builds() == builds() > 0


def test_the_switch(builds, monkeypatch, tmp_path):
    monkeypatch.setenv(kernel_cache.SETTING, "0")
    assert builds() == builds() > 0
    assert not (tmp_path / "cache").exists()
    monkeypatch.setenv(kernel_cache.SETTING, "lots")
    with pytest.raises(tvm_ext.Error, match="whole number of megabytes"):
        builds()


def test_the_least_recently_used_go_first(builds, monkeypatch):
    for name in ("used", "unused"):
        kernel_cache.put(name, bytes(499_900))
    builds()
    kernel_cache.get("used")
    monkeypatch.setenv(kernel_cache.SETTING, "1")
    builds(threads=5)
    assert sum(kernel_cache.entries().values()) <= 10**6
    assert [bool(kernel_cache.get(name)) for name in ("used", "unused")] == [True, False]


def test_the_command(builds, capsys):
    count = builds()
    for arguments, left in (([], len(kernel_cache.entries())), (["--clear"], 0)):
        with pytest.raises(SystemExit, match="0"):
            cli.main(["cache", *arguments])
        assert f"has {left} entries" in capsys.readouterr().out
    assert builds() == count


def test_the_progress_counts_kernels(builds):
    reports = []
    with progress.listening(lambda *report: reports.append(report)):
        count = builds()
    counted = [(done, total) for what, done, total in reports if what == "Compiling kernels"]
    assert counted == [(done, count) for done in range(count + 1)]


def test_two_processes_share_it_while_a_third_clears_it(builds, tmp_path):
    code = """
        import sys; sys.modules["torch"] = None
        import tvm_ext
        from support import graphs, serving
        x = graphs.random(*serving.SHAPE)
        for factor in range(2, 5):
            graphs.assert_close(tvm_ext.compile(serving.scaling(factor)).run(x), [x * factor])
    """
    with ThreadPoolExecutor(2) as starter:
        both = [starter.submit(serving.python, code) for _ in range(2)]
        while wait(both, 0.3).not_done:
            kernel_cache.trim(-1)
    assert [each.result() for each in both] == ["", ""]


def test_running_needs_no_compiler_and_no_linker(tmp_path):
    code = """
        import sys; sys.modules["torch"] = None
        import tvm_ext
        from support import graphs, serving
        x = graphs.random(*serving.SHAPE)
        graphs.assert_close(tvm_ext.compile(serving.scaling(2)).run(x), [x * 2])
        print(tvm_ext.load(serving.RELEASED).run([-1.0, 2.0, 3.0])[0])
    """
    assert serving.python(code, PATH="", TVM_EXT_CACHE=str(tmp_path)) == "[0. 2. 6.]"


def test_a_cache_with_room_is_not_listed(builds, monkeypatch):
    monkeypatch.setattr(kernel_cache, "entries", lambda: pytest.fail("That takes seconds."))
    assert builds() > 0
