"""Op strategies and hand-written schedules for Apache TVM.

Importing this package puts them in TVM's default pipelines, whether TVM is imported before it or
after. The names in `__all__`, and those that docs/api.md lists, are the public interface;
everything else may change.
"""

import importlib as _importlib
import typing as _typing

from tvm_ext.hooks import importing as _importing
from tvm_ext.support import versions as _versions  # noqa: F401  (checks TVM before its import)
from tvm_ext.support.errors import Error, Notice

if _typing.TYPE_CHECKING:
    from tvm_ext._tvm.patching import disabled
    from tvm_ext.api import compile, import_model
    from tvm_ext.checking import check
    from tvm_ext.kernels.overrides import pin, replace_schedule
    from tvm_ext.kernels.registry import OpStrategy, register_strategy
    from tvm_ext.runtime.model import Model, load
    from tvm_ext.targets import target
    from tvm_ext.workloads import Operand, Workload

__all__ = [
    "Error",
    "Model",
    "Notice",
    "OpStrategy",
    "Operand",
    "Workload",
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

#: Each name is imported when it is first used, since most of them bring in TVM's compiler.
_HOMES = {
    "Model": "runtime.model",
    "OpStrategy": "kernels.registry",
    "Operand": "workloads",
    "Workload": "workloads",
    "check": "checking",
    "compile": "api",
    "disabled": "_tvm.patching",
    "import_model": "api",
    "load": "runtime.model",
    "pin": "kernels.overrides",
    "register_strategy": "kernels.registry",
    "replace_schedule": "kernels.overrides",
    "target": "targets",
}
_MODULES = ("autotvm", "boards", "deploy", "epilogue", "opencl", "strategies", "workloads")


def __getattr__(name: str) -> object:
    if name not in _HOMES and name not in _MODULES:
        raise AttributeError(f"module 'tvm_ext' has no attribute {name!r}")
    if name not in ("Model", "load"):
        _importlib.import_module("tvm")  # Threads that come at once wait here, for its patches too.
    module = _importlib.import_module(f"tvm_ext.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_MODULES})


_importing.install()
