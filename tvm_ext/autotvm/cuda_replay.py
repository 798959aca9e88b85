"""Times CUDA kernels as a model runs them: replayed as a graph.

Launched one by one, every kernel would take at least the CPU's time for its launch, which is
about 4 us for ours and 20 to 30 us for cuDNN's.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence

import tvm_ffi

#: In this mode, a capture lets its thread make any other call.
_RELAXED = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with the CUDA error {status}.")


@contextlib.contextmanager
def captured(
    device: tvm_ffi.Device, calls: Sequence[Callable[[], object]]
) -> Iterator[Callable[[int], float]]:
    """Gives a function that replays `calls` so many times, and returns the seconds of one call.

    The graph must not outlive this block: TVM's pool lends it scratch memory that it may free.
    """
    stream, graph, executable, start, end = (ctypes.c_void_p() for _ in range(5))
    with contextlib.ExitStack() as stack:
        device.sync()  # This also makes it the driver's current device.
        _call("cuStreamCreate", ctypes.byref(stream), 0)
        stack.callback(_call, "cuStreamDestroy_v2", stream)
        with tvm_ffi.use_raw_stream(device, stream.value or 0):
            calls[0]()  # What it allocates, it cannot allocate during a capture.
            _call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                for call in calls:
                    call()
            finally:
                _call("cuStreamEndCapture", stream, ctypes.byref(graph))
        stack.callback(_call, "cuGraphDestroy", graph)
        flags = ctypes.c_ulonglong(0)
        _call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, flags)
        stack.callback(_call, "cuGraphExecDestroy", executable)
        for event in (start, end):
            _call("cuEventCreate", ctypes.byref(event), 0)
            stack.callback(_call, "cuEventDestroy_v2", event)

        def replay(times: int) -> float:
            milliseconds = ctypes.c_float()
            _call("cuEventRecord", start, stream)
            for _ in range(times):
                _call("cuGraphLaunch", executable, stream)
            _call("cuEventRecord", end, stream)
            _call("cuEventSynchronize", end)
            _call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
            return milliseconds.value / 1e3 / (times * len(calls))

        yield replay
