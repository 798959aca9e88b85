"""A compiled model."""

import platform
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from tvm_ext.codegen import shared_library
from tvm_ext.codegen.building import Code
from tvm_ext.hardware import libraries, probe
from tvm_ext.kernels.layer import Layer
from tvm_ext.native import opencl
from tvm_ext.runtime import explain, saved, threads
from tvm_ext.runtime.signature import Signature
from tvm_ext.support import files
from tvm_ext.support.errors import Error, gist
from tvm_ext.targets import gpu_targets

_DLPACK_CPU = 1


class Model:
    """What `tvm_ext.compile` and `tvm_ext.load` return."""

    def __init__(
        self,
        code: Code,
        manifest: saved.Manifest,
        layers: Sequence[Layer] | None,
        device: int | str | None = None,
    ) -> None:
        """A loaded model has no `layers`."""
        self._code = code
        self._manifest = manifest
        self._layers = layers
        self._wish = device
        self._main: Any = None
        self._inputs: dict[int, Any] = {}
        self._lock = threading.Lock()

    @property
    def signature(self) -> Signature:
        """The names, shapes and dtypes of the inputs and outputs."""
        return self._manifest.signature

    @property
    def layers(self) -> list[Layer]:
        """Every kernel call, in the order of execution."""
        if self._layers is None:
            raise Error(
                "A saved model does not keep its layers' TE tensors and PrimFuncs.",
                "explain() lists the layers; compile the original model to work on them.",
            )
        return list(self._layers)

    @property
    def device(self) -> tvm.runtime.Device:
        """Where `run` runs the model. A GPU has a `device_name`."""
        on_gpu = self._manifest.on_gpu
        return gpu_targets.handle(self._manifest.kind, self._wish) if on_gpu else tvm.cpu()

    def explain(self) -> str:
        """For each layer, its implementation and why that one won."""
        return explain.render(self._manifest)

    def run(self, /, *args: Any, **kwargs: Any) -> list[np.ndarray]:
        """Run on this machine. Inputs go by position or by name; outputs come in their order."""
        arrays = self.signature.bind(args, kwargs)
        threads.prepare()
        with self._lock:
            if self._main is None:
                self._main = self._start()
            try:
                result = self._main(*(self._staged(*each) for each in enumerate(arrays)))
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                raise Error(f"The model failed on these inputs: {gist(error)}") from error
            fresh = self._manifest.target.get("shared_outputs", ())
            return [_array(each, at in fresh) for at, each in enumerate(_leaves(result))]

    def _start(self) -> Any:
        manifest = self._manifest
        manifest.check_runs_on(platform.machine(), probe.host_cpuinfo())
        device = self.device
        for name in manifest.libs:
            libraries.require(name)
        if manifest.on_gpu and any(each["device"] == "host" for each in manifest.layers):
            opencl.load()  # It also has the copies to and from the host.
        return relax.VirtualMachine(self._code.runnable(), device)["main"]

    def _staged(self, position: int, array: np.ndarray) -> Any:
        """`array` itself if the kernels can read it, or else a copy in memory that is kept."""
        # NumPy gives an empty array strides that the kernels refuse, and cannot lend bfloat16.
        readable = array.flags.behaved and array.size and array.dtype.isbuiltin == 1
        if readable and position in self._manifest.target.get("shared_inputs", ()):
            return tvm_ffi.from_dlpack(array)
        shape, tensor, view = self._inputs.get(position, (None, None, None))
        if shape != array.shape:
            on_host = position in self._manifest.target.get("host_inputs", ())
            device = tvm.cpu() if on_host else self.device
            tensor = tvm.runtime.empty(array.shape, str(array.dtype), device)
            view = _view(tensor)
            self._inputs[position] = array.shape, tensor, view
        if view is None or not view.flags.writeable:
            return tensor.copyfrom(array)
        view[...] = array
        return tensor

    def save(self, path: files.PathLike) -> None:
        """Write one shared library, weights included. An existing file stays whole on failure."""
        self._code.save(path)


class Loaded:
    """The code in a saved model's file."""

    def __init__(self, path: files.PathLike, manifest: saved.Manifest) -> None:
        self._path, self._manifest = Path(path).resolve(), manifest
        self._module = shared_library.load_module(path)

    def runnable(self) -> tvm_ffi.Module:
        return self._module

    def save(self, path: files.PathLike) -> None:
        if saved.read_manifest(self._path) != self._manifest:
            raise Error(f"{self._path} has changed since this model was loaded from it.")
        with files.atomic_path(path) as staged:
            shutil.copy(self._path, staged)


def _view(tensor: Any) -> np.ndarray | None:
    """The tensor's own memory, if NumPy can use it. TVM's copies take 20 µs before they start."""
    if tensor.__dlpack_device__()[0] != _DLPACK_CPU:
        return None
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):  # a dtype that NumPy lacks
        return None


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, Sequence) and not isinstance(result, str):
        return [leaf for field in result for leaf in _leaves(field)]
    return [result]


def _array(output: Any, fresh: bool) -> np.ndarray:
    """An array that no later run changes."""
    if not isinstance(output, tvm.runtime.Tensor):
        return np.asarray(output)
    if (view := _view(output)) is None:
        return output.numpy()
    return view if fresh and view.flags.writeable else view.copy()
