"""Op strategies and hand-written schedules for Apache TVM.

Importing this package puts them in TVM's default CPU pipeline. The names in `__all__`, and those
that docs/api.md lists, are the public interface; everything else may change.
"""

import importlib as _importlib
from typing import Any as _Any

from tvm_ext.support import versions as _versions  # noqa: F401  (checks TVM before its import)

# isort: split
from tvm_ext.hooks import startup as _startup  # noqa: F401  (also before TVM is imported)

# isort: split
from tvm_ext import strategies  # noqa: F401  (registers the built-in strategies)
from tvm_ext._tvm.patching import disabled
from tvm_ext.api import compile, import_model, load
from tvm_ext.hooks import frontends as _frontends
from tvm_ext.hooks import legalize as _legalize
from tvm_ext.hooks import pipelines as _pipelines
from tvm_ext.kernels.overrides import pin, replace_schedule
from tvm_ext.kernels.registry import OpStrategy, register_strategy
from tvm_ext.runtime import threads as _threads
from tvm_ext.runtime.model import Model
from tvm_ext.support.errors import Error, Notice
from tvm_ext.targets import target

__all__ = [
    "Error",
    "Model",
    "Notice",
    "OpStrategy",
    "check",
    "compile",
    "disabled",
    "import_model",
    "load",
    "pin",
    "register_strategy",
    "replace_schedule",
    "target",
]

_frontends.install()
_legalize.install()
_pipelines.install()
_threads.install()


def __getattr__(name: str) -> _Any:
    """`check` and the public modules are imported when they are first used."""
    if name == "check":
        return _importlib.import_module("tvm_ext.checking").check
    if name in ("autotvm", "boards", "deploy", "epilogue", "opencl"):
        return _importlib.import_module(f"tvm_ext.{name}")
    raise AttributeError(f"module 'tvm_ext' has no attribute {name!r}")
