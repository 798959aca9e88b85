"""One model with named sizes: its rules, its file, and each way to run it."""

import ctypes
import shlex
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tvm
from support import boards as lab
from support import standalone, tuning
from support.onnx_models import normal
from support.open_models import (
    REFUSED,
    SHAPES,
    TRIED,
    check_from_c,
    check_skipping,
    skipping,
)
from support.references import assert_match, onnx_runtime
from tvm import relax

import tvm_ext
from tvm_ext import autotvm, deploy


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tvm_ext.compile(skipping(), shapes=SHAPES).save(
        path := tmp_path_factory.mktemp("open") / "m.so"
    )
    return path


def test_one_file_serves_threads_that_each_have_another_size(path):
    model = tvm_ext.load(path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda shape: check_skipping(model.run, shape), TRIED * 3))
    assert model.signature.inputs[0].shape == ("n", 3, "h", "w")
    assert "h: typically 24, at most 500" in model.explain()
    assert " tvm " not in model.explain()


def test_a_single_image_is_joined_in_place():
    model = tvm_ext.compile(skipping(), shapes={"x": (1, 3, "h=24", "w=32")})
    assert "concat.in_place" in model.explain()
    check_skipping(model.run, TRIED[0], TRIED[2], (1, 3, 4, 4))
    module = tvm_ext.import_model(skipping(), {"x": (1, 3, "h=24", "w=32")})
    main = relax.VirtualMachine(tvm.compile(module, tvm_ext.target("host")), tvm.cpu())["main"]
    check_skipping(lambda x: [it.numpy() for it in main(tvm.runtime.tensor(x))], TRIED[2])


@pytest.mark.parametrize(("shape", "message"), REFUSED)
def test_a_broken_rule_is_named(path, shape, message):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.load(path).run(normal(*shape))


def test_memory_is_that_of_the_largest_call(path):
    model = tvm_ext.load(path)
    tracemalloc.start()
    model.run(normal(1, 3, 200, 200))
    largest = tracemalloc.get_traced_memory()[0]
    for side in range(4, 200, 12):
        model.run(normal(1, 3, side, side))
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert largest > 2**20 and abs(kept - largest) < 2**16


def test_what_cannot_stay_open_is_refused():
    for model, options, message in [
        (skipping(), {"shapes": {"x": (1, 3, "h=22", "w")}}, "fails at the typical h=22"),
        (skipping(), {"shapes": {"x": (1, 3, "h=8", "h=12")}}, "both h=8 and h=12"),
        (skipping(), {"shapes": {"x": (1, "c=3", 8, 8)}}, "Conv node.*\n.*numbers in place"),
        (skipping(), {}, r"Or name them.*x:\[1,size1,size2,size3\]"),
    ]:
        with pytest.raises(tvm_ext.Error, match=message):
            tvm_ext.compile(model, **options)


def test_check_and_the_tuner_take_the_typical_sizes(tmp_path):
    onnx.save(skipping(), source := tmp_path / "net.onnx")
    assert tvm_ext.check(source, shapes=SHAPES).ok
    found = (
        autotvm.task.extract_from_program(source, "host", shapes=x)
        for x in (SHAPES, {"x": TRIED[0]})
    )
    opened, fixed = ([task.workload for task in tasks] for tasks in found)
    assert opened == fixed != []


def shaped(plan, run):
    """A function of an image, from C's two calls."""

    def call(x):
        given, found = np.int64(x.shape), [np.zeros(rank, "int64") for rank in (4, 2)]
        assert plan(standalone.addresses([given]), standalone.addresses(found)) == 0
        outputs = [np.empty(shape, "float32") for shape in found]
        assert run(*map(standalone.addresses, ([given], [x], outputs))) == 0
        return outputs

    return call


def test_the_c_interface(path, tmp_path):
    check_from_c(path, tmp_path)


def test_a_standalone_library_keeps_within_the_workspace_that_it_asks_for(tmp_path):
    deploy.export_standalone(skipping(), tmp_path, shapes=SHAPES)
    library, size = ctypes.CDLL(str(tmp_path / "libnet.so")), ctypes.c_size_t()
    task_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, task_type, ctypes.c_void_p)
    def parallel_for(pool, count, task, data):
        for index in range(count):
            task(data, index)

    def plan(given, found):
        return library.net_plan(given, 3, found, ctypes.byref(size))

    def run(*arguments):
        room = standalone.aligned(size.value + 2**16)
        workspace = ctypes.c_void_p(room.ctypes.data)
        status = library.net_run_shaped(*arguments, workspace, 3, parallel_for, None)
        assert (room[size.value :] == 255).all()
        return status

    check_skipping(shaped(plan, run), *TRIED)
    odd, found = np.int64([1, 3, 26, 32]), [np.zeros(4, "int64")] * 2
    assert plan(standalone.addresses([odd]), standalone.addresses(found)) == 2
    expected = onnx_runtime(skipping(), x := normal(*TRIED[0]))
    status, outputs = standalone.call(tmp_path, [x], expected)
    assert status == 0
    assert_match(outputs, expected, 1e-4)


@pytest.mark.full
def test_on_a_board():
    model = tvm_ext.compile(skipping(), "raspberry-pi-4", SHAPES)
    with lab.emulated_board(lab.unique_key()) as board, board.connect() as session:
        remote = session.load(model)
        check_skipping(remote.run, *TRIED)
        with pytest.raises(tvm_ext.Error, match="sizes"):
            remote.run(normal(1, 3, 26, 32))


@pytest.mark.full
def test_the_commands(tmp_path):
    onnx.save(skipping(), tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", normal(*TRIED[2]))

    def command(*arguments):
        return standalone.run(sys.executable, "-m", "tvm_ext", *arguments, cwd=tmp_path)

    flag = "--input-shapes", "x:[n,3,h=24,w=32]"
    command("compile", "net.onnx", *flag, "-o", "net.so")
    assert "[1, 2, 52, 12]" in command("run", "net.so", "--inputs", "x.npy")
    assert "h: typically 24" in command("explain", "net.so")
    assert "ONNX Runtime" in command("check", "net.onnx", *flag, "--inputs", "x.npy")
    told = command("bench", "net.onnx", *flag, "--rounds", "1", "--profile")
    assert "onnxruntime" in told and "layers take" in told


@pytest.mark.full
def test_what_is_tuned_applies(tmp_path, capsys):
    model, log = tuning.write_model(tmp_path / "net.onnx"), tmp_path / "log.jsonl"
    flag = "--input-shapes", "x:[n,16,h=12,w=10]"
    status, printed, _ = tuning.command(capsys, "tune", model, *flag, "-o", log, "--trials", 18)
    assert status == 0
    _, *arguments = shlex.split(printed.rpartition("Compile with: ")[2])
    assert tuning.command(capsys, *arguments, "-o", tmp_path / "net.so")[0] == 0
    tuned = tvm_ext.load(tmp_path / "net.so")
    assert tuned.explain().count("record in log.jsonl") == 3
    proto = onnx.load(model)
    for each in (*proto.graph.input, *proto.graph.output):
        each.type.tensor_type.ClearField("shape")
    for shape in ((1, 16, 12, 10), (2, 16, 1, 31)):
        assert_match(tuned.run(x := normal(*shape)), onnx_runtime(proto, x), 1e-4)
