"""The ssh command that reaches a board, and what its failures mean."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.support.errors import Error
from tvm_ext.support.files import PathLike

# ssh puts these into a shell command when it uses a proxy, so they may hold nothing special.
_USER = r"(?:\w[\w.@-]*@)?"
_HOST = rf"{_USER}(?:\w[\w.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*)"
_HOP = rf"{_USER}(?:\w[\w.-]*|\[[0-9A-Fa-f:.]+\])(?::\d{{1,5}})?"
_PLAIN_PATH = r"[\w./+@,=-]+"

_OPTIONS = (
    "BatchMode=yes",
    "ExitOnForwardFailure=yes",
    "ClearAllForwardings=no",
    "ServerAliveInterval=2",
    "ServerAliveCountMax=3",
    # Forwards on a shared connection would outlive us.
    "ControlPath=none",
    "RemoteCommand=none",
    "LogLevel=INFO",
)

# A pattern in ssh's error output, the cause, and the remedy.
_FAILURES = (
    (
        r"IDENTIFICATION HAS CHANGED",
        "The host key of {host} has changed",
        "If the board was reinstalled, remove its old key with ssh-keygen -R. If not, stop.",
    ),
    (
        r"Host key verification failed",
        "The host key of {host}, or of its jump host, is not known",
        "Log in once with plain ssh, and check the fingerprint that it shows.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "{host} refused the login ({line})",
        "Passwords are never asked for: install a key with ssh-copy-id, then load it with ssh-add "
        "or name it with --identity.",
    ),
    (
        r"port forwarding failed|administratively prohibited|Could not request local forwarding",
        "{host} did not forward a port ({line})",
        "Set AllowTcpForwarding yes in its sshd_config, and check that no forward in your own ssh "
        "config uses a busy port.",
    ),
    (
        r"Could not resolve|Connection refused|timed out|No route|unreachable|not responding",
        "Cannot reach {host} ({line})",
        "Check the host's name, its port and the network: plain ssh must work first.",
    ),
)


@dataclass(frozen=True)
class Login:
    """Where and how to log in. What is None is left to ssh's own configuration."""

    host: str
    port: int | None = None
    identity: PathLike | None = None
    jump: str | None = None
    config: PathLike | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(_HOST, str(self.host), re.ASCII):
            raise Error(
                f"{self.host!r} is not an SSH host.",
                "Give USER@HOST or a name from your ssh config. A port goes in --port.",
            )
        if self.port is not None and not (isinstance(self.port, int) and 0 < self.port < 65536):
            raise Error(f"{self.port!r} is not a port.", "Give a number from 1 to 65535.")
        if self.jump is not None and not re.fullmatch(rf"{_HOP}(?:,{_HOP})*", self.jump, re.ASCII):
            raise Error(
                f"{self.jump!r} is not a jump host.", "Give USER@HOST:PORT, or several with commas."
            )
        for what, path in (("identity", self.identity), ("ssh config", self.config)):
            if path is not None and not Path(_absolute(path)).is_file():
                raise Error(f"The {what} file {path} does not exist.", "Check its path.")
        if self.config is not None and not re.fullmatch(_PLAIN_PATH, _absolute(self.config)):
            raise Error(
                f"ssh may pass the path of its config, {_absolute(self.config)!r}, to a shell.",
                "Move it to a path without spaces or punctuation.",
            )

    def command(self, forwards: Sequence[str], timeout: float) -> list[str]:
        """Runs `sh` on the board. Host keys are checked as the user's configuration says."""
        program = shutil.which("ssh")
        if program is None:
            raise Error("ssh was not found.", "Run: sudo apt-get install openssh-client")
        command = [program, "-T", "-a", "-x", *forwards]
        for option in (*_OPTIONS, f"ConnectTimeout={max(round(timeout), 1)}"):
            command += ["-o", option]
        for flag, value in (
            ("-p", self.port),
            ("-i", self.identity and _absolute(self.identity)),
            ("-J", self.jump),
            ("-F", self.config and _absolute(self.config)),
        ):
            if value:
                command += [flag, str(value)]
        return [*command, "--", self.host, "sh"]

    def explain(self, output: str) -> Error:
        """The error for a connection that ended with this on its standard error."""
        lines = [line.strip().rstrip(".")[:200] for line in output.splitlines()]
        for pattern, cause, remedy in _FAILURES:
            for line in lines:
                if re.search(pattern, line):
                    return Error(cause.format(host=self.host, line=line) + ".", remedy)
        return Error(
            f"Cannot start the server on {self.host}: {lines[-1]}.",
            "Plain ssh must work, and the board needs sh, grep, head, gzip, tar and 20 MB of room.",
        )


def _absolute(path: PathLike) -> str:
    return str(Path(path).expanduser().absolute())
