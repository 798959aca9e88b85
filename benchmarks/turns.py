"""Contestants in processes of their own, which take turns at being timed."""

import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax

from tvm_ext import zoo
from tvm_ext.bench.contest import relative_error
from tvm_ext.hardware import probe

TURN_SECONDS = 0.1


class Ready(NamedTuple):
    """A call that has given the right result, a wait for its device, and the bytes it moves."""

    call: Callable[[], Any]
    wait: Callable[[], Any] = lambda: None
    moved: int = 0


def check(label: str, out: np.ndarray, expected: np.ndarray, bound: float) -> None:
    """End a contestant whose output is wrong."""
    if not (error := relative_error([out], [expected])) <= bound:
        sys.exit(f"{label} is wrong by {error:.2g}.")


def built_in(name: str, batch: int = 1) -> tuple[Any, np.ndarray, np.ndarray]:
    """A built-in model in ONNX, an input, and ONNX Runtime's output."""
    import onnxruntime

    usual = zoo.build(name).graph.input[0].type.tensor_type.shape.dim
    shape = (batch, *(size.dim_value for size in usual[1:]))
    proto, x = zoo.build(name, {"x": shape}), np.random.default_rng(0).random(shape, "float32")
    return proto, x, onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})[0]


def one_call(operator: Callable[[relax.Var], Any], shape: Sequence[int]) -> tvm.IRModule:
    """A module of one operator."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(operator(x))
    return builder.get()


def on_device(built: Any, device: Any, x: np.ndarray, *checking: Any) -> Ready:
    """An executable, with its input on the device. `checking` is (label, expected, bound)."""
    main, data = relax.VirtualMachine(built, device)["main"], tvm.runtime.tensor(x, device)
    label, expected, bound = checking
    for _ in range(2):  # A CUDA graph is replayed only from the second run on.
        check(label, main(data).numpy(), expected, bound)
    return Ready(lambda: main(data), device.sync, x.nbytes + expected.nbytes)


def timed(ready: Ready, count: int) -> float:
    """The seconds of one call, among `count` that are followed by one wait."""
    start = time.perf_counter()
    for _ in range(count):
        ready.call()
    ready.wait()
    return (time.perf_counter() - start) / count


def _serve(pipe: Connection, set_up: Callable[[], Ready]) -> None:
    ready, count = set_up(), 1
    reply: float = ready.moved
    while True:
        probe.wait_until_idle()
        pipe.send(reply)
        pipe.recv()
        if count > 1:
            timed(ready, count // 2)  # The hardware has been another process's.
        reply = timed(ready, count)
        count = max(int(TURN_SECONDS / reply), 1)


class Field:
    """Contestants by any key. All are set up at once, and none is timed before that ends."""

    def __init__(self, pipes: dict[Any, Connection]) -> None:
        self._pipes = pipes
        self.moved = {key: _reply(key, pipe) for key, pipe in pipes.items()}

    def rounds(self, keys: Sequence[Any], count: int) -> dict[Any, list[float]]:
        """Each one's seconds in `count` rounds, after one that finds how many calls fill a turn."""
        times: dict[Any, list[float]] = {key: [] for key in keys}
        for _ in range(count + 1):
            for key in keys:
                self._pipes[key].send(None)
                times[key].append(_reply(key, self._pipes[key]))
        return {key: seconds[1:] for key, seconds in times.items()}


def _reply(key: Any, pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        sys.exit(f"The contestant {key} failed.")


@contextlib.contextmanager
def field(set_ups: Mapping[Any, Callable[[], Ready]]) -> Iterator[Field]:
    """Start a process for each."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    with contextlib.ExitStack() as stack:
        for key, set_up in set_ups.items():
            pipes[key], theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, set_up))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield Field(pipes)
