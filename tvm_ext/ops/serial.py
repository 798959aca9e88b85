"""Kernels whose steps depend on one another, written as plain loops. They run on a CPU."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tvm import te, tirx

from tvm_ext.ops.array import Array, Size, kernels

Position: TypeAlias = "Size | tuple[Size, ...]"


class Ref:
    """A buffer that is read and written by subscript."""

    def __init__(self, code: "Code", buffer: tirx.Buffer) -> None:
        self._code, self._buffer = code, buffer
        self.shape, self.dtype = list(buffer.ty.shape), str(buffer.ty.dtype)

    def __getitem__(self, at: Position) -> tirx.Expr:
        return tirx.BufferLoad(self._buffer, _indices(at))

    def __setitem__(self, at: Position, value: "tirx.Expr | float") -> None:
        value = tirx.const(value, self.dtype) if isinstance(value, int | float) else value
        self._code.add(tirx.BufferStore(self._buffer, value.astype(self.dtype), _indices(at)))


def _indices(at: Position) -> list[tirx.Expr]:
    return [_index(each) for each in (at if isinstance(at, tuple) else [at])]


def _index(value: Size) -> tirx.Expr:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


class Code:
    """Collects statements."""

    def __init__(self) -> None:
        self._bodies: list[list[tirx.Stmt]] = [[]]
        self._scratch: list[tirx.Stmt] = []

    def add(self, statement: tirx.Stmt) -> None:
        self._bodies[-1].append(statement)

    def scratch(self, shape: Sequence[Size], dtype: str) -> Ref:
        """Memory of the kernel's own, which starts undefined."""
        buffer = tirx.decl_buffer(list(shape), dtype, "scratch", layout=None)
        self._scratch.append(tirx.AllocBuffer(buffer))
        return Ref(self, buffer)

    @contextlib.contextmanager
    def loop(self, count: Size) -> Iterator[tirx.Var]:
        var, zero = tirx.Var("at", "int64"), _index(0)
        with self._within(
            lambda body: tirx.For(var, zero, _index(count), tirx.ForKind.SERIAL, body)
        ):
            yield var

    def when(self, condition: tirx.Expr) -> contextlib.AbstractContextManager[None]:
        return self._within(lambda body: tirx.IfThenElse(condition, body, None))

    def vector(self, count: Size, value: Callable[[tirx.Var], tirx.Expr], dtype: str) -> Ref:
        """New scratch memory, with `value` of each index."""
        result = self.scratch([count], dtype)
        with self.loop(count) as at:
            result[at] = value(at)
        return result

    def statement(self) -> tirx.Stmt:
        return tirx.stmt_seq(*self._scratch, *self._bodies[0])

    @contextlib.contextmanager
    def _within(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        self._bodies.append([])
        yield
        self.add(wrap(tirx.stmt_seq(*self._bodies.pop())))


def kernel(
    name: str,
    write: Callable[..., None],
    inputs: Sequence[Array],
    outputs: Sequence[tuple[Sequence[Size], str]],
) -> list[Array]:
    """Outputs of these shapes and types, filled by what `write(code, *inputs, *outputs)` adds."""

    def define(
        shapes: Sequence[Sequence[Size]], *tensors: te.Tensor
    ) -> te.Tensor | Sequence[te.Tensor]:
        def body(ins: Sequence[tirx.Buffer], outs: Sequence[tirx.Buffer]) -> tirx.Stmt:
            code = Code()
            write(code, *(Ref(code, buffer) for buffer in (*ins, *outs)))
            return code.statement()

        def declared(shape: Sequence[Size], dtype: str) -> tirx.Buffer:
            return tirx.decl_buffer(list(shape), dtype, name, layout=None)

        ins = [declared(tensor.shape, tensor.dtype) for tensor in tensors]
        outs = [declared(shape, dtype) for shape, (_, dtype) in zip(shapes, outputs, strict=True)]
        return te.extern(shapes, list(tensors), body, name, in_buffers=ins, out_buffers=outs)

    return kernels(name, define, [list(shape) for shape, _ in outputs], *inputs)
