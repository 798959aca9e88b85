"""Patches TVM and each of its frontends once it is imported, so that none is for our sake.

A process that only runs saved models then never pays for TVM's compiler, nor for PyTorch, which
TVM imports wherever it is installed.
"""

import importlib
import sys
import threading
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

#: TVM's package, and our module whose `patch(package)` mends it.
_PATCHES = {
    "tvm": "tvm_ext.hooks.compiler",
    "tvm.relax.frontend.onnx": "tvm_ext.frontends.onnx.importer",
    "tvm.relax.frontend.tflite": "tvm_ext.frontends.tflite.importer",
    "tvm.relax.frontend.torch": "tvm_ext.frontends.torch.importer",
}


class _Imports(threading.local):
    """A patch imports our modules, so it must wait while this thread is in the middle of one."""

    def __init__(self) -> None:
        self.depth = 0
        self.unpatched: list[str] = []


_imports = _Imports()


def install() -> None:
    """Patch the packages that are loaded, and the others when they are. Safe to call again."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        _imports.unpatched += [name for name in _PATCHES if sys.modules.get(name)]
        _patch_waiting()


def _patch_waiting() -> None:
    _imports.depth += 1
    try:
        while _imports.depth == 1 and _imports.unpatched:
            name = _imports.unpatched.pop(0)
            importlib.import_module(_PATCHES[name]).patch(sys.modules[name])
    finally:
        _imports.depth -= 1


class _Finder:
    """Finds a module as the other finders would, and watches its loader run it."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A reload, which has a target, leaves the patched classes as they are.
        if not (name in _PATCHES or name.startswith("tvm_ext.")) or target is not None:
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Watched(spec.loader)  # type: ignore[assignment]
        return spec


class _Watched:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader
        _imports.depth += 1
        try:
            self._loader.exec_module(module)
        finally:
            _imports.depth -= 1
        if module.__name__ in _PATCHES:
            _imports.unpatched.append(module.__name__)
        _patch_waiting()
