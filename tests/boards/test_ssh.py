"""Boards behind a real sshd."""

import getpass
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import boards as lab
from support import small_model

import tvm_ext
from tvm_ext import boards
from tvm_ext.boards import tunnel
from tvm_ext.hardware import probe


def assert_nothing_left(sshd, key):
    lab.wait_until(lambda: not (sshd.tunnels() or lab.servers(key) or sshd.logins()))
    assert list(sshd.tmp.iterdir()) == []


def assert_usable(board, load_kernels):
    with board.connect() as session:
        assert load_kernels(session.remote, board.cpu.arch)["twice"](21) == 42


def refusal(sshd, **options):
    """The error of a board that must not start."""
    key = lab.unique_key()
    with pytest.raises(tvm_ext.Error) as raised, sshd.board(key, **options):
        pass
    assert_nothing_left(sshd, key)
    assert len(str(raised.value).splitlines()) == 2
    return str(raised.value)


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)


def test_a_model_runs_on_a_board_that_only_ssh_reaches():
    key, feed = lab.unique_key(), small_model.inputs()
    with lab.sshd(isolate=True) as sshd:
        with sshd.board(key) as board, board.connect() as session:
            assert not session.emulated
            assert (board.cpu.arch, board.cpu.l1) == (probe.host_arch(), probe.host_cpu().l1)
            model = tvm_ext.compile(small_model.onnx_path(), target=board.target)
            small_model.check(session.load(model).run(**feed), feed)

            server = lab.servers(key)[0]
            if sshd.isolated:
                networks = {Path(f"/proc/{p}/ns/net").readlink() for p in (server.pid, os.getpid())}
                assert len(networks) == 2
                with pytest.raises(ConnectionRefusedError):
                    socket.create_connection(("127.0.0.1", sshd.port))
        assert_nothing_left(sshd, key)


@pytest.mark.parametrize("victim", ["tunnel", "server"])
def test_a_kill_in_mid_run_is_reported_and_mended(victim):
    key, feed = lab.unique_key(), small_model.inputs()
    with lab.sshd(isolate=True) as sshd:
        with ThreadPoolExecutor(1) as background, sshd.board(key) as board:
            with board.connect() as session:
                model = session.load(small_model.saved("host"))
                server, worker = lab.servers(key)
                before = worker.cpu_times().user
                endless = background.submit(model.time, feed, 10**8)
                lab.wait_until(lambda: worker.cpu_times().user > before + 0.1)
                (sshd.tunnels()[0] if victim == "tunnel" else server).kill()
                killed = time.monotonic()
                with pytest.raises(tvm_ext.Error, match=f"Lost the connection to board {key}"):
                    endless.result(timeout=15)
            with board.connect(timeout=15) as session:
                assert time.monotonic() - killed < 15
                small_model.check(session.load(small_model.saved("host")).run(**feed), feed)
        assert_nothing_left(sshd, key)


def test_an_idle_client_does_not_keep_a_dead_board_from_returning(load_kernels):
    key = lab.unique_key()
    with lab.sshd() as sshd:
        with sshd.board(key) as board, board.connect():
            lab.servers(key)[0].kill()
            assert_usable(board, load_kernels)
        assert_nothing_left(sshd, key)


@pytest.mark.full
def test_a_link_that_falls_silent_is_replaced(load_kernels):
    key = lab.unique_key()
    with lab.sshd() as sshd:
        with sshd.board(key) as board, board.connect() as session:
            twice = load_kernels(session.remote, board.cpu.arch)["twice"]
            frozen = [process for process in sshd.logins() if process.name().startswith("sshd")]
            try:
                for process in frozen:
                    process.suspend()
                with pytest.raises(tvm_ext.Error, match="Lost the connection"), session.guard():
                    twice(1)
                assert_usable(board, load_kernels)
            finally:
                for process in frozen:
                    process.kill()
        assert_nothing_left(sshd, key)


def test_both_ends_listen_on_loopback_only():
    with lab.sshd() as sshd, sshd.board(lab.unique_key()):
        for side in (sshd.tunnels(), sshd.logins()):
            connections = [each for process in side for each in process.net_connections()]
            addresses = {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
            assert addresses == {"127.0.0.1"}


def test_port_identity_and_jump_host(load_kernels, tmp_path):
    key = lab.unique_key()
    with lab.sshd() as gateway, lab.sshd() as sshd:
        with (gateway.folder / "known_hosts").open("a") as known:
            known.write((sshd.folder / "known_hosts").read_text())
        identity = (sshd.folder / "identity").rename(tmp_path / "my key")
        options = {"port": sshd.port, "identity": identity, "jump": "board", "timeout": 60}
        host = f"{getpass.getuser()}@127.0.0.1"
        with boards.ssh(host, key, config=gateway.config, **options) as board:
            assert gateway.logins()
            assert_usable(board, load_kernels)
        assert_nothing_left(sshd, key)
        assert_nothing_left(gateway, key)


def test_busy_ports_on_the_board_are_avoided(monkeypatch, load_kernels):
    with socket.create_server(("127.0.0.1", 0)) as busy, lab.sshd() as sshd:
        taken, free = busy.getsockname()[1], lab.free_port
        choices = [[free(), free()], [taken, free()], [free(), taken]]
        monkeypatch.setattr(tunnel, "_board_ports", choices.pop)
        with sshd.board(lab.unique_key()) as board:
            assert_usable(board, load_kernels)
        assert choices == []


def test_a_board_with_old_libraries_and_a_chatty_login(tmp_path, load_kernels):
    # A libstdc++ that lacks every symbol is as old as one can be.
    library = tmp_path / "libstdc++.so.6"
    subprocess.run(["gcc", "-shared", "-x", "c", "/dev/null", "-o", library], check=True)
    program(tmp_path, "sh", f"printf Welcome; LD_LIBRARY_PATH={tmp_path} exec /bin/sh")
    with lab.sshd(path=tmp_path) as sshd, sshd.board(lab.unique_key()) as board:
        assert list(sshd.tmp.glob("*/system/libstdc++.so.6"))
        assert_usable(board, load_kernels)


def test_a_board_with_dropbear_and_busybox():
    key, feed = lab.unique_key(), small_model.inputs()
    with lab.dropbear() as sshd:
        with sshd.board(key) as board, board.connect() as session:
            assert Path(lab.servers(key)[0].parent().exe()).name == "busybox"
            assert board.cpu.l1 == probe.host_cpu().l1
            small_model.check(session.load(small_model.saved("host")).run(**feed), feed)
        assert_nothing_left(sshd, key)


def test_an_aarch64_board_with_no_libraries_of_its_own(tmp_path):
    # This board says that it is AArch64, and runs the loader that it is sent under qemu.
    program(tmp_path, "uname", "echo Linux aarch64")
    program(tmp_path, "loader", 'exec qemu-aarch64 "$0.real" "$@"')
    loader = "system/ld-linux-aarch64.so.1"
    swap = f"mv {loader} {loader}.real && cp {tmp_path}/loader {loader}"
    program(tmp_path, "tar", f'/bin/tar "$@" && if [ -d system ]; then {swap}; fi')
    key, feed = lab.unique_key(), small_model.inputs()
    with lab.sshd(isolate=True, path=tmp_path) as sshd:
        with sshd.board(key) as board, board.connect() as session:
            assert session.cpu.arch == "aarch64"
            small_model.check(session.load(small_model.saved("raspberry-pi-4")).run(**feed), feed)
        assert_nothing_left(sshd, key)


def test_a_wrong_architecture(tmp_path):
    program(tmp_path, "uname", "echo Linux armv7l")
    with lab.sshd(path=tmp_path) as sshd:
        assert "runs Linux on armv7l" in refusal(sshd)


def test_a_refused_login():
    with lab.sshd("AuthorizedKeysFile none") as sshd:
        assert "refused the login" in refusal(sshd)


def test_host_keys_are_checked(tmp_path):
    with lab.sshd() as sshd:
        known = sshd.folder / "known_hosts"
        known.write_text("")
        assert "is not known" in refusal(sshd)
        assert known.read_text() == ""
        known.write_text(f"[127.0.0.1]:{sshd.port} {lab.make_key(tmp_path / 'other')}")
        assert "has changed" in refusal(sshd)


@pytest.mark.parametrize("allowed", ["local", "remote"])
def test_forbidden_forwarding(allowed):
    with lab.sshd(f"AllowTcpForwarding {allowed}") as sshd:
        assert "AllowTcpForwarding" in refusal(sshd)


def test_an_sshd_that_would_expose_the_tracker():
    with lab.sshd("GatewayPorts yes", isolate=True) as sshd:
        if not sshd.isolated:
            pytest.skip("without a network namespace, this would open a port to the real network")
        assert "GatewayPorts" in refusal(sshd)


def test_unreachable_hosts_fail_in_time():
    with lab.sshd() as sshd, socket.create_server(("127.0.0.1", 0)) as silent:
        assert "Connection refused" in refusal(sshd, port=lab.free_port())
        started = time.monotonic()
        assert "timed out" in refusal(sshd, port=silent.getsockname()[1], timeout=1)
        assert time.monotonic() - started < 10
