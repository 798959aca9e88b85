"""Models through the tracker, on our server and on TVM's own."""

import os
import signal
import subprocess
import sys

import pytest
from support import boards as lab
from support import small_model

import tvm_ext
from tvm_ext import boards
from tvm_ext.hardware import probe


def test_runs_and_times_a_saved_model(board):
    with board.connect() as session:
        model = session.load(small_model.saved("raspberry-pi-4"))
        first, second = small_model.inputs(1), small_model.inputs(2)
        outputs = model.run(*first.values())
        small_model.check(model.run(**second), second)
        small_model.check(outputs, first)
        seconds = model.time(first, 3)
        assert len(seconds) == 3 and min(seconds) > 0
        assert len(model.time(list(first.values()), 1)) == 1

        with pytest.raises(tvm_ext.Error, match="image"):
            model.run(first["offset"], first["image"])
        with pytest.raises(tvm_ext.Error, match="runs is 0"):
            model.time(first, 0)
    with pytest.raises(tvm_ext.Error, match="is closed"):
        model.run(**first)


def test_a_model_for_another_cpu_is_refused(board, tmp_path):
    with board.connect() as session:
        with pytest.raises(tvm_ext.Error, match=r"for x86_64, but board .* is aarch64"):
            session.load(small_model.saved("avx2"))
        with pytest.raises(tvm_ext.Error, match=r"asimddp.* lacks"):
            session.load(small_model.saved("cortex-a76"))
        with pytest.raises(tvm_ext.Error, match=r"absent\.so"):
            session.load(tmp_path / "absent.so")
        assert not session.closed


def test_a_stock_server_is_a_board(board, load_kernels):
    command = [sys.executable, "-m", "tvm.exec.rpc_server", "--host=127.0.0.1", "--key=stock"]
    command += [f"--port={lab.free_port()}", "--port-end=65535", f"--tracker={board.tracker}"]
    server = subprocess.Popen(command, start_new_session=True)
    try:
        lab.wait_until(lambda: len(boards.pool(board.tracker)) == 2, 120)
        assert boards.pool(board.tracker)[1].cpus == (None,)
        for seed in range(2):
            with boards.connect(board.tracker, "stock") as session:
                assert (session.cpu.arch, session.emulated) == (probe.host_arch(), False)
                assert session.cpu.l1 == probe.host_cpu().l1
                feed = small_model.inputs(seed)
                small_model.check(session.load(small_model.saved("host")).run(**feed), feed)
        session = boards.connect(board.tracker, "stock", session_timeout=60)
        with pytest.raises(tvm_ext.Error, match="Lost the connection"), session.guard():
            load_kernels(session.remote, probe.host_arch())["crash"]()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
