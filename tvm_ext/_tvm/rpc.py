"""TVM's RPC, where its public interface can hang or leak. tests/boards/test_tvm_rpc.py checks it.

`tvm.rpc.Tracker` outlives a parent that is killed, `TrackerSession` and `connect` wait for ever,
and a session can be closed only by dropping every reference to it.
"""

import asyncio
import contextlib
import json
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, TypedDict

from tvm import rpc
from tvm.rpc import base

_LONGEST_REPLY = 1 << 24
_INT = struct.Struct("<i")


class Summary(TypedDict):
    """By key, the counts "free" and "pending"; and what each server has said of itself, as JSON."""

    queue_info: dict[str, dict[str, int]]
    server_info: list[dict[str, Any]]


def serve_tracker(listener: socket.socket) -> Callable[[], None]:
    """Run TVM's tracker on `listener`, in a thread. Returns the function that stops it."""
    from tvm.rpc.tracker import TrackerServerHandler

    started: queue.SimpleQueue[tuple[TrackerServerHandler, asyncio.AbstractEventLoop]] = (
        queue.SimpleQueue()
    )

    def serve() -> None:
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        handler = TrackerServerHandler(listener, secrets.token_hex())
        started.put((handler, loop))
        handler.run()
        loop.close()

    thread = threading.Thread(target=serve, name="tvm_ext tracker", daemon=True)
    thread.start()
    handler, loop = started.get(timeout=60)

    def stop() -> None:
        loop.call_soon_threadsafe(handler.stop)
        thread.join()

    return stop


def tracker_summary(address: tuple[str, int], timeout: float) -> Summary:
    """What the tracker knows of its boards. Raises `OSError`."""
    summary: Summary = _ask(address, [base.TrackerCode.SUMMARY], timeout, timeout)
    return summary


def request_ticket(address: tuple[str, int], key: str, timeout: float) -> tuple[str, int, str]:
    """Queue for a board: its host, its port and the ticket to show it. Raises `OSError`."""
    priority = 1
    request = [base.TrackerCode.REQUEST, key, "", priority]
    host, port, ticket = _ask(address, request, min(timeout, 5), timeout)
    return host, port, ticket


def answers_rpc(port: int, timeout: float) -> bool:
    """Whether an RPC server is at this loopback port. Being refused costs it no session."""
    try:
        with socket.create_connection(("127.0.0.1", port), timeout) as peer:
            peer.sendall(_INT.pack(base.RPC_MAGIC) + _framed(b"client:"))
            return bool(_receive_int(peer) == base.RPC_CODE_MISMATCH)
    except OSError:
        return False


def open_session(
    host: str, port: int, ticket: str, session_timeout: float, timeout: float
) -> tuple[rpc.RPCSession, socket.socket]:
    """An `RPCSession` and a second handle on its socket, for `hang_up`. Raises `OSError`."""
    outcome: queue.SimpleQueue[rpc.RPCSession | OSError] = queue.SimpleQueue()

    def connect() -> None:
        try:
            outcome.put(rpc.connect(host, port, ticket, session_timeout))
        except Exception as error:
            outcome.put(ConnectionError(f"{host}:{port} did not accept the session: {error}"))

    earlier = set(_connections_to(port))
    threading.Thread(target=connect, name="tvm_ext connect", daemon=True).start()
    try:
        result = outcome.get(timeout=timeout)
    except queue.Empty:
        result = TimeoutError(f"{host}:{port} did not answer")
    # A board serves one client at a time, so a new connection to it is this one.
    ours = [
        connection
        for ends, connection in _connections_to(port).items()
        if ends not in earlier and connection.raddr.ip in _addresses(host)
    ]
    handles = [socket.fromfd(each.fd, each.family, each.type) for each in ours]
    if isinstance(result, OSError) or len(handles) != 1:
        for handle in handles:
            hang_up(handle) if isinstance(result, TimeoutError) else handle.close()
        raise result if isinstance(result, OSError) else ConnectionError(f"{host}:{port} hung up")
    (handle,) = handles
    handle.setblocking(True)  # TVM shares this flag, and a default socket timeout would clear it.
    handle.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A stock server has no tunnel to notice that its cable was pulled.
    handle.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 5)):
        if hasattr(socket, name):
            handle.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return result, handle


def hang_up(handle: socket.socket) -> None:
    """End a session now, whoever still refers to it. A call in progress fails."""
    with contextlib.suppress(OSError):
        handle.shutdown(socket.SHUT_RDWR)
    handle.close()


def _addresses(host: str) -> set[str | int]:
    return {entry[4][0] for entry in socket.getaddrinfo(host, None)}


def _connections_to(port: int) -> dict[tuple[object, object], Any]:
    import psutil

    return {
        (each.laddr, each.raddr): each
        for each in psutil.Process().net_connections("tcp")
        if each.raddr and each.raddr.port == port and each.status == psutil.CONN_ESTABLISHED
    }


def _ask(address: tuple[str, int], request: list[object], greeting: float, timeout: float) -> Any:
    with socket.create_connection(address, greeting) as tracker:
        tracker.sendall(_INT.pack(base.RPC_TRACKER_MAGIC))
        if _receive_int(tracker) != base.RPC_TRACKER_MAGIC:
            raise ConnectionError("another program has that port")
        tracker.settimeout(timeout)
        tracker.sendall(_framed(json.dumps(request).encode()))
        size = _receive_int(tracker)
        try:
            status, value = json.loads(base.recvall(tracker, min(size, _LONGEST_REPLY)))
        except (ValueError, TypeError) as error:
            raise ConnectionError("another program has that port") from error
        if status != base.TrackerCode.SUCCESS:
            raise ConnectionError("the tracker refused the request")
        return value


def _framed(message: bytes) -> bytes:
    return _INT.pack(len(message)) + message


def _receive_int(peer: socket.socket) -> int:
    return int(_INT.unpack(base.recvall(peer, _INT.size))[0])
