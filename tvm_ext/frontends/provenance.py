"""Notes which Relax variable holds each tensor of the source model, for `tvm_ext.check`."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from tvm import relax

from tvm_ext.ops.array import site


class Tensor(NamedTuple):
    """`key` is how the model's own runtime knows the tensor: by name, or in TFLite by number."""

    key: str | int
    node: str
    variable: str


_notes: ContextVar[list[Tensor] | None] = ContextVar("tvm_ext_provenance", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Tensor]]:
    """The tensors that are imported within this block, in order."""
    notes: list[Tensor] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def note(key: str | int, value: object) -> None:
    """The node that is being converted has computed `value`."""
    if (notes := _notes.get()) is not None and isinstance(value, relax.Var):
        notes.append(Tensor(key, site.get().node, value.name))
