"""TVM's RPC tracker: finding it, starting it, and listing its pool."""

import ipaddress
import re
import socket
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tvm_ext._tvm import rpc
from tvm_ext.boards.description import Description
from tvm_ext.hardware.cpus import Cpu
from tvm_ext.support.errors import Error, notice

_REPLY_SECONDS = 5


@dataclass(frozen=True)
class PoolEntry:
    """The boards under one key. `cpus` has one item a board, None for a stock server."""

    key: str
    cpus: tuple[Cpu | None, ...]
    emulated: int
    free: int


def pool(tracker: str) -> list[PoolEntry]:
    """The boards that the tracker at "HOST:PORT" knows, by key. Answers or fails in 10 s."""
    status = summary(tracker)
    boards: dict[str, list[Description | None]] = defaultdict(list)
    for server in status["server_info"]:
        boards[server["key"].partition(":")[2]].append(Description.from_data(server.get("tvm_ext")))
    return [
        PoolEntry(
            key,
            cpus=tuple(board.cpu if board else None for board in described),
            emulated=sum(board.emulated for board in described if board),
            free=status["queue_info"].get(key, {}).get("free", 0),
        )
        for key, described in sorted(boards.items())
    ]


def summary(tracker: str) -> rpc.Summary:
    """TVM's own summary of the pool."""
    try:
        return rpc.tracker_summary(parse_address(tracker), _REPLY_SECONDS)
    except OSError as error:
        raise Error(
            f"No RPC tracker answers at {tracker}: {error.strerror or error}.",
            "Check the address. `tvm-ext board ssh` and `tvm-ext board emulate` start a tracker.",
        ) from error


def parse_address(tracker: str) -> tuple[str, int]:
    """The host and port of "HOST:PORT" or "[IPV6]:PORT"."""
    pattern = r"(?:\[([0-9a-f:.]+)\]|((?:\w[\w-]{0,62}\.)*\w[\w-]{0,62})):(\d{1,5})"
    parts = re.fullmatch(pattern, str(tracker).strip(), re.ASCII | re.IGNORECASE)
    if not parts or int(parts[3]) > 65535:
        raise Error(
            f"{tracker!r} is not a tracker's address.", "Give HOST:PORT, such as 127.0.0.1:9190."
        )
    return parts[1] or parts[2], int(parts[3])


class Membership:
    """The tracker that a board joins. This process runs it whenever nobody else does."""

    def __init__(self, tracker: str | None) -> None:
        host, self.port = parse_address("127.0.0.1:0" if tracker is None else tracker)
        try:
            found = socket.getaddrinfo(host, self.port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise Error(
                f"Cannot find the tracker's host {host}: {error.strerror}.", "Check its spelling."
            ) from error
        # TVM's clients and trackers default to IPv4.
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        self._family: socket.AddressFamily = family
        self.ip = str(address[0])
        self._stop: Callable[[], None] | None = None
        if ipaddress.ip_address(self.ip).is_unspecified:
            raise Error(
                f"A tracker at {host} would let the whole network run code on the boards.",
                f"Use 127.0.0.1:{self.port}.",
            )
        self._local = ipaddress.ip_address(self.ip).is_loopback
        self.start_if_absent()
        if self._stop is not None:
            return
        try:
            rpc.tracker_summary((self.ip, self.port), _REPLY_SECONDS)
        except OSError as error:
            raise Error(
                f"Cannot join or start a tracker at {self.address}: {error.strerror or error}.",
                "If another program has that port, choose another with --rpc-tracker."
                if self._local
                else "Start one there, or use 127.0.0.1.",
            ) from error
        if not self._local:
            notice("The board listens on loopback, so only this machine's clients can use it.")

    @property
    def address(self) -> str:
        """HOST:PORT, with a numeric host."""
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    def start_if_absent(self) -> None:
        """Take the port if it is free, as when the process that ran the tracker has ended."""
        if self._stop is not None or not self._local:
            return
        try:
            listener = socket.create_server((self.ip, self.port), family=self._family)
        except OSError:
            return
        self.port = listener.getsockname()[1]
        self._stop = rpc.serve_tracker(listener)

    def close(self) -> None:
        """Stop the tracker if it is this process's."""
        if self._stop is not None:
            self._stop()
            self._stop = None
