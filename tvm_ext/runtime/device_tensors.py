"""Tensors of PyTorch, CuPy and their like on a CUDA device. They go in and out uncopied."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

import tvm
import tvm_ffi

from tvm_ext.runtime.signature import Given, Port
from tvm_ext.support.errors import Error, gist

#: The widest access of a kernel, and more than a library's route asks for.
_ALIGNMENT = 64

#: By device: whose turn it is, and the stream that was last used.
_turns: dict[int, threading.Lock] = {}
_streams: dict[int, int] = {}


def accepted(port: Port, given: Given, device: tvm.runtime.Device) -> tvm.runtime.Tensor:
    """`given` as TVM's tensor. Whatever would take a copy is refused."""
    try:
        tensor = tvm_ffi.from_dlpack(given, require_alignment=_ALIGNMENT, require_contiguous=True)
    except (BufferError, RuntimeError, ValueError) as error:
        raise Error(
            f"The input {port.name!r} cannot be read where it lies: {gist(error)}",
            "Give a contiguous tensor of its own that needs no gradient, such as a clone.",
        ) from None
    port.check_shape(tuple(tensor.shape))
    if (str(tensor.dtype), tensor.device) != (port.dtype, device):
        raise Error(
            f"The input {port.name!r} is {tensor.dtype} on {tensor.device}.",
            f"The model takes {port.dtype} on {device}.",
        )
    return tensor


def library_of(tensor: Given) -> ModuleType:
    """The package whose `from_dlpack` makes tensors of the same kind."""
    if hasattr(tensor, "__array_namespace__"):
        return tensor.__array_namespace__()
    packages = (sys.modules[kind.__module__.partition(".")[0]] for kind in type(tensor).__mro__)
    return next((each for each in packages if hasattr(each, "from_dlpack")), tvm_ffi)


def _current_stream(library: ModuleType | None, index: int) -> int:
    """Any other library's DLPack waits for the default stream."""
    if library and library.__name__ == "torch":
        return library.cuda.current_stream(index).cuda_stream
    if library and library.__name__ == "cupy":
        return library.cuda.get_current_stream(index).ptr
    return 0


@contextlib.contextmanager
def on_the_stream(library: ModuleType | None, device: tvm.runtime.Device) -> Iterator[None]:
    """Launch on the stream that the caller's library is using.

    All models take their memory from one pool, and give it back before their kernels have run. So
    a change of stream first waits for the device.
    """
    stream = _current_stream(library, device.index)
    with _turns.setdefault(device.index, threading.Lock()):
        if _streams.setdefault(device.index, stream) != stream:
            device.sync()  # This also makes it the driver's current device.
            ctypes.CDLL("libcuda.so.1").cuCtxSynchronize()
            _streams[device.index] = stream
        with tvm_ffi.use_raw_stream(device, stream):
            yield
