"""What the scripts share: checked contestants, entered in the harness of `tvm-ext bench`."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import onnx
import tvm
from tvm import relax

from tvm_ext import zoo
from tvm_ext.accuracy.bounds import relative_error
from tvm_ext.support import turns
from tvm_ext.support.errors import Error
from tvm_ext.zoo.networks import NETWORKS

TURN_SECONDS = 0.1

Key = TypeVar("Key")


class Ready(NamedTuple):
    """A call that has given the right result, a wait for its device, and the bytes it moves."""

    call: Callable[[], object]
    wait: Callable[[], object] = lambda: None
    moved: int = 0


def check(label: str, out: np.ndarray, expected: np.ndarray, bound: float) -> None:
    """End a contestant whose output is wrong."""
    if not (error := relative_error([out], [expected])) <= bound:
        raise Error(f"{label} is wrong by {error:.2g}.")


def built_in(name: str, batch: int = 1) -> tuple[onnx.ModelProto, np.ndarray, np.ndarray]:
    """A built-in model in ONNX, an input, and ONNX Runtime's output."""
    import onnxruntime

    network = NETWORKS[name.partition(":")[0]]
    shape, rng = (batch, *network.usual[1:]), np.random.default_rng(0)
    x = rng.integers(0, 1000, shape) if network.dtype == "int64" else rng.random(shape, "float32")
    proto = zoo.build(name, {"x": shape})
    return proto, x, onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})[0]


def one_call(operator: Callable[[relax.Var], relax.Expr], shape: Sequence[int]) -> tvm.IRModule:
    """A module of one operator."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(operator(x))
    return builder.get()


def on_device(
    built: tvm.runtime.Executable | tvm.runtime.Module,
    device: tvm.runtime.Device,
    x: np.ndarray,
    label: str,
    expected: np.ndarray,
    bound: float,
) -> Ready:
    """An executable, with its input on the device."""
    main, data = relax.VirtualMachine(built, device)["main"], tvm.runtime.tensor(x, device)
    for _ in range(2):  # A CUDA graph is replayed only from the second run on.
        check(label, main(data).numpy(), expected, bound)
    return Ready(lambda: main(data), device.sync, x.nbytes + expected.nbytes)


def turn(ready: Ready, seconds: float = TURN_SECONDS, most: int | None = None) -> turns.Turn:
    """Times a batch of calls that is followed by one wait."""

    def mean(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            ready.call()
        ready.wait()
        return (time.perf_counter() - start) / count

    def batch(count: int) -> list[float]:
        mean(count // 2 + 1)  # The hardware has been another process's.
        return [mean(count)]

    return turns.of_batches(batch, seconds, most)


def _entered(set_up: Callable[[], Ready]) -> tuple[int, turns.Turn]:
    ready = set_up()
    return ready.moved, turn(ready)


class Field(Generic[Key]):
    """Contestants by any key. All are set up at once, and none is timed before that ends."""

    def __init__(self, contestants: Mapping[Key, turns.Apart[int]]) -> None:
        self._contestants, self.moved = contestants, {}
        for key, contestant in contestants.items():
            try:
                self.moved[key] = contestant.ready()
            except Error as error:
                sys.exit(f"The contestant {key} failed: {error}")

    def rounds(self, keys: Sequence[Key], count: int) -> dict[Key, list[float]]:
        """Each one's seconds in `count` rounds, after one that finds how many calls fill a turn."""
        times = turns.take([self._contestants[key].turn for key in keys], count + 1)
        return {key: seconds[1:] for key, seconds in zip(keys, times, strict=True)}


@contextlib.contextmanager
def field(set_ups: Mapping[Key, Callable[[], Ready]]) -> Iterator[Field[Key]]:
    """Start a process for each."""
    with contextlib.ExitStack() as stack:
        contestants = {}
        for key, set_up in set_ups.items():
            contestants[key] = turns.Apart(functools.partial(_entered, set_up))
            stack.callback(contestants[key].close)
        yield Field(contestants)
