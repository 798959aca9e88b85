"""Other machines that run models: offered to TVM's RPC tracker, and borrowed from it."""

from tvm_ext.boards.emulator import emulate
from tvm_ext.boards.remote_model import RemoteModel
from tvm_ext.boards.session import Session, connect
from tvm_ext.boards.supervisor import Board
from tvm_ext.boards.tracker import PoolEntry, pool
from tvm_ext.boards.tunnel import ssh

__all__ = ["Board", "PoolEntry", "RemoteModel", "Session", "connect", "emulate", "pool", "ssh"]
