"""`tvm-ext tune` from end to end: here, on emulated boards, and over SSH."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading

import numpy as np
import onnxruntime
import psutil
import pytest
from support import boards as lab
from support import graphs, relative_error, tuning
from support.tuning import command
from tvm import te

import tvm_ext
from tvm_ext import autotvm, boards
from tvm_ext.autotvm import timing
from tvm_ext.autotvm.record import ErrorNo, load_from_file

X = graphs.random(*tuning.SHAPE)
TVM_EXT = [sys.executable, "-m", "tvm_ext"]


def searched(log):
    """The log's trials, none of which may be a repeat."""
    records = [each for each in load_from_file(log) if not each.rematch]
    assert len({(each.key, str(each.knobs)) for each in records}) == len(records)
    return [each for each in records if each.error_no != ErrorNo.INSTANTIATION_ERROR]


def compile_afresh(printed, model, capsys):
    """Run the command that `tune` printed in a new process; `explain` must name the records."""
    library = model.with_suffix(".so")
    _, *arguments = shlex.split(printed.rpartition("Compile with: ")[2])
    subprocess.run([*TVM_EXT, *arguments, "-o", library], check=True, capture_output=True)
    layers = json.loads(command(capsys, "explain", library, "--json")[1])["layers"]
    reasons = [each["reason"] for each in layers if each["name"].startswith(("conv2d", "softmax"))]
    assert len(reasons) == 3
    assert all(reason.startswith("record in log.jsonl") for reason in reasons), reasons
    return library


def check(outputs, model):
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": X})
    assert relative_error(outputs[0], expected) < 5e-4


def test_a_model_is_tuned_here_and_the_same_command_adds_nothing(model, log, capsys):
    status, printed, _ = command(capsys, "tune", model, "-o", log, "--trials", 12)
    assert status == 0
    assert all(word in printed for word in ("conv2d_0", "softmax_0", "before", "after"))
    records = searched(log)
    assert len(records) == 12
    assert not any(each.error_no for each in records)
    assert {"conv2d.direct", "conv2d.winograd_f2x3"} <= {each.key.name for each in records}
    check(tvm_ext.load(compile_afresh(printed, model, capsys)).run(X), model)

    assert "0 trials" in command(capsys, "tune", model, "-o", log, "--trials", 12)[1]
    assert searched(log) == records
    assert "record in" in command(capsys, "explain", model, "--tuning-records", log)[1]
    np.save(inputs := log.with_name("x.npy"), X)
    outputs = log.with_name("y.npy")
    assert (
        command(capsys, "run", model, "--tuning-records", log, "-i", inputs, "-o", outputs)[0] == 0
    )
    check([np.load(outputs)], model)


@pytest.mark.parametrize("plevel", [1, 50])
def test_a_fast_and_wrong_template_never_wins(model, log, capsys, own_strategies, plevel):
    def compute(cfg, softmax, data):
        share = cfg.define_knob("share", [1 / 16, 0.0])
        return te.compute(data.shape, lambda *at: data(*at) * 0 + share)

    tuning.plant("softmax", "softmax.cheat", compute, plevel)
    arguments = ["-o", log, "--ops", "softmax", "--trials", 4, "--tuner", "random"]
    status, printed, _ = command(capsys, "tune", model, *arguments)
    assert status == 0
    assert "softmax.cheat gave a wrong output" in printed
    compiled = tvm_ext.compile(model, records=log)
    assert "softmax.cheat" not in graphs.implementations(compiled)
    check(compiled.run(X), model)


def test_if_every_trial_fails_the_command_says_why(model, log, capsys, own_strategies):
    for task in autotvm.task.extract_from_program(model, ops="softmax"):
        tuning.plant("softmax", task.name, lambda *_: tuning.misbehave("raise"), 10)
    status, _, errors = command(capsys, "tune", model, "-o", log, "--ops", "softmax")
    assert status == 1
    assert "Every trial failed" in errors
    assert "planted" in errors


@contextlib.contextmanager
def killing_a_board(monkeypatch, key, trial):
    """During that trial, the server that runs it is killed."""
    run_on, seen, lock = timing.run_on, [], threading.Lock()

    def run(session, heat):
        with lock:
            seen.append(session._handle.getpeername()[1])
            if len(seen) == trial:
                kill(seen[-1])
        return run_on(session, heat)

    def kill(port):
        def listens(server):
            with contextlib.suppress(psutil.NoSuchProcess):  # a session that has just ended
                return any(each.laddr.port == port for each in server.net_connections())

        for server in [each for each in lab.servers(key) if listens(each)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()

    with monkeypatch.context() as patch:
        patch.setattr(timing, "run_on", run)
        yield seen
    assert len(seen) > trial


@pytest.mark.parametrize("kind", ["emulated", "ssh"])
def test_two_boards_share_the_trials_and_one_is_killed(kind, model, log, capsys, monkeypatch):
    key = lab.unique_key()
    with contextlib.ExitStack() as stack:
        offer = lab.emulated_board if kind == "emulated" else stack.enter_context(lab.sshd()).board
        board = stack.enter_context(offer(key))
        stack.enter_context(offer(key, tracker=board.tracker))
        where = ["--rpc-tracker", board.tracker, "--rpc-key", key, "--tuner", "random"]
        with killing_a_board(monkeypatch, key, trial=5) as ports:
            status, printed, errors = command(
                capsys, "tune", model, "-o", log, "--trials", 9, *where
            )
        assert status == 0, errors
        assert len(set(ports[:5])) == 2
        records = searched(log)
        assert [each.error for each in records] == [""] * 9
        with board.connect() as session:
            check(session.load(compile_afresh(printed, model, capsys)).run(X), model)
    if kind == "emulated":
        assert "--target emulated:cortex-a72" in printed
        arguments = ["explain", model, "--target", "cortex-a72", "--tuning-records", log]
        with pytest.warns(tvm_ext.Notice, match="an emulated cortex-a72"):
            assert "record in" not in tvm_ext.compile(model, "cortex-a72", records=log).explain()
        assert "record in" not in command(capsys, *arguments)[1]


def test_unlike_boards_and_a_target_for_others_are_refused(model):
    key = lab.unique_key()
    with lab.emulated_board(key) as board:
        address = boards.tracker.parse_address(board.tracker)
        with pytest.raises(tvm_ext.Error, match="but board"):
            autotvm.RPCRunner(key, *address).machine(tvm_ext.target("cortex-a53"))
        other = lab.emulated_board(key, cpu="cortex-a53", tracker=board.tracker)
        with other, pytest.raises(tvm_ext.Error, match="not alike"):
            autotvm.RPCRunner(key, *address).board()


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.full)]
)
def test_an_interrupted_command_resumes_without_repeating(how, model, log, capsys):
    arguments = ["tune", str(model), "-o", str(log), "--tuner", "random", "--trials"]
    environment = os.environ | {"TMPDIR": str(log.parent)}
    with subprocess.Popen(
        [*TVM_EXT, *arguments, "1000"], env=environment, stderr=subprocess.PIPE, text=True
    ) as tuner:
        try:
            lab.wait_until(lambda: log.exists() and log.read_text().count("\n") >= 3, 120)
        finally:
            tuner.send_signal(how)
        errors = tuner.communicate()[1]
    assert tuner.returncode != 0
    assert "Traceback" not in errors
    assert how == signal.SIGKILL or "resumes" in errors
    before = searched(log)
    assert command(capsys, *arguments, len(before) + 3)[0] == 0
    assert searched(log)[:-3] == before


def test_a_budget_of_time_ends_the_search(model, log, capsys):
    assert command(capsys, "tune", model, "-o", log, "--minutes", 1e-6)[0] == 0
    assert len(searched(log)) == 1


def test_opencl_kernels_are_tuned_on_the_device(model, log, capsys):
    arguments = ["-o", log, "--target", "opencl", "--layers", "conv2d_1", "--trials", 2]
    status, _, errors = command(capsys, "tune", model, *arguments)
    assert status == 0, errors
    assert [each.error for each in searched(log)] == ["", ""]
    compiled = tvm_ext.compile(model, "opencl", records=log)
    assert "record in log.jsonl" in compiled.explain()
    check(compiled.run(X), model)


@pytest.mark.full
def test_bench_takes_records(model, log, capsys):
    command(capsys, "tune", model, "-o", log, "--trials", 4)
    arguments = ["--tuning-records", log, "--against", "onnxruntime", "--rounds", 1]
    status, _, errors = command(capsys, "bench", model, *arguments)
    assert status == 0
    assert "No record" not in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tuner", "xbg"], "Did you mean xgb"),
        (["--ops", "conv"], "Did you mean conv2d"),
        (["--ops", "dense"], "no layer to tune"),
        (["--layers", "conv2d_9"], "no layer 'conv2d_9'"),
        (["--minutes", "0"], "positive"),
        (["--timeout", "nan"], "positive"),
        (["--target", "cortex-a7"], "cannot run code for"),
        (["--rpc-key", "pi"], "go together"),
        (["-o", "."], "is a folder"),
    ],
)
def test_bad_input_gets_a_short_error(model, log, capsys, arguments, message):
    status, _, errors = command(capsys, "tune", model, "-o", log, *arguments)
    assert status == 1
    assert message in errors
    assert len(errors.partition("error: ")[2].splitlines()) == 2
    assert not log.exists()
