"""Mends `relax.BlockBuilder`."""

import threading
from collections.abc import Callable
from types import TracebackType

from tvm import relax

from tvm_ext._tvm import patching


def close_on_failure(builder: relax.BlockBuilder) -> None:
    """End the open block when an exception leaves a function; TVM warns of one that is left."""

    if "_exit_function_scope" in vars(builder):
        return

    def exit_function(
        stock: Callable[..., None],
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None:
            builder._end_block()
        stock(kind, error, traceback)

    patching.wrap(builder, "_exit_function_scope", exit_function)


class _OpenBuilders(threading.local):
    """As much of a list as `BlockBuilder` uses, with other contents on each thread."""

    def __init__(self) -> None:
        self._builders: list[relax.BlockBuilder] = []
        self.append, self.pop = self._builders.append, self._builders.pop

    def __len__(self) -> int:
        return len(self._builders)

    def __getitem__(self, position: int) -> relax.BlockBuilder:
        return self._builders[position]


def keep_apart_by_thread() -> None:
    """TVM has one stack of open builders for the process, which two threads would tangle."""
    builders = _OpenBuilders()
    for builder in relax.BlockBuilder._stack:
        builders.append(builder)
    relax.BlockBuilder._stack = builders
