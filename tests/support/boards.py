"""Boards for tests: emulated ones, and this machine behind a real sshd with throw-away keys."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tvm_ext import boards


def free_port():
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        return placeholder.getsockname()[1]


def wait_until(condition, seconds=30):
    """The first true value of `condition()`; fails the test if there is none in time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def emulated_board(key="emulated", **options):
    """A context manager: an AArch64 board under qemu, with a tracker on a free loopback port."""
    return boards.emulate(key, **options)


def unique_key():
    """A key by which `servers` can tell one test's boards from another's."""
    return f"board-{secrets.token_hex(4)}"


def processes_with(*words):
    """The live processes that have each of `words` within some argument, oldest first."""
    found = [
        process
        for process in psutil.process_iter(["cmdline", "create_time"])
        if all(any(word in part for part in process.info["cmdline"] or ()) for word in words)
    ]
    return sorted(found, key=lambda process: (process.info["create_time"], process.pid))


def servers(key):
    """The RPC server under `key`, then its session if it has one."""
    return processes_with("board_server", key)


@dataclass(frozen=True)
class Sshd:
    """A running sshd, which the client configuration `config` calls "board"."""

    folder: Path
    port: int
    pid: int
    #: Whether it has a network of its own, so that only SSH reaches it.
    isolated: bool

    @property
    def config(self):
        return self.folder / "config"

    @property
    def tmp(self):
        """The board's TMPDIR."""
        return self.folder / "tmp"

    def board(self, key, **options):
        """A context manager: this machine as a board."""
        return boards.ssh("board", key, **{"config": self.config, "timeout": 60, **options})

    def tunnels(self):
        """The ssh clients that carry a board of this sshd."""
        return processes_with(str(self.config), "ExitOnForwardFailure")

    def logins(self):
        """Every process that a login has started."""
        return psutil.Process(self.pid).children(recursive=True)


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


@contextlib.contextmanager
def sshd(*settings, isolate=False, path=None):
    """Run an sshd with extra `settings`, and the folder `path` first in its logins' PATH.

    With `isolate`, and as root, it gets a network namespace that has nothing but loopback. ssh
    then enters by a ProxyCommand, and no other connection can.
    """
    program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "sshd is missing: run tools/system-packages"
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    isolate = isolate and os.geteuid() == 0 and _can_make_namespaces()
    with tempfile.TemporaryDirectory(prefix="tvm_ext-sshd-") as name:
        folder, port = Path(name), free_port()
        _configure_server(folder, port, settings, path)
        command = [program, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]
        if isolate:
            command = [
                "unshare",
                "--net",
                "sh",
                "-c",
                'ip link set lo up && exec "$@"',
                "-",
                *command,
            ]
        with _serving(command, folder) as server:
            _configure_client(folder, port, server.pid if isolate else None)
            yield Sshd(folder, port, server.pid, isolate)


@contextlib.contextmanager
def dropbear():
    """Run a Dropbear whose logins have no program but BusyBox's."""
    program = shutil.which("dropbear", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program and shutil.which("busybox"), "run tools/system-packages"
    with tempfile.TemporaryDirectory(prefix="tvm_ext-dropbear-") as name:
        folder, port = Path(name), free_port()
        for each in ("tmp", "bin", ".ssh"):
            (folder / each).mkdir(0o700)
        subprocess.run([shutil.which("busybox"), "--install", "-s", folder / "bin"], check=True)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {make_key(folder / 'host_key')}")
        convert = ["dropbearconvert", "openssh", "dropbear", folder / "host_key", folder / "key"]
        subprocess.run(convert, check=True, capture_output=True)
        # Dropbear looks for keys only in the user's home, so it is told of another home.
        (folder / ".ssh/authorized_keys").touch(0o600)
        (folder / ".ssh/authorized_keys").write_text(make_key(folder / "identity"))
        user = f"{getpass.getuser()}:x:{os.getuid()}:{os.getgid()}::{folder}:/bin/sh"
        (folder / "passwd").write_text(f"{user}\n")
        env = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_GROUP": "/etc/group"}
        env["NSS_WRAPPER_PASSWD"] = f"{folder}/passwd"
        command = [program, "-F", "-E", "-s", "-p", f"127.0.0.1:{port}", "-r", folder / "key"]
        command += ["-P", folder / "pid", "-c", f"PATH={folder}/bin TMPDIR={folder}/tmp exec sh"]
        with _serving(command, folder, env) as server:
            _configure_client(folder, port, None)
            yield Sshd(folder, port, server.pid, isolated=False)


@contextlib.contextmanager
def _serving(command, folder, env=None):
    with (folder / "log").open("a") as log:
        server = subprocess.Popen(command, stderr=log, env=env)
    try:
        wait_until(lambda: (folder / "pid").exists() or server.poll() is not None)
        assert server.poll() is None, (folder / "log").read_text()
        yield server
    finally:
        server.terminate()
        server.wait()


def _can_make_namespaces():
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


def _configure_server(folder, port, settings, path):
    (folder / "tmp").mkdir()
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {make_key(folder / 'host_key')}")
    make_key(folder / "identity")
    search = f"{path}:/usr/bin:/bin" if path else "/usr/bin:/bin"
    lines = [
        *settings,  # The first value of a setting wins.
        f"ListenAddress 127.0.0.1:{port}",
        f"HostKey {folder}/host_key",
        f"AuthorizedKeysFile {folder}/identity.pub",
        f"PidFile {folder}/pid",
        f"SetEnv TMPDIR={folder}/tmp HOME={folder} PATH={search}",
        "PasswordAuthentication no",
        "KbdInteractiveAuthentication no",
        "PermitUserRC no",
        "StrictModes no",
        "UsePAM no",
    ]
    (folder / "sshd_config").write_text("\n".join(lines) + "\n")


def _configure_client(folder, port, namespace_of):
    lines = ["Host board", "HostName 127.0.0.1", f"Port {port}", f"IdentityFile {folder}/identity"]
    if namespace_of:
        relay = folder / "relay"
        relay.write_text(f"exec 3<>/dev/tcp/127.0.0.1/{port}\ncat <&0 >&3 &\ncat <&3\nkill $!\n")
        lines.append(f"ProxyCommand nsenter --net --target {namespace_of} bash {relay}")
    lines += [
        "Host *",
        f"User {getpass.getuser()}",
        f"IdentityFile {folder}/absent",  # Naming one keeps ssh from trying those in ~/.ssh.
        "IdentitiesOnly yes",
        "IdentityAgent none",
        f"UserKnownHostsFile {folder}/known_hosts",
        "GlobalKnownHostsFile /dev/null",
    ]
    (folder / "config").write_text("\n".join(lines) + "\n")
