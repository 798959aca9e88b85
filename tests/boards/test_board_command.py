"""`tvm-ext board`, as a user runs it."""

import contextlib
import signal
import subprocess
import sys

import pytest
from support import boards as lab

from tvm_ext import boards

BOARD = [sys.executable, "-c", "from tvm_ext.cli import main; main()", "board"]


@contextlib.contextmanager
def offering(*arguments):
    """The command's process and its tracker's address, once it is ready."""
    command = [*BOARD, *map(str, arguments), "--rpc-tracker", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith("Ready"))
            yield process, ready.split()[3]
        finally:
            process.kill()


def test_emulate_and_list():
    key = lab.unique_key()
    with offering("emulate", "--key", key, "--cpu", "raspberry-pi-3") as (process, tracker):
        listing = subprocess.check_output([*BOARD, "list", "--rpc-tracker", tracker], text=True)
        assert f"{key}: 1 of 1 free, 1 emulated" in listing
        assert "raspberry-pi-3" in listing
        process.terminate()
        assert process.wait(60) == 0
    assert lab.servers(key) == []


@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_ssh_leaves_nothing_however_it_ends(ending):
    key = lab.unique_key()
    with lab.sshd() as sshd:
        arguments = ("ssh", "board", "--key", key, "-F", sshd.config, "--timeout", 60)
        with offering(*arguments) as (process, tracker), boards.connect(tracker, key):
            assert sshd.tunnels() and lab.servers(key) and list(sshd.tmp.iterdir())
            process.send_signal(ending)
            lab.wait_until(lambda: not lab.servers(key))
        lab.wait_until(lambda: not (sshd.tunnels() or sshd.logins()))
        assert list(sshd.tmp.iterdir()) == []


@pytest.mark.full
def test_an_error_is_two_lines():
    command = [*BOARD, "list", "--rpc-tracker", f"127.0.0.1:{lab.free_port()}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert "No RPC tracker answers" in done.stderr
    assert len(done.stderr.splitlines()) == 2
