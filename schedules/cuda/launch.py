"""A kernel of native/src/cuda as a TE stage: the struct that describes its layer, and its grid."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

import tvm
from tvm import s_tir, te, tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import division
from tvm_ext.schedules.cuda import expressions
from tvm_ext.schedules.cuda.expressions import Scalar
from tvm_ext.schedules.gpu import work_items
from tvm_ext.support import sizes
from tvm_ext.support.code import Code, Ref, written
from tvm_ext.support.sizes import Open, Size, is_open
from tvm_ext.workloads import Workload
from tvm_ext.workloads.base import CHANNEL
from tvm_ext.workloads.epilogue import Epilogue

TYPES = {"float16": "Half", "float32": "float", "bool": "bool"}
_NUMBERS = {"int32": "int", "uint32": "unsigned"}
_PREFIX = "tvm_ext_"
_HEADERS = ("ptx", "values", "tiles", "gemm", "attention", "windows")


@dataclass(frozen=True)
class Grid:
    """`cluster` neighbouring blocks run at the same time."""

    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


@dataclass
class Layer:
    """What a kernel's template parameter holds. A constant `tile_width` becomes `kTileWidth`."""

    tensors: dict[str, te.Tensor | Sequence[te.Tensor]]
    constants: dict[str, Size]
    #: For a constant that may be open, the length of the tiles along it.
    tiles: Mapping[str, int] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)
    #: Source that must stand before it.
    preamble: str = ""
    #: The open sizes that its functions use, each with the member that holds it.
    sizes: dict[Open, str] = field(default_factory=dict)

    def define(
        self, name: str, parameters: str, body: Callable[..., Scalar], result: str = "int"
    ) -> None:
        """Add a function that returns `body` of some integers."""
        names = parameters.split()
        value = expressions.text(body(*(tirx.Var(x, "int32") for x in names)), member=self._member)
        heading = f"DEVICE {result} {name}({', '.join(f'int {each}' for each in names)})"
        heading = f"{heading} const" if self.sizes else f"static {heading}"
        self.members.append(f"{heading} {{ return {value}; }}")

    def _member(self, size: Open) -> str:
        return self.sizes.setdefault(size, f"size{len(self.sizes)}")

    def numbers(self) -> dict[str, list[tirx.Expr]]:
        """By its declaration, the numbers of each member that is known only at run time."""

        def divisor(size: Size) -> list[tirx.Expr]:
            return [tirx.convert(size), *division.asked_for(tirx.convert(size))]

        found = {f"Open {member};": divisor(size) for size, member in self.sizes.items()}
        for name, size in self.constants.items():
            if is_open(size):
                tiles = work_items.ceil_div(size, self.tiles.get(name, 1))
                found[f"Tiled {_constant(name)};"] = [tirx.convert(size), *divisor(tiles)]
        return found

    def finish_with(self, steps: Epilogue, operands: Sequence[te.Tensor], exact: bool) -> None:
        """Add what `finish` in values.h needs."""
        roles = [step.role for step in steps if step.takes_operand]
        for name, wanted in (("by_channel", True), ("by_element", False)):
            pairs = zip(operands, roles, strict=True)
            self.tensors[name] = own = [it for it, role in pairs if (role == CHANNEL) == wanted]
            self.constants[name] = len(own)
        self.members.append(expressions.epilogue(steps, exact))


def _constant(name: str) -> str:
    return f"k{name.title().replace('_', '')}"


@functools.cache
def headers() -> str:
    """What must stand before the source of any call that `is_ours`."""
    folder = resources.files("tvm_ext.native").joinpath("src", "cuda")
    return "".join("\n" + folder.joinpath(f"{name}.h").read_text() for name in _HEADERS)


def waiting() -> tirx.Expr:
    """A call that lets a kernel of TVM's be launched early."""
    source = f"DEVICE void {_PREFIX}wait() {{ tvm_ext::await_inputs(); }}\n"
    return cuda_func_call(f"{_PREFIX}wait", source_code=source)


def is_ours(call: tvm.ir.Call) -> bool:
    """Whether `call` is that of `stage` or of `waiting`."""
    is_source = getattr(call.op, "name", "") == "tirx.cuda.func_call"
    return is_source and str(call.args[0].value).startswith(_PREFIX)


def stage(kernel: str, layer: Layer, grid: Grid, size: int, dtype: str) -> te.Tensor:
    """The `size` elements that `kernel` writes."""
    groups = {k: v if isinstance(v, Sequence) else [v] for k, v in layer.tensors.items()}
    inputs = [tensor for group in groups.values() for tensor in group]
    name, source = _source(kernel, layer, groups, dtype)

    def write(code: Code, *refs: Ref) -> None:
        numbers = [each for own in layer.numbers().values() for each in own]
        blocks = sizes.expressions(grid.blocks)
        with code.threads("blockIdx.x", blocks), code.threads("threadIdx.x", grid.threads):
            addresses = [*(each.address for each in refs), *numbers]
            if grid.shared_bytes:
                # The kernel names the memory itself; this has the launch ask for it.
                addresses.append(code.shared([grid.shared_bytes], "uint8", "shared.dyn").address)
                asked = tirx.const(grid.shared_bytes, "int64")
                code.add(tirx.AttrStmt(0, "tirx.dyn_smem_bytes", asked, tirx.Evaluate(0)))
            call = tirx.Evaluate(cuda_func_call(name, *addresses, source_code=source))
            if grid.cluster == 1:
                code.add(call)
            else:
                with code.threads("clusterCtaIdx.x", grid.cluster):
                    code.add(call)

    return written(kernel, write, inputs, [([size], dtype)])


def _source(
    kernel: str, layer: Layer, groups: Mapping[str, Sequence[te.Tensor]], dtype: str
) -> tuple[str, str]:
    """The name and the source of a function that takes the tensors, the result, and any numbers."""
    element = TYPES[str(next(iter(groups.values()))[0].dtype)]
    lines, given, count = [f"using Element = {element};"], [], 0
    for name, value in layer.constants.items():
        if not is_open(value):
            lines.append(f"static constexpr int {_constant(name)} = {int(value)};")
    for name, group in groups.items():
        kind = TYPES[str(group[0].dtype)] if group else "float" if name == "by_channel" else element
        casts = ", ".join(f"(const {kind}*)p{count + at}" for at in range(len(group)))
        is_array = isinstance(layer.tensors[name], Sequence)
        lines.append(f"const {kind}* {name}{f'[{max(len(group), 1)}]' * is_array};")
        given.append(f"{{{casts}}}" if is_array else casts)
        count += len(group)
    given.append(f"({TYPES[dtype]}*)p{count}")
    numbers = layer.numbers()
    body = "\n  ".join([*lines, f"{TYPES[dtype]}* out;", *numbers, *layer.members])
    name = f"{_PREFIX}{kernel}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    kinds = [_NUMBERS[str(each.ty.dtype)] for own in numbers.values() for each in own]
    given += [f"n{at}" for at in range(len(kinds))]
    listed = [f"void* p{at}" for at in range(count + 1)]
    parameters = ", ".join([*listed, *(f"{kind} n{at}" for at, kind in enumerate(kinds))])
    return name, "\n".join(
        [
            f"namespace tvm_ext {{{layer.preamble}\nstruct Of_{name} {{\n  {body}\n}};\n}}",
            f"DEVICE void {name}({parameters}, void* = nullptr) {{\n  using namespace tvm_ext;",
            f"  {kernel}(Of_{name}{{{', '.join(given)}}});\n}}\n",
        ]
    )


def schedule(cfg: Config, workload: Workload, sch: s_tir.Schedule) -> None:
    """The TE stages around a kernel are elementwise."""
    # A lone call is itself the root.
    for block in sch.get_child_blocks(sch.get_sblock(sch.mod["main"].body.block.name_hint)):
        if shape := [work_items.extent(sch, loop) for loop in sch.get_loops(block)]:
            width = work_items.vector_width(work_items.gpu_of(cfg), shape[-1])
            threads = work_items.group_size(cfg, math.prod(shape) // width)
            work_items.in_vectors(sch, block, width, threads)
