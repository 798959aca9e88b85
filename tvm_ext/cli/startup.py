"""Loads TVM without PyTorch for the `tvm-ext` command.

TVM's FFI imports PyTorch wherever it is installed. That takes seconds, and its memory makes each
of the tuner's forks slower. A command that may need PyTorch is left to load it in TVM's order.
"""

import importlib
import sys
from pathlib import Path


def _is_command_without_torch(argv: list[str]) -> bool:
    starts = (at for at, word in enumerate(argv[:3]) if Path(word).name in ("tvm-ext", "tvm_ext"))
    arguments = argv[next(starts, len(argv)) + 1 :]
    needs_torch = any(
        word.lower().endswith(".pt2") or word.startswith("--plugin") for word in arguments
    )
    return bool(arguments) and not needs_torch


if "torch" not in sys.modules and _is_command_without_torch(sys.orig_argv):
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm")
    finally:
        del sys.modules["torch"]
