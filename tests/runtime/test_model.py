"""Running, saving and loading."""

import concurrent.futures
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import graphs
from support.graphs import conv, module
from tvm import relax

import tvm_ext
from tvm_ext.hardware import probe
from tvm_ext.native import toolchain

X, Y = graphs.random(1, 3, 6, 7), graphs.random(1, 4, 6, 7)


def adder():
    return module(lambda x, y: relax.Tuple([conv(x, 3, 4) + y, y]), x=X.shape, y=Y.shape)


@pytest.fixture(scope="module")
def model():
    return graphs.compile_checked(adder())


def test_inputs_by_position_name_or_mapping_in_any_float_form(model):
    expected = model.run(X, Y)
    strided = np.asfortranarray(X.astype(">f8"))
    for outputs in (model.run(strided, y=Y.tolist()), model.run({"y": Y, "x": X})):
        np.testing.assert_array_equal(outputs, expected)


def test_outputs_survive_the_next_run(model):
    first = model.run(X, Y)
    kept = [each.copy() for each in first]
    model.run(-X, -Y)
    np.testing.assert_array_equal(first, kept)


def test_a_large_output_is_used_again_only_once_no_view_of_it_is_left():
    row = np.arange(4096, dtype="float32")
    model = tvm_ext.compile(module(lambda x, y: x + y, x=(2048, 1), y=row.shape))

    def run(number):
        return model.run(np.full((2048, 1), number, "float32"), row)[0]

    first = run(1)
    address, view = first.ctypes.data, first[5:].T[:, 0]
    del first
    second = run(2)
    np.testing.assert_array_equal([view, second[0]], [row + 1, row + 2])
    del view
    third = run(3)
    assert third.ctypes.data == address and third.flags.writeable
    np.testing.assert_array_equal([second[-1], third[-1]], [row + 2, row + 3])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, "No value for 'y'"),
        ((X, Y, Y), {}, "3 inputs were given"),
        ((X,), {"why": Y}, "no input 'why'"),
        ((X, Y), {"x": X}, "both by position and by name"),
        ((X[0], Y), {}, "batch axis"),
        ((X.transpose(0, 2, 3, 1), Y), {}, "another order"),
        ((X.astype("uint8"), Y), {}, "is uint8, but the model takes float32"),
    ],
)
def test_bad_inputs(model, args, kwargs, message):
    with pytest.raises(tvm_ext.Error, match=message):
        model.run(*args, **kwargs)


def test_threads_may_share_a_model(model):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: model.run(X, Y + k)[1], range(40)))
    np.testing.assert_array_equal(results, [Y + k for k in range(40)])


def test_memory_is_flat_over_a_thousand_runs():
    mod = module(lambda x: conv(conv(x, 3, 32), 32, 32), x=(1, 3, 48, 48))
    model, (x,) = tvm_ext.compile(mod), graphs.inputs_for(mod)
    sizes = []
    for runs in (20, 1000):
        for _ in range(runs):
            model.run(x)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 2**20


def test_save_and_load_quietly(model, tmp_path, capfd):
    path = tmp_path / "é my net.bin"
    expected = model.run(X, Y)
    model.save(path)
    loaded = tvm_ext.load(path)
    loaded.save(tmp_path / "copy.so")
    np.testing.assert_array_equal(tvm_ext.load(tmp_path / "copy.so").run(X, y=Y), expected)
    assert (loaded.explain(), loaded.signature) == (model.explain(), model.signature)
    assert sorted(os.listdir(tmp_path)) == ["copy.so", path.name]  # noqa: PTH208
    assert capfd.readouterr() == ("", "")


def test_loading_a_path_again_gives_the_new_model(tmp_path):
    models = []
    for factor in (2, 3):
        scaled = module(lambda x, factor=factor: x * graphs.number(factor), x=(1,))
        tvm_ext.compile(scaled).save(tmp_path / "net.so")
        models.append(tvm_ext.load(tmp_path / "net.so"))
    assert [each.run([1.0])[0].item() for each in models] == [2, 3]


def test_a_format_1_file_still_opens():
    loaded = tvm_ext.load(Path(__file__).parents[1] / "data" / "saved_format_1.so")
    np.testing.assert_array_equal(loaded.run(x=[-1.0, 2.0, 3.0])[0], [0, 2, 6])
    assert "relu.vector" in loaded.explain()


def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch):
    path = tmp_path / "net.so"
    path.write_bytes(b"old")
    monkeypatch.setattr(toolchain, "linker", lambda arch: ["false"])
    with pytest.raises(tvm_ext.Error, match="false failed"):
        model.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])
    for unwritable in (tmp_path, tmp_path / "no" / "net.so", "/dev/null"):
        with pytest.raises(tvm_ext.Error, match="Cannot write"):
            model.save(unwritable)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"", "not a saved model"),
        (lambda whole: whole[:20], "truncated"),
        (lambda whole: whole[:-100], "truncated"),
        (lambda whole: whole.replace(b'{"format": 1', b'{"format": 7'), "Upgrade"),
        (lambda whole: whole.replace(b"TVM_EXT_MANIFEST", b"SOMETHING_ELSE__"), "did not save"),
    ],
)
def test_damaged_files(model, tmp_path, damage, message):
    model.save(path := tmp_path / "net.so")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.load(path)


def test_code_for_another_cpu_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "host_cpuinfo", lambda: "flags : sse sse2 pni\n")
    for target, message in (("raspberry-pi-4", "compiled for aarch64"), ("avx512", "avx512f")):
        model = tvm_ext.compile(adder(), target)
        model.save(tmp_path / "net.so")
        with pytest.raises(tvm_ext.Error, match=message):
            model.run(X, Y)
        with pytest.raises(tvm_ext.Error, match=message):
            tvm_ext.load(tmp_path / "net.so")
