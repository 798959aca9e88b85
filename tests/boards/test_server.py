"""The native RPC server, under qemu and behind TVM's tracker."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import boards as lab

import tvm_ext
from tvm_ext import boards
from tvm_ext._tvm import rpc
from tvm_ext.boards.tracker import parse_address, summary
from tvm_ext.hardware import probe


def assert_usable(board, load_kernels):
    with board.connect() as session:
        assert load_kernels(session.remote, "aarch64")["twice"](21) == 42


def test_describes_itself(board):
    with board.connect() as session:
        assert session.emulated and board.emulated
        assert session.cpu == board.cpu
        assert (session.cpu.arch, session.cpu.mcpu) == ("aarch64", "cortex-a72")
        assert session.remote.get_function("runtime.NumThreads")() == probe.thread_count()


def test_obeys_tvm_num_threads(monkeypatch):
    threads = os.cpu_count() + 1
    monkeypatch.setenv("TVM_NUM_THREADS", str(threads))
    with lab.emulated_board() as board, board.connect() as session:
        assert session.remote.get_function("runtime.NumThreads")() == threads


def test_a_crash_costs_one_session(board, load_kernels):
    server = lab.servers(board.key)[0]
    session = board.connect()
    with pytest.raises(tvm_ext.Error, match=r"crashed.*Segmentation fault"), session.guard():
        load_kernels(session.remote, "aarch64")["crash"]()
    assert session.closed
    assert_usable(board, load_kernels)
    assert server.is_running()


def test_a_loop_ends_at_the_session_timeout(board, load_kernels):
    session = board.connect(session_timeout=2)
    with pytest.raises(tvm_ext.Error, match="limit of 2 s"), session.guard():
        load_kernels(session.remote, "aarch64")["spin"]()
    assert_usable(board, load_kernels)


def test_a_loop_ends_when_its_client_leaves(board, load_kernels):
    session = board.connect(session_timeout=None)
    spin = load_kernels(session.remote, "aarch64")["spin"]
    threading.Timer(0.5, session.close).start()
    with pytest.raises(tvm_ext.Error, match="Lost the connection"), session.guard():
        spin()
    assert_usable(board, load_kernels)


def test_ctrl_c_interrupts_a_loop(board, load_kernels):
    session = board.connect(session_timeout=30)
    spin = load_kernels(session.remote, "aarch64")["spin"]
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    started = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt), session.guard():
            threading.Timer(1, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            spin()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert session.closed and time.monotonic() - started < 20
    assert_usable(board, load_kernels)


def test_a_limit_that_falls_between_calls_is_explained(board):
    session = board.connect(session_timeout=0.5)
    board.connect().close()
    with pytest.raises(tvm_ext.Error, match=r"limit of 0\.5 s"), session.guard():
        session.remote.upload(bytearray(1 << 20), "late")


def test_an_ordinary_error_keeps_the_session(board, load_kernels):
    with board.connect() as session:
        with pytest.raises(tvm_ext.Error, match="no linker"), session.guard():
            session.remote.load_module("objects.tar")
        assert load_kernels(session.remote, "aarch64")["twice"](2) == 4


def test_uploads_go_with_their_session_and_the_folder_with_the_board():
    with lab.emulated_board() as board:
        with board.connect() as session:
            session.remote.upload(bytearray(b"secret"), "file")
            path = Path(session.remote.get_function("tvm.rpc.server.workpath")("file"))
            assert path.read_bytes() == b"secret"
        lab.wait_until(lambda: not path.exists())
    assert not path.parents[1].exists()


def test_a_ticket_that_nobody_uses_is_replaced(board, load_kernels):
    lost = rpc.request_ticket(parse_address(board.tracker), board.key, 30)
    assert_usable(board, load_kernels)
    with pytest.raises(OSError, match="did not accept"):
        rpc.open_session(*lost, 0, 30)


def test_stray_callers_do_no_harm(board, load_kernels):
    port = summary(board.tracker)["server_info"][0]["addr"][1]
    for noise in (b"", b"GET / HTTP/1.1\r\n\r\n", b"\x71\xf2\x0f\x00\xff\xff\xff\xff"):
        with socket.create_connection(("127.0.0.1", port)) as stray:
            stray.sendall(noise)
    assert_usable(board, load_kernels)


def test_listens_on_loopback_only(board):
    listening = [
        connection.laddr
        for process in (psutil.Process(), *lab.servers(board.key))
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) >= 2
    assert {address.ip for address in listening} == {"127.0.0.1"}


def test_a_killed_server_comes_back(board, load_kernels):
    server = lab.servers(board.key)[0]
    server.kill()
    lab.wait_until(lambda: not server.is_running())
    assert_usable(board, load_kernels)


def test_boards_share_a_key(board):
    with lab.emulated_board(board.key, tracker=board.tracker, cpu="neoverse-n1"):
        (entry,) = boards.pool(board.tracker)
        assert (entry.key, len(entry.cpus), entry.free, entry.emulated) == (board.key, 2, 2, 2)
        with board.connect() as first, board.connect() as second:
            assert {first.cpu.name, second.cpu.name} == {"cortex-a72", "neoverse-n1"}
            assert boards.pool(board.tracker)[0].free == 0
            started = time.monotonic()
            with pytest.raises(tvm_ext.Error, match=r"became free in 0\.5 s"):
                board.connect(timeout=0.5)
            assert time.monotonic() - started < 10
        # The request that gave up must not have swallowed a board.
        lab.wait_until(lambda: boards.pool(board.tracker)[0].free == 2)


def test_a_board_outlives_the_tracker_that_it_joined(load_kernels):
    host = lab.emulated_board("first")
    tracker = host.__enter__().tracker
    with lab.emulated_board("second", tracker=tracker) as board:
        host.__exit__(None, None, None)

        def keys():
            try:
                return [entry.key for entry in boards.pool(tracker) if entry.free]
            except tvm_ext.Error:
                return []

        assert lab.wait_until(keys) == ["second"]
        assert_usable(board, load_kernels)


def test_a_stock_client_can_use_it(board):
    program = """
import sys, numpy, tvm, tvm.rpc
assert "tvm_ext" not in sys.modules
tracker = tvm.rpc.connect_tracker("127.0.0.1", int(sys.argv[1]))
print(tracker.text_summary())
for _ in range(2):
    remote = tracker.request(sys.argv[2], session_timeout=60)
    print(tvm.runtime.tensor(numpy.arange(4, dtype="int32"), remote.cpu()).numpy())
    del remote
"""
    command = [sys.executable, "-c", program, board.tracker.split(":")[1], board.key]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert f"server:{board.key}" in output
    assert output.count("[0 1 2 3]") == 2
