"""Op strategies and hand-written schedules for Apache TVM.

Importing this package puts them in TVM's default CPU pipeline. The names in `__all__`, and those
that docs/api.md lists, are the public interface; everything else may change.
"""

import importlib as _importlib
from typing import Any as _Any

from tvm_ext import _versions  # noqa: F401  (checks TVM's version before TVM is imported)

# isort: split
from tvm_ext._tvm import startup as _startup  # noqa: F401  (also before TVM is imported)

# isort: split
from tvm_ext import strategies  # noqa: F401  (registers the built-in strategies)
from tvm_ext._tvm import frontends as _frontends
from tvm_ext._tvm import legalize as _legalize
from tvm_ext._tvm import pipelines as _pipelines
from tvm_ext._tvm import threads as _threads
from tvm_ext._tvm.patching import disabled
from tvm_ext.api import compile, import_model, load
from tvm_ext.errors import Error, Notice
from tvm_ext.model import Model
from tvm_ext.overrides import pin, replace_schedule
from tvm_ext.registry import OpStrategy, register_strategy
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
    """`tvm_ext.autotvm` and `tvm_ext.check` are imported when they are first used."""
    if name == "check":
        return _importlib.import_module("tvm_ext.checking").check
    if name == "autotvm":
        return _importlib.import_module("tvm_ext.autotvm")
    raise AttributeError(f"module 'tvm_ext' has no attribute {name!r}")
