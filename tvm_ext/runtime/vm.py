"""Runs a model on TVM's virtual machine: for a GPU, or with control flow or unknown shapes."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tvm_ext._tvm import patching
from tvm_ext.native import opencl
from tvm_ext.runtime import calls, device_tensors, pool
from tvm_ext.runtime.library import Library
from tvm_ext.runtime.saved import Manifest
from tvm_ext.runtime.signature import Given, is_on_cuda
from tvm_ext.support import forking
from tvm_ext.support.errors import Error, gist
from tvm_ext.targets import gpu_targets

_DLPACK_CPU = 1
_viewed = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")


def module_of(library: Library) -> tvm_ffi.Module:
    """TVM's module for a library. It must be made before `pool.adopt`, whose work it undoes."""
    try:
        return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(library.path, "so")
    except (RuntimeError, ValueError) as error:
        raise Error(f"Cannot load {library.label}: {gist(error)}") from None


class Machines:
    """On a CPU, each of the callers that overlap borrows a machine. On a GPU they take turns.

    `library` holds the kernels, unless TVM keeps them in memory.
    """

    def __init__(
        self,
        code: relax.VMExecutable | tvm_ffi.Module,
        library: Library | None,
        manifest: Manifest,
        device: int | str | None,
    ) -> None:
        self._code, self._library, self._manifest = code, library, manifest
        self._device = gpu_targets.handle(manifest.kind, device) if manifest.on_gpu else tvm.cpu()
        self._uses_cpu = not manifest.on_gpu or any(x["device"] == "host" for x in manifest.layers)
        if manifest.on_gpu and self._uses_cpu:
            opencl.load()  # It also has the copies to and from the host.
        self._adopted = self._uses_cpu and library is not None and pool.adopt(library)
        self._turn = threading.Lock() if manifest.on_gpu else contextlib.nullcontext()
        self._idle: list[_Machine] = []
        is_planned = manifest.signature.sizes and library and library.address(calls.PLAN)
        self._plans = (
            calls.OpenPlans(library, manifest.signature) if library and is_planned else None
        )
        self._accepted: list[Sequence[int]] = []

    def __call__(self, inputs: Sequence[Given]) -> list[Given]:
        if self._manifest.signature.sizes:
            self._check_sizes(inputs)
        if self._manifest.on_gpu:
            forking.check_gpu_usable()
        library = next(map(device_tensors.library_of, filter(is_on_cuda, inputs)), None)
        if library and self._uses_cpu:
            raise Error(
                "This model runs some layers on the host, so it takes no tensors on the device.",
                "Give it arrays; explain() shows those layers.",
            )
        run = functools.partial(self._run, inputs, library)
        is_cuda = self._manifest.kind == "cuda"
        with device_tensors.on_the_stream(library, self._device) if is_cuda else self._turn:
            return pool.call(run, self._adopted) if self._uses_cpu else run()

    def _check_sizes(self, inputs: Sequence[Given]) -> None:
        """The machine checks the rules too, but cannot suggest other sizes."""
        if (shapes := [each.shape for each in inputs]) != self._accepted:
            for port, shape in zip(self._manifest.signature.inputs, shapes, strict=True):
                port.check_shape(tuple(shape))
            self._plans(inputs) if self._plans else self._manifest.signature.sizes_in(shapes)
            self._accepted = shapes

    def _run(self, inputs: Sequence[Given], library: ModuleType | None) -> list[Given]:
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = _Machine(self._code, self._manifest, self._device)
        try:
            return machine.run(inputs, library)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise Error(f"The model failed on these inputs: {gist(error)}") from error
        finally:
            self._idle.append(machine)


class _Machine:
    def __init__(
        self,
        code: relax.VMExecutable | tvm_ffi.Module,
        manifest: Manifest,
        device: tvm.runtime.Device,
    ) -> None:
        with patching.disabled():  # Our patch would give this thread a pool of TVM's.
            self._main = relax.VirtualMachine(code, device)["main"]
        self._facts, self._ports, self._device = manifest.target, manifest.signature.inputs, device
        self._inputs: dict[int, tuple[tvm.runtime.Tensor, np.ndarray | None]] = {}
        self._rooms: dict[int, tvm.runtime.Tensor] = {}

    def run(self, inputs: Sequence[Given], library: ModuleType | None) -> list[Given]:
        """With a `library`, the outputs stay on the device, as its tensors."""
        tensors = [
            device_tensors.accepted(port, x, self._device) if is_on_cuda(x) else self._staged(at, x)
            for at, (port, x) in enumerate(zip(self._ports, inputs, strict=True))
        ]
        results = _leaves(self._main(*tensors))
        if library:
            return [library.from_dlpack(each) for each in results]
        outputs: list[np.ndarray] = []
        for position, result in enumerate(results):
            array = _array(result, position in self._facts.get("shared_outputs", ()))
            # A part of a concat lies within the whole.
            overlaps = any(np.may_share_memory(array, each) for each in outputs)
            outputs.append(array.copy() if overlaps else array)
        return outputs

    def _staged(self, position: int, array: np.ndarray) -> tvm.runtime.Tensor:
        """`array` itself if the kernels can read it, or else a copy in memory that is kept."""
        # NumPy gives an empty array strides that the kernels refuse, and cannot lend bfloat16.
        readable = array.flags.behaved and array.size and array.dtype.isbuiltin == 1
        if readable and position in self._facts.get("shared_inputs", ()):
            return tvm_ffi.from_dlpack(array)
        if position not in self._inputs or self._inputs[position][0].shape != array.shape:
            self._inputs.pop(position, None)
            tensor = _viewed(
                self._room(position, array), tvm_ffi.Shape(array.shape), str(array.dtype), 0
            )
            self._inputs[position] = tensor, _view(tensor)
        tensor, view = self._inputs[position]
        if view is None or not view.flags.writeable:
            return tensor.copyfrom(array)
        view[...] = array
        return tensor

    def _room(self, position: int, array: np.ndarray) -> tvm.runtime.Tensor:
        """It only grows."""
        if position not in self._rooms or self._rooms[position].shape[0] < array.size:
            self._rooms.pop(position, None)
            device = tvm.cpu() if position in self._facts.get("host_inputs", ()) else self._device
            self._rooms[position] = tvm.runtime.empty([array.size], str(array.dtype), device)
        return self._rooms[position]


def _view(tensor: tvm.runtime.Tensor) -> np.ndarray | None:
    """The tensor's own memory, if NumPy can use it. TVM's copies take 20 µs before they start."""
    if tensor.__dlpack_device__()[0] != _DLPACK_CPU:
        return None
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):  # a dtype that NumPy lacks
        return None


def _leaves(result: object) -> list[object]:
    if isinstance(result, Sequence) and not isinstance(result, str):
        return [leaf for field in result for leaf in _leaves(field)]
    return [result]


def _array(output: object, fresh: bool) -> np.ndarray:
    """An array that no later run changes."""
    if not isinstance(output, tvm.runtime.Tensor):
        return np.asarray(output)
    if (view := _view(output)) is None:
        return output.numpy()
    return view if fresh and view.flags.writeable else view.copy()
