"""A board that is reachable only by SSH.

One connection carries two forwards, each from loopback to loopback: the server reaches the tracker
through the remote one, and clients reach the server through the local one.
"""

import contextlib
import re
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator

from tvm_ext._tvm import rpc
from tvm_ext.boards import bootstrap, facts
from tvm_ext.boards.description import Description
from tvm_ext.boards.login import Login
from tvm_ext.boards.process import BoardProcess, EndedError
from tvm_ext.boards.session import check_seconds
from tvm_ext.boards.supervisor import Board, check_key, supervise
from tvm_ext.boards.tracker import Membership
from tvm_ext.hardware.cpus import architecture
from tvm_ext.native.runtime import ARCHITECTURES
from tvm_ext.support.errors import Error
from tvm_ext.support.files import PathLike

# Below the ports that Linux hands out by itself.
_BOARD_PORTS = range(20000, 32000)
_PORT_ATTEMPTS = 3
_PORT_CLASH = r"port forwarding failed|cannot listen (on|to) port"
# ssh takes 2 MB of an upload at once, and a slow link may need this long to deliver it.
_UPLOAD_SECONDS = 120


@contextlib.contextmanager
def ssh(
    host: str,
    key: str,
    *,
    tracker: str | None = None,
    port: int | None = None,
    identity: PathLike | None = None,
    jump: str | None = None,
    config: PathLike | None = None,
    timeout: float = 15,
) -> Iterator[Board]:
    """Offer the machine at `host` ("USER@HOST") under `key` until the block ends.

    `tracker` is the "HOST:PORT" to join or to start; without it, a new tracker takes a free
    loopback port. `port`, `identity`, `jump` and `config` are ssh's -p, -i, -J and -F. The login
    may take `timeout` seconds.
    """
    check_key(key)
    check_seconds("timeout", timeout)
    login = Login(host, port, identity, jump, config)

    def launch(
        membership: Membership, stopping: threading.Event
    ) -> tuple[BoardProcess, Description]:
        # Each attempt takes new ports, since a lost connection may hold the old ones for minutes.
        for _ in range(_PORT_ATTEMPTS):
            try:
                return _open(login, key, membership, stopping, timeout)
            except EndedError as ended:
                output = str(ended)
            if not re.search(_PORT_CLASH, output):
                break
        raise login.explain(output)

    with supervise(launch, key, tracker) as board:
        yield board


def _open(
    login: Login, key: str, membership: Membership, stopping: threading.Event, timeout: float
) -> tuple[BoardProcess, Description]:
    client_port, (server_port, tracker_port) = _free_port(), _board_ports()
    forwards = ["-L", f"127.0.0.1:{client_port}:127.0.0.1:{server_port}"]
    forwards += ["-R", f"127.0.0.1:{tracker_port}:{membership.address}"]
    command = login.command(forwards, timeout)
    process = BoardProcess(command, stopping, env={"SSH_ASKPASS_REQUIRE": "never"})
    try:
        process.send(bootstrap.script(key, server_port, client_port, tracker_port), timeout)
        description = _hear_facts(process, login.host, timeout)
        arch = description.cpu.arch
        introduction = f"{description.to_json()}\n".encode()
        process.send(introduction + bootstrap.server_payload(arch), _UPLOAD_SECONDS)
        if process.receive(_UPLOAD_SECONDS)[0] == "old-libraries":
            process.send(bootstrap.system_payload(arch), _UPLOAD_SECONDS)
            process.receive(_UPLOAD_SECONDS)
        # ssh learns that a local forward is forbidden only when it is first used.
        if not rpc.answers_rpc(client_port, timeout):
            raise process.ended("the server does not answer through the tunnel")
    except BaseException:
        process.close()
        raise
    return process, description


def _hear_facts(process: BoardProcess, host: str, timeout: float) -> Description:
    files: dict[str, str] = defaultdict(str)
    said: dict[str, str] = {}
    while "machine" not in said:
        word, rest = process.receive(timeout)
        said[word] = rest
        if word == "file":
            path, _, line = rest.partition(":")
            files[path] += f"{line}\n"
        elif word == "exposed":
            raise Error(
                f"{host} opens forwarded ports to its whole network, which could then run code.",
                "Set GatewayPorts to no or clientspecified in its sshd_config.",
            )
    system, _, machine = said["machine"].partition(" ")
    if system != "Linux" or architecture(machine) not in ARCHITECTURES:
        raise Error(
            f"{host} runs {system} on {machine}, and the server needs Linux on AArch64 or x86-64.",
            "If its CPU is 64-bit, install a 64-bit system.",
        )
    return facts.describe(machine, files.__getitem__, said.get("threads", ""))


def _free_port() -> int:
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        return int(placeholder.getsockname()[1])


def _board_ports() -> list[int]:
    # Not `random`, which a seeded program would make repeat for every board.
    return secrets.SystemRandom().sample(_BOARD_PORTS, 2)
