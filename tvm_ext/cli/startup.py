"""Loads TVM without PyTorch for the `tvm-ext` command.

A command that may need PyTorch is left to load it in TVM's order.
"""

import gc
import sys
from pathlib import Path

from tvm_ext.support import tvm_import


def _is_command_without_torch(argv: list[str]) -> bool:
    starts = (at for at, word in enumerate(argv[:3]) if Path(word).name in ("tvm-ext", "tvm_ext"))
    arguments = argv[next(starts, len(argv)) + 1 :]
    needs_torch = any(
        word.lower().endswith(".pt2") or word.startswith("--plugin") for word in arguments
    )
    return bool(arguments) and not needs_torch


if _is_command_without_torch(sys.orig_argv):
    # What imports make is never garbage, so looking through it, now or at the exit, is a waste.
    gc.disable()
    tvm_import.without_torch()
    gc.freeze()
    gc.enable()
