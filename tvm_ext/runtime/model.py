"""A compiled model, and loading a saved one. For most models on a CPU, TVM is not imported."""

import io
import platform
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol

import numpy as np

from tvm_ext.hardware import libraries, probe
from tvm_ext.runtime import calls, explain, saved
from tvm_ext.runtime.library import Library
from tvm_ext.runtime.signature import Given, Signature, is_on_cuda
from tvm_ext.support import files, forking
from tvm_ext.support.errors import Error

if TYPE_CHECKING:
    import tvm

    from tvm_ext.kernels.layer import Layer

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]

_starting = forking.lock()


class Code(Protocol):
    """What a `Model` runs and saves."""

    manifest: saved.Manifest

    def start(self, device: int | str | None) -> Run:
        """Make it ready to run in this process."""

    def save(self, path: files.PathLike) -> None:
        """Write one shared library."""


class Model:
    """What `tvm_ext.compile` and `tvm_ext.load` return."""

    def __init__(
        self, code: Code, layers: "Sequence[Layer] | None", device: int | str | None = None
    ) -> None:
        """A loaded model has no `layers`."""
        self._code, self._manifest = code, code.manifest
        self._layers = layers
        self._wish = device
        self._run: Run | None = None

    @property
    def signature(self) -> Signature:
        """The names, shapes and dtypes of the inputs and outputs."""
        return self._manifest.signature

    @property
    def layers(self) -> "list[Layer]":
        """Every kernel call, in the order of execution."""
        if self._layers is None:
            raise Error(
                "A saved model does not keep its layers' TE tensors and PrimFuncs.",
                "explain() lists the layers; compile the original model to work on them.",
            )
        return list(self._layers)

    @property
    def device(self) -> "tvm.runtime.Device":
        """Where `run` runs the model. A GPU has a `device_name`."""
        import tvm

        from tvm_ext.targets import gpu_targets

        on_gpu = self._manifest.on_gpu
        return gpu_targets.handle(self._manifest.kind, self._wish) if on_gpu else tvm.cpu()

    def explain(self) -> str:
        """For each layer, its implementation and why that one won."""
        return explain.render(self._manifest)

    def run(self, /, *args: Given, **kwargs: Given) -> list[np.ndarray]:
        """Run on this machine. Inputs go by position or by name; outputs come in their order.

        Given tensors of PyTorch or CuPy on its device, a CUDA model returns such tensors too.
        """
        given, takes = self.signature.ordered(args, kwargs), self._manifest.kind == "cuda"
        pairs = zip(self.signature.inputs, given, strict=True)
        inputs = [x if takes and is_on_cuda(x) else port.accept(x) for port, x in pairs]
        return (self._run or self._start())(inputs)

    def _start(self) -> Run:
        with _starting.value:
            if not self._run:
                _check_runs_here(self._manifest)
                if self._manifest.on_gpu:
                    self.device  # noqa: B018  (without its runtime, the code would not load)
                for name in self._manifest.libs:
                    libraries.require(name)
                self._run = self._code.start(self._wish)
            return self._run

    def save(self, path: files.PathLike) -> None:
        """Write one shared library, weights included. An existing file stays whole on failure."""
        self._code.save(path)

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[bytes, int | str | None]]:
        """It is pickled as its saved file, and so comes back as a loaded model."""
        with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
            self.save(path := Path(folder, "model.so"))
            return unpickle, (path.read_bytes(), self._wish)


def _check_runs_here(manifest: saved.Manifest) -> None:
    manifest.check_runs_on(platform.machine(), probe.host_cpuinfo())
    if manifest.on_gpu:
        forking.check_gpu_usable()


class _Loaded:
    """The code of a saved model."""

    def __init__(self, file: BinaryIO, label: str) -> None:
        self._library = Library(file, label)
        self.manifest = saved.manifest_in(self._library.file, label)

    def start(self, device: int | str | None) -> Run:
        if self._library.address(calls.ENTRY) or self._library.address(calls.OPEN_ENTRY):
            return calls.Calls(self._library, self.manifest.signature)
        from tvm_ext.runtime import vm

        return vm.Machines(vm.module_of(self._library), self._library, self.manifest, device)

    def save(self, path: files.PathLike) -> None:
        with files.atomic_path(path) as staged:
            shutil.copyfile(self._library.path, staged)
            staged.chmod(staged.stat().st_mode | 0o100)


def load(path: files.PathLike, *, device: int | str | None = None) -> Model:
    """A model that `Model.save` wrote. It is native code: load only files that you trust.

    For OpenCL, `device` is a device's number or a part of its name.
    """
    with saved.opened(path) as file:
        code = _Loaded(file, str(path))
    code.manifest.check_device(device)
    _check_runs_here(code.manifest)
    model = Model(code, None, device)
    if code.manifest.kind in ("cuda", "rocm"):
        model.device  # noqa: B018  (says so now if there is none)
    return model


def unpickle(contents: bytes, device: int | str | None) -> Model:
    """Users' pickles name this function, so it keeps its module, its name and its arguments."""
    return Model(_Loaded(io.BytesIO(contents), "the pickled model"), None, device)
