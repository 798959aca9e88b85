"""A model as a flat list of kernel calls, whose tensors share one arena by their lifetimes."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import tvm
from tvm import relax, s_tir, tirx
from tvm_ffi import structural_equal

from tvm_ext._tvm import stack
from tvm_ext.hardware.cpus import ALIGNMENT
from tvm_ext.kernels.lowering.tir import find
from tvm_ext.passes import vm
from tvm_ext.runtime.calls import aligned
from tvm_ext.support import size_rules, sizes
from tvm_ext.support.relax_utils import (
    bindings,
    bound_variables,
    byte_count,
    is_static,
    op_name,
    size_in_bytes,
    static_shape,
)
from tvm_ext.support.sizes import Size


@dataclass(eq=False)
class Memory:
    """Bytes that one or more tensors lie in. `start` is an offset, or a position among the ends.

    The ends are the caller's inputs and then its outputs.
    """

    home: Literal["arena", "weights", "spectra", "ends"]
    size: int
    start: int = 0


class Place(NamedTuple):
    memory: Memory
    offset: int
    size: int


class Call(NamedTuple):
    """Without a `kernel`, the first argument is copied to the second."""

    kernel: str | None
    arguments: Sequence[Place]
    #: The open sizes that the kernel takes after its tensors.
    numbers: Sequence[Size] = ()


#: Writes a size, or the start of a piece of the arena, in C.
Number = Callable[[Size | Memory], str]


def _fixed(wanted: Size | Memory) -> str:
    return str(wanted.start if isinstance(wanted, Memory) else int(wanted))


@dataclass
class CallList:
    calls: list[Call] = field(default_factory=list)
    #: By name. The scratch memory of each has become its last arguments.
    kernels: dict[str, tirx.PrimFunc] = field(default_factory=dict)
    #: By their offsets.
    weights: dict[int, tvm.runtime.Tensor] = field(default_factory=dict)
    weight_bytes: int = 0
    #: With open sizes, this and the starts in the arena are those at the typical values.
    arena_bytes: int = 0
    #: The pieces of the arena from the bottom up, each with those that must lie below it.
    stacking: dict[Memory, list[Memory]] = field(default_factory=dict)
    #: Of each scratch buffer of open size.
    scratch_elements: list[Size] = field(default_factory=list)

    def add_scratch(self, needed: Callable[[Call], Size]) -> None:
        """Give each kernel's call a last tensor, of the bytes that it needs for itself."""
        self.calls = [
            x._replace(arguments=[*x.arguments, _whole("arena", needed(x))]) if x.kernel else x
            for x in self.calls
        ]
        self.share_arena()

    def share_arena(self) -> None:
        self.arena_bytes, self.stacking = _share_arena(self.calls)

    def joined_weights(self) -> np.ndarray:
        joined = aligned(self.weight_bytes)[0]
        joined[:] = 0
        for start, tensor in self.weights.items():
            contents = tensor.numpy().reshape(-1).view(np.uint8)
            joined[start : start + contents.size] = contents
        return joined

    def statements(
        self, call: Callable[[str, list[str]], str], number: Number = _fixed
    ) -> Iterator[str]:
        """The calls in C, on the byte pointers `ends[]`, `arena` and `weights`.

        `call` writes one, from its kernel's name and its arguments.
        """
        for kernel, arguments, numbers in self.calls:
            addresses = [_address(each, number) for each in arguments]
            if kernel:
                yield call(kernel, [*addresses, *map(number, numbers)])
            elif (size := arguments[0].size) != 0:
                yield f"__builtin_memcpy({addresses[1]}, {addresses[0]}, {number(size)});"


def _address(place: Place, number: Number) -> str:
    memory, offset, _ = place
    if memory.home == "ends":
        return f"ends[{memory.start}] + {number(offset)}"
    start = number(memory) if memory.home == "arena" else memory.start
    return f"{memory.home} + {start} + {number(offset)}"


class NeedsVmError(Exception):
    """The model is no flat list. `culprit` is a kernel's, an operator's or a variable's name."""

    def __init__(self, culprit: str, reason: str) -> None:
        super().__init__(culprit, reason)
        self.culprit, self.reason = culprit, reason


def of(mod: tvm.IRModule, unaligned: Collection[int]) -> CallList | None:
    """What `required` gives, or None."""
    try:
        return required(mod, unaligned)
    except NeedsVmError:
        return None


def required(mod: tvm.IRModule, unaligned: Collection[int]) -> CallList:
    """The list for a scheduled module that has no control flow, unnamed open sizes or other calls.

    `unaligned` gives the inputs whose readers take any address; the others are copied first.
    """
    main = mod["main"]
    for param in main.params:
        if not is_static(param.ty):
            raise NeedsVmError(param.name, "has a shape that is not fixed")
    for binding in bindings(main):
        value = binding.value
        if isinstance(value, relax.If | relax.Function):
            raise NeedsVmError(_culprit(value), "is control flow")
        if isinstance(binding, relax.MatchCast) and sizes.is_open(static_shape(value.ty)):
            raise NeedsVmError(binding.var.name, "has a shape that is checked at run time")
        if op_name(value) == "relax.call_tir_inplace":
            raise NeedsVmError(_culprit(value), "could write to an input or to the weights")
    if unsized := [each for each in bindings(main) if not is_static(each.var.ty)]:
        raise NeedsVmError(_first_unsized(unsized), "has a shape that depends on the data")
    for var, func in mod.functions.items():
        if isinstance(func, relax.Function) and var.name_hint != "main":
            raise NeedsVmError(var.name_hint, "is control flow")
    made = _Lister(vm.with_explicit_memory(mod), unaligned).made
    made.share_arena()
    return made


def _first_unsized(unsized: Sequence[relax.Binding]) -> str:
    """The model's own node, if the importer named a size after it, or else a layer."""
    if " node " in (name := unsized[0].var.name):
        return str(name)
    tensors = (each for each in unsized if isinstance(each.var.ty, relax.TensorType))
    return _culprit(next(tensors, unsized[0]).value)


def _culprit(expr: relax.Expr) -> str:
    """The function that `expr` calls, or else its kind."""
    parts = [expr.op, *expr.args[:1]] if isinstance(expr, relax.Call) else []
    for part in parts:
        if isinstance(part, tvm.ir.GlobalVar):
            return str(part.name_hint)
        if isinstance(part, relax.ExternFunc):
            return str(part.global_symbol)
    return op_name(expr).removeprefix("relax.") or type(expr).__name__


def _size(ty: relax.Type) -> int:
    if (size := size_in_bytes(ty)) is None:
        raise NeedsVmError(str(ty), "is no tensor of a fixed shape")
    return size


def _whole(home: Literal["arena", "weights", "ends"], size: int, start: int = 0) -> Place:
    return Place(Memory(home, size, start), 0, size)


def padded(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


Bound = Mapping[tirx.Var, Size]
Places = Place | list["Places"]


class _Lister:
    def __init__(self, mod: tvm.IRModule, unaligned: Collection[int]) -> None:
        self.made, self._mod = CallList(), mod
        self._places: dict[relax.Expr, Places] = {}
        self._scratch: dict[str, list[tirx.Var]] = {}
        self._constants: dict[int, list[tuple[relax.Expr, Place]]] = {}
        main = mod["main"]
        for position, param in enumerate(main.params):
            place = given = _whole("ends", _size(param.ty), position)
            if position not in unaligned:
                place = _whole("arena", given.size)
                self.made.calls.append(Call(None, [given, place]))
            self._places[param] = place
        for binding in bindings(main):
            self._places[binding.var] = self._of(binding.value)
        for position, place in enumerate(_leaves(self._of(main.body.body)), len(main.params)):
            if place.memory.home == "arena" and place.size == place.memory.size:
                place.memory.home, place.memory.start = "ends", position
            else:
                self.made.calls.append(Call(None, [place, _whole("ends", place.size, position)]))

    def _of(self, expr: relax.Expr) -> Places:
        if expr in self._places:
            return self._places[expr]
        if isinstance(expr, tvm.ir.GenericConst):
            return self._constant(expr)
        if isinstance(expr, relax.Tuple):
            return list(map(self._of, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            return self._of(expr.tuple_value)[expr.index]  # type: ignore[return-value]
        if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.GlobalVar):
            self._call(expr.op.name_hint, expr.args)
            return []
        match op_name(expr):
            case "relax.builtin.alloc_tensor":
                return _whole("arena", _size(expr.ty))
            case "relax.reshape" | "relax.memory.ensure_zero_offset":
                return self._tensor(expr.args[0])
            case "relax.memory.view" if isinstance(expr.args[3].ty, tvm.ir.PrimType):
                memory, offset, _ = self._tensor(expr.args[0])
                with contextlib.suppress(sizes.NotStatic):
                    if (shift := sizes.whole(expr.args[3])) % ALIGNMENT == 0:
                        return Place(memory, offset + shift, _size(expr.ty))
        raise NeedsVmError(_culprit(expr), "calls TVM's runtime")

    def _tensor(self, expr: relax.Expr) -> Place:
        if not isinstance(place := self._of(expr), Place):
            raise NeedsVmError(_culprit(expr), "is a tuple where a tensor is due")
        return place

    def _constant(self, constant: tvm.ir.GenericConst) -> Place:
        """Equal ones, such as tied weights, are stored once."""
        size = _size(constant.ty)
        alike = self._constants.setdefault(size, [])
        for other, place in alike:
            if structural_equal(other, constant):
                return place
        place = _whole("weights", size, self.made.weight_bytes)
        self.made.weights[self.made.weight_bytes] = constant.value
        self.made.weight_bytes += padded(max(size, 1))
        alike.append((constant, place))
        return place

    def _call(self, name: str, given: Sequence[relax.Expr]) -> None:
        func = self._mod[name]
        bound = bound_variables(func, given) if isinstance(func, tirx.PrimFunc) else {}
        if name not in self._scratch:
            if not isinstance(func, tirx.PrimFunc) or not _stands_alone(func, bound):
                raise NeedsVmError(name, "calls TVM's runtime")
            self.made.kernels[name], self._scratch[name] = _with_scratch_arguments(func, bound)
        arguments = [
            self._tensor(x)
            for x, param in zip(given, func.params, strict=True)
            if param not in bound
        ]
        for buffer in self._scratch[name]:
            shape = [sizes.whole(size, bound) for size in buffer.ty.shape]
            arguments.append(_whole("arena", byte_count(shape, buffer.ty.dtype)))
            self.made.scratch_elements += filter(sizes.is_open, [math.prod(shape)])
        self.made.calls.append(Call(name, arguments, list(bound.values())))


def _leaves(places: Places) -> list[Place]:
    return [places] if isinstance(places, Place) else [x for each in places for x in _leaves(each)]


def _stands_alone(func: tirx.PrimFunc, bound: Bound) -> bool:
    """Whether it takes only tensors of known shape, and looks up no function by its name."""
    called = (op_name(call) for call in find(func.body, tvm.ir.Call))
    by_name = any(name.startswith("tirx.tvm_call_packed") for name in called)
    return all(x in bound or _is_known(x, bound) for x in func.params) and not by_name


def _with_scratch_arguments(
    func: tirx.PrimFunc, bound: Bound
) -> tuple[tirx.PrimFunc, list[tirx.Var]]:
    """The buffers between a kernel's stages, which are returned too, become its last tensors.

    Its variables follow them.
    """
    tensors = [each for each in func.params if each not in bound]
    root = func.body.block if isinstance(func.body, s_tir.SBlockRealize) else None
    if root is None or root.alloc_buffers or not isinstance(root.body, tirx.SeqStmt):
        return tirx.PrimFunc([*tensors, *bound], func.body, attrs=func.attrs) if bound else func, []

    def moves(statement: tirx.Stmt) -> bool:
        if not isinstance(statement, tirx.AllocBuffer) or _is_known(statement.buffer, {}):
            return scratch_bytes(statement) > 0
        return _is_known(statement.buffer, bound)

    buffers = [each.buffer for each in root.body.seq if moves(each)]
    body = tirx.SeqStmt([tirx.Evaluate(0) if moves(x) else x for x in root.body.seq])
    body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return tirx.PrimFunc([*tensors, *buffers, *bound], body, attrs=func.attrs), buffers


def scratch_bytes(statement: tirx.Stmt) -> int:
    """0 unless it allocates what belongs in the arena."""
    if not isinstance(statement, tirx.AllocBuffer) or not _is_known(buffer := statement.buffer, {}):
        return 0
    size = byte_count(buffer.ty.shape, buffer.ty.dtype)
    return size if size >= stack.TVM_LIMIT else 0


def _is_known(buffer: tirx.Var, bound: Bound) -> bool:
    """Whether it is a buffer whose shape is fixed, or follows from the variables in `bound`."""
    if not tirx.is_buffer_var(buffer):
        return False
    try:
        with size_rules.within(None):
            for size in (*buffer.ty.shape, *buffer.ty.strides):
                sizes.whole(size, bound)
    except sizes.NotStatic:
        return False
    return True


def _share_arena(calls: Sequence[Call]) -> tuple[int, dict[Memory, list[Memory]]]:
    """Give each piece of the arena its offset, the largest first. Returns its size and stacking."""
    lives: dict[Memory, range] = {}
    for number, call in enumerate(calls):
        for memory in (each.memory for each in call.arguments if each.memory.home == "arena"):
            lives[memory] = range(lives[memory].start if memory in lives else number, number + 1)
    placed: list[Memory] = []
    usual = {memory: sizes.typical(memory.size) for memory in lives}

    def rivals(memory: Memory, among: Iterable[Memory]) -> list[Memory]:
        life = lives[memory]
        return [x for x in among if lives[x].start < life.stop and life.start < lives[x].stop]

    for memory in sorted(lives, key=lambda each: -usual[each]):
        memory.start = 0
        for rival in sorted(rivals(memory, placed), key=lambda each: each.start):
            if memory.start + usual[memory] <= rival.start:
                break
            memory.start = max(memory.start, padded(rival.start + usual[rival]))
        placed.append(memory)
    placed.sort(key=lambda each: each.start)
    stacking = {memory: rivals(memory, placed[:at]) for at, memory in enumerate(placed)}
    return max((padded(each.start + usual[each]) for each in placed), default=0), stacking
