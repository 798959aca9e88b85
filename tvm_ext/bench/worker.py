"""One contestant's process. It sets the runtime up, and then times it whenever it is asked."""

import os
import statistics
import time
from multiprocessing.connection import Connection

import numpy as np

from tvm_ext.bench.contestants import CONTESTANTS, Job, Run
from tvm_ext.hardware import probe
from tvm_ext.records import store
from tvm_ext.support.errors import Error, gist
from tvm_ext.support.plugins import import_plugins

_WARM_UP_SECONDS = 0.1
_TURN_SECONDS = 0.4


def serve(pipe: Connection, name: str, job: Job, inputs: list[np.ndarray]) -> None:
    """Send (outputs, seconds of set-up), then a median for each request; or a failure's text."""
    os.environ["TVM_NUM_THREADS"] = str(job.threads)
    with (job.scratch / "log").open("w") as log:  # runtimes and their converters are talkative
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        import_plugins(job.contest.plugins)
        start = time.perf_counter()
        with store.applying(store.load(job.contest.records)):
            run = CONTESTANTS[name].load(job)
        outputs = [np.array(each) for each in run(inputs)]
        reply: object = (outputs, time.perf_counter() - start)
        while True:
            probe.wait_until_idle()
            pipe.send(reply)
            pipe.recv()
            reply = _turn(run, inputs)
    except (EOFError, BrokenPipeError):
        return
    except Exception as error:
        pipe.send(" ".join(str(error).splitlines()) if isinstance(error, Error) else gist(error))


def _timed(run: Run, inputs: list[np.ndarray], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return times


def _turn(run: Run, inputs: list[np.ndarray]) -> float:
    warm_up = _timed(run, inputs, _WARM_UP_SECONDS)
    # A run this long has warmed itself up.
    if warm_up[0] > _TURN_SECONDS:
        return warm_up[0]
    return statistics.median(_timed(run, inputs, _TURN_SECONDS))
