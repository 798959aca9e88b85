"""Keeps a refused model from leaving TVM's log lines on stderr."""

from typing import Any

from tvm import relax

from tvm_ext._tvm import patching


def close_on_failure(builder: relax.BlockBuilder) -> None:
    """End the open block when an exception leaves a function; TVM warns of one that is left."""

    if "_exit_function_scope" in vars(builder):
        return

    def exit_function(stock: Any, kind: Any, error: Any, traceback: Any) -> None:
        if kind is not None:
            builder._end_block()
        stock(kind, error, traceback)

    patching.wrap(builder, "_exit_function_scope", exit_function)
