"""Zeros after the last channel of a blocked tensor."""

import subprocess
import sys

# The input ends where a page that cannot be read begins.
PROGRAM = """
import sys; sys.modules["torch"] = None
import ctypes, mmap, numpy as np, tvm
from tvm import te
from tvm_ext.kernels import layouts

data = te.placeholder((1, 2, 16, 16, 4))
out = layouts.pad_blocked(data, (1, 8, 16, 16), [(0, 0), (0, 4), (0, 0), (0, 0)])
sch = tvm.s_tir.Schedule(te.create_prim_func([data, out]))
sch.vectorize(sch.get_loops("pad")[-1])
pad = tvm.tirx.build(sch.mod, "llvm")["main"]

room = np.frombuffer(mmap.mmap(-1, 2**17), "float32")
assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + 2**16), 2**16, 0)
x, y = room[2**14 - 2048 : 2**14], tvm.runtime.tensor(np.full((1, 3, 16, 16, 4), 7, "float32"))
x[:] = 1
pad(tvm.runtime.from_dlpack(x.reshape(1, 2, 16, 16, 4)), y)
assert (y.numpy()[:, :2] == 1).all() and (y.numpy()[:, 2] == 0).all()
"""


def test_a_new_block_reads_nothing_past_the_input():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
