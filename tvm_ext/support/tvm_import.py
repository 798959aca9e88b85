"""TVM's FFI imports PyTorch wherever it is installed. That takes seconds, and slows every fork."""

import importlib
import sys


def without_torch() -> None:
    """Import TVM as if PyTorch were not installed, unless that is already loaded."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("tvm")
        finally:
            del sys.modules["torch"]
