"""Models whose answers are known, in each form that code can take, and fresh processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from tvm import relax, tirx

from support import graphs

RELEASED = Path(__file__).parents[1] / "data" / "saved_format_1.so"
SHAPE = (1, 16, 48, 48)


def scaling(factor, open_batch=False, ballast=0):
    """`factor` times its input, through convolutions that use every core and have scratch.

    With an open batch it needs TVM's machine. `ballast` adds that many weights.
    """
    weight = np.zeros((16, 16, 3, 3), "float32")
    weight[range(16), range(16), 1, 1] = 1

    def body(x):
        if open_batch:
            x = relax.BlockBuilder.current().match_cast(x, relax.TensorType(SHAPE, "float32"))
        for each in (weight * factor, weight):
            x = relax.op.nn.conv2d(x, relax.const(each), padding=1)
        if ballast:
            corner = relax.op.strided_slice(x, [1, 2, 3], [0] * 3, [1] * 3)
            x = x + relax.op.min(relax.op.abs(corner * graphs.const(ballast))) * graphs.number(0)
        return x

    return graphs.module(body, x=(tirx.Var("n", "int64"), *SHAPE[1:]) if open_batch else SHAPE)


def python(code, *arguments, **variables):
    """What the code prints in a new process, where it must succeed."""
    env = {k: v for k, v in os.environ.items() if k not in ("TVM_NUM_THREADS", "OMP_NUM_THREADS")}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
