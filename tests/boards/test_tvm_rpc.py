"""What tvm_ext/_tvm/rpc.py assumes about TVM."""

import gc
import socket
import threading

import numpy as np
import pytest
import tvm
import tvm.rpc
from support import boards as lab

from tvm_ext._tvm import rpc
from tvm_ext.boards.tracker import parse_address


def test_the_tracker_runs_in_a_thread_and_frees_its_port():
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    stop = rpc.serve_tracker(listener)
    stock = tvm.rpc.connect_tracker(*address).summary()
    assert rpc.tracker_summary(address, 30) == stock == {"queue_info": {}, "server_info": []}
    stop()
    with pytest.raises(ConnectionRefusedError):
        rpc.tracker_summary(address, 30)


def test_a_tracker_takes_custom_addresses_and_extra_information(board):
    address = parse_address(board.tracker)
    (server,) = rpc.tracker_summary(address, 30)["server_info"]
    host, port, ticket = rpc.request_ticket(address, board.key, 30)
    assert [host, port] == server["addr"]
    assert ticket.startswith(f"{board.key}:")
    assert server["tvm_ext"]["emulated"] is True
    assert rpc.answers_rpc(port, 30)
    assert not rpc.answers_rpc(address[1], 30)


def test_hanging_up_frees_the_board_and_leaves_remote_objects_harmless(board):
    ticket = rpc.request_ticket(parse_address(board.tracker), board.key, 30)
    remote, handle = rpc.open_session(*ticket, 0, 30)
    tensor = tvm.runtime.tensor(np.ones(4, "float32"), remote.cpu())
    rpc.hang_up(handle)
    board.connect().close()
    with pytest.raises(Exception) as raised:
        tensor.numpy()
    assert hasattr(raised.value, "__tvm_ffi_error__")  # How Session.guard knows TVM's errors.
    del raised, tensor, remote
    gc.collect()
    board.connect().close()


def test_a_silent_server_does_not_hold_the_connecting_thread():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with pytest.raises(TimeoutError):
            rpc.open_session(*silent.getsockname(), "key:1", 0, 2)
        lab.wait_until(lambda: "tvm_ext connect" not in [t.name for t in threading.enumerate()])
