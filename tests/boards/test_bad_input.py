"""Mistakes that are caught before any board is involved, and wrong trackers."""

import socket
import subprocess
import threading

import pytest
from support import boards as lab

import tvm_ext
from tvm_ext import boards
from tvm_ext.boards.login import Login


@pytest.fixture
def no_processes(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **_: pytest.fail(f"ran {args}"))


@pytest.mark.usefixtures("no_processes")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"host": host}, "not an SSH host")
            for host in ("-oProxyCommand=id", "-v@a", "me@-v", "a b", "a;id", "$(id)", "a\n", "")
        ),
        ({"host": "me@localhost:22"}, "--port"),
        *(({"key": key}, "board's key") for key in ("", "a b", "a:b", "-k", "a'b", "é", "k\n")),
        *(({"jump": jump}, "not a jump host") for jump in ("-v", "a,-v", "a b", "`id`", "")),
        *(({"port": port}, "not a port") for port in (0, 65536, "22 -v")),
        *(({"timeout": limit}, "positive") for limit in (0, -1, float("nan"), float("inf"))),
        *(({"tracker": t}, "HOST:PORT") for t in ("9190", "localhost", "localhost:99999", "-v:1")),
        ({"tracker": "0.0.0.0:9190"}, "whole network"),
        ({"identity": "-v"}, "does not exist"),
        ({"config": "absent"}, "does not exist"),
    ],
)
def test_bad_arguments_never_reach_ssh(arguments, message):
    arguments = {"host": "localhost", "key": "k", **arguments}
    with pytest.raises(tvm_ext.Error, match=message), boards.ssh(**arguments):
        pass


def test_a_config_path_that_a_shell_would_expand_is_refused(tmp_path):
    (tmp_path / "$(id)").touch()
    with pytest.raises(tvm_ext.Error, match="to a shell"):
        Login("localhost", config=tmp_path / "$(id)")


def test_odd_file_names_stay_file_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-o key").touch()
    command = Login("me@::1", identity="-o key").command([], 5)
    assert command[command.index("-i") + 1] == str(tmp_path / "-o key")
    assert command[-3:] == ["--", "me@::1", "sh"]
    assert not any("HostKey" in word or "KnownHosts" in word for word in command)


def test_only_aarch64_is_emulated():
    with pytest.raises(tvm_ext.Error, match="Only AArch64"), boards.emulate("k", cpu="avx2"):
        pass


def test_a_missing_emulator_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tvm_ext.Error, match="install qemu-user"), boards.emulate("k"):
        pass


def test_an_absent_tracker():
    with pytest.raises(tvm_ext.Error, match="No RPC tracker answers"):
        boards.connect(f"127.0.0.1:{lab.free_port()}", "k")


def test_a_tracker_port_that_another_program_has():
    with socket.create_server(("127.0.0.1", 0)) as other:

        def greet():
            with other.accept()[0] as caller:
                caller.sendall(b"220 mail is ready\r\n")
                caller.recv(4)

        threading.Thread(target=greet, daemon=True).start()
        tracker = f"127.0.0.1:{other.getsockname()[1]}"
        with pytest.raises(tvm_ext.Error, match=r"Cannot join.*another program"):
            boards.emulate("k", tracker=tracker).__enter__()


def test_an_unknown_key_lists_the_known_ones(board):
    with pytest.raises(tvm_ext.Error, match=f"no board with the key 'pi'.\n.*Known: {board.key}"):
        boards.connect(board.tracker, "pi")


def test_a_board_that_left_is_reported(board):
    with lab.emulated_board("visitor", tracker=board.tracker):
        pass
    with pytest.raises(tvm_ext.Error, match=f"has left(.|\n)*Known: {board.key}"):
        boards.connect(board.tracker, "visitor", timeout=0.5)
