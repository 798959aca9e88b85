"""Patches each of TVM's frontends once it is imported, so that none is imported for our sake."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# TVM's package, and our module whose `patch(package)` mends it.
_PATCHES = {
    "tvm.relax.frontend.onnx": "tvm_ext.frontends.onnx.importer",
    "tvm.relax.frontend.tflite": "tvm_ext.frontends.tflite.importer",
    "tvm.relax.frontend.torch": "tvm_ext.frontends.torch.importer",
}


def install() -> None:
    """Patch the frontends that are loaded, and the others when they are. Safe to call again."""
    if _Finder in sys.meta_path:
        return
    sys.meta_path.insert(0, _Finder)
    for name in _PATCHES:
        if name in sys.modules:
            _patch(sys.modules[name])


def _patch(package: ModuleType) -> None:
    importlib.import_module(_PATCHES[package.__name__]).patch(package)


class _Finder:
    """Finds a frontend as Python would, and has its loader patch it after running it."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # A reload, which has a target, leaves the patched classes as they are.
        if name not in _PATCHES or target is not None:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_patch(package: ModuleType) -> None:
                run(package)
                _patch(package)

            loader.exec_module = run_and_patch
        return spec
