"""Writes TIR as plain loops, for kernels whose steps depend on one another."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from tvm import te, tirx

Index: TypeAlias = "int | tirx.Expr"
Position: TypeAlias = "Index | tuple[Index, ...]"


class Ref:
    """A buffer that is read and written by subscript."""

    def __init__(self, code: "Code", buffer: tirx.Buffer, origin: Index = 0) -> None:
        self._code, self._buffer, self._origin = code, buffer, origin
        self.shape, self.dtype = list(buffer.ty.shape), str(buffer.ty.dtype)

    @property
    def address(self) -> tirx.Expr:
        return tirx.buffer_data(self._buffer)

    def __getitem__(self, at: Position) -> tirx.Expr:
        return tirx.BufferLoad(self._buffer, self._indices(at))

    def __call__(self, *at: Index) -> tirx.Expr:
        """As a TE tensor is read."""
        return self[at]

    def __setitem__(self, at: Position, value: "tirx.Expr | float") -> None:
        value = tirx.const(value, self.dtype) if isinstance(value, int | float) else value
        self._code.add(tirx.BufferStore(self._buffer, value.astype(self.dtype), self._indices(at)))

    def load(self, at: Index, lanes: int) -> tirx.Expr:
        """Adjacent elements of a flat buffer, as one vector."""
        return tirx.BufferLoad(self._buffer, [self._run(at, lanes)])

    def store(self, at: Index, vector: tirx.Expr) -> None:
        self._code.add(
            tirx.BufferStore(self._buffer, vector, [self._run(at, vector.ty.dtype.lanes)])
        )

    def after(self, count: Index) -> "Ref":
        """The same memory, in which `load` and `store` count from so many elements further on."""
        return Ref(self._code, self._buffer, self._origin + count)

    def _run(self, at: Index, lanes: int) -> tirx.Expr:
        first = self._code.index(self._origin + at)
        return tirx.Ramp(first, self._code.index(1), lanes) if lanes > 1 else first

    def _indices(self, at: Position) -> list[tirx.Expr]:
        return list(map(self._code.index, at if isinstance(at, tuple) else [at]))


class Code:
    """Collects statements."""

    def __init__(self, index_dtype: str) -> None:
        self._index_dtype = index_dtype
        self._bodies: list[list[tirx.Stmt]] = [[]]
        self._scratch: list[tirx.Stmt] = []

    def index(self, value: Index) -> tirx.Expr:
        dtype = self._index_dtype
        return tirx.const(value, dtype) if isinstance(value, int) else value.astype(dtype)

    def add(self, statement: tirx.Stmt) -> None:
        self._bodies[-1].append(statement)

    def scratch(self, shape: Sequence[Index], dtype: str = "float32") -> Ref:
        """Memory that lasts for the whole kernel, and starts undefined."""
        buffer = tirx.decl_buffer(list(shape), dtype, "scratch", layout=None)
        self._scratch.append(tirx.AllocBuffer(buffer))
        return Ref(self, buffer)

    def let(self, value: tirx.Expr) -> tirx.Var:
        """A name for `value`, so that it stands once however often it is used."""
        var = tirx.Var("value", value.ty)
        self.add(tirx.Bind(var, value))
        return var

    def local(self, *shape: int, dtype: str = "float32") -> Ref:
        """Memory that lasts for one iteration of the loop around this place."""
        buffer = tirx.decl_buffer(list(shape), dtype, "local", layout=None)
        self.add(tirx.AllocBuffer(buffer))
        return Ref(self, buffer)

    def shared(self, shape: Sequence[int], dtype: str = "float32", scope: str = "shared") -> Ref:
        """Memory of a GPU's work-group; in the scope "local", of one work-item."""
        buffer = tirx.decl_buffer(list(shape), dtype, scope.split(".")[0], scope=scope, layout=None)
        self.add(tirx.AllocBuffer(buffer))
        return Ref(self, buffer)

    @contextlib.contextmanager
    def threads(self, tag: str, count: int) -> Iterator[tirx.Var]:
        """One axis of a GPU's launch, such as "threadIdx.x"."""
        axis = te.thread_axis((0, count), tag)
        with self._within(lambda body: tirx.AttrStmt(axis, "thread_extent", count, body)):
            yield axis.var

    @contextlib.contextmanager
    def loop(self, count: Index, kind: int = tirx.ForKind.SERIAL) -> Iterator[tirx.Var]:
        var = tirx.Var("at", self._index_dtype)
        with self._within(lambda body: tirx.For(var, self.index(0), self.index(count), kind, body)):
            yield var

    def unrolled(self, count: int) -> contextlib.AbstractContextManager[tirx.Var]:
        return self.loop(count, tirx.ForKind.UNROLLED)

    def lanes(self, count: int) -> contextlib.AbstractContextManager[tirx.Var]:
        """A loop that becomes one vector."""
        return self.loop(count, tirx.ForKind.VECTORIZED)

    def when(self, condition: tirx.Expr) -> contextlib.AbstractContextManager[None]:
        return self._within(lambda body: tirx.IfThenElse(condition, body, None))

    def repeating(self, condition: tirx.Expr) -> contextlib.AbstractContextManager[None]:
        return self._within(lambda body: tirx.While(condition, body))

    def held(self, size: Index) -> Index:
        """What follows from open sizes, worked out once. In indices, its formula slows TVM."""
        if isinstance(size, int):
            return size
        cell = self.local(1, dtype=self._index_dtype)
        cell[0] = self.index(size)
        return self.let(cell[0])

    def pieces(
        self, size: Index, step: int, *shorter: int, last: int = 1
    ) -> Iterator[tuple[Index, int]]:
        """The start and the length of each piece: whole ones in a loop, and then any tail.

        An open tail is taken in loops of the `shorter` steps, and then of `last`, which divides it.
        """
        if not isinstance(size, int):
            done: Index = 0
            for length in dict.fromkeys((step, *shorter, last)):
                count = self.held((size - done) // length)
                with self.loop(count) as at:
                    yield done + at * length, length
                done = done + count * length
            return
        if size >= step:
            with self.loop(size // step) as at:
                yield at * step, step
        if size % step:
            yield size - size % step, size % step

    def vector(self, count: Index, value: Callable[[tirx.Var], tirx.Expr], dtype: str) -> Ref:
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


def written(
    name: str,
    write: Callable[..., None],
    inputs: Sequence[te.Tensor],
    outputs: Sequence[tuple[Sequence[Index], str]],
    index_dtype: str = "int32",
) -> "te.Tensor | Sequence[te.Tensor]":
    """Outputs of these shapes and types, filled by what `write(code, *inputs, *outputs)` adds."""

    def body(ins: Sequence[tirx.Buffer], outs: Sequence[tirx.Buffer]) -> tirx.Stmt:
        code = Code(index_dtype)
        write(code, *(Ref(code, buffer) for buffer in (*ins, *outs)))
        return code.statement()

    def declared(shape: Sequence[Index], dtype: str) -> tirx.Buffer:
        return tirx.decl_buffer(list(shape), dtype, name, layout=None)

    ins = [declared(tensor.shape, tensor.dtype) for tensor in inputs]
    shapes, outs = [list(shape) for shape, _ in outputs], [declared(*each) for each in outputs]
    return te.extern(shapes, list(inputs), body, name, in_buffers=ins, out_buffers=outs)
