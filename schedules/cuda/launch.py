"""A kernel of native/src/cuda as a TE stage: the struct that describes its layer, and its grid."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources

import tvm
from tvm import s_tir, te, tirx
from tvm.backend.cuda.op import cuda_func_call

from tvm_ext.kernels.config import Config
from tvm_ext.schedules.cuda import expressions
from tvm_ext.schedules.gpu import work_items
from tvm_ext.support.code import Code, Ref, written
from tvm_ext.workloads import Workload
from tvm_ext.workloads.base import CHANNEL
from tvm_ext.workloads.epilogue import Epilogue

TYPES = {"float16": "Half", "float32": "float", "bool": "bool"}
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
    constants: dict[str, int]
    members: list[str] = field(default_factory=list)
    #: Source that must stand before it.
    preamble: str = ""

    def finish_with(self, steps: Epilogue, operands: Sequence[te.Tensor], exact: bool) -> None:
        """Add what `finish` in values.h needs."""
        roles = [step.role for step in steps if step.takes_operand]
        for name, wanted in (("by_channel", True), ("by_element", False)):
            pairs = zip(operands, roles, strict=True)
            self.tensors[name] = own = [it for it, role in pairs if (role == CHANNEL) == wanted]
            self.constants[name] = len(own)
        self.members.append(expressions.epilogue(steps, exact))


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
        with code.threads("blockIdx.x", grid.blocks), code.threads("threadIdx.x", grid.threads):
            addresses = [each.address for each in refs]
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
    """The name and the source of a function that takes the tensors' addresses, the result last."""
    element = TYPES[str(next(iter(groups.values()))[0].dtype)]
    lines, given, count = [f"using Element = {element};"], [], 0
    for name, value in layer.constants.items():
        lines.append(f"static constexpr int k{name.title().replace('_', '')} = {int(value)};")
    for name, group in groups.items():
        kind = TYPES[str(group[0].dtype)] if group else "float" if name == "by_channel" else element
        casts = ", ".join(f"(const {kind}*)p{count + at}" for at in range(len(group)))
        is_array = isinstance(layer.tensors[name], Sequence)
        lines.append(f"const {kind}* {name}{f'[{max(len(group), 1)}]' * is_array};")
        given.append(f"{{{casts}}}" if is_array else casts)
        count += len(group)
    body = "\n  ".join([*lines, f"{TYPES[dtype]}* out;", *layer.members])
    name = f"{_PREFIX}{kernel}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    parameters = ", ".join(f"void* p{at}" for at in range(count + 1))
    return name, "\n".join(
        [
            f"namespace tvm_ext {{{layer.preamble}\nstruct Of_{name} {{\n  {body}\n}};\n}}",
            f"DEVICE void {name}({parameters}, void* = nullptr) {{\n  using namespace tvm_ext;",
            f"  {kernel}(Of_{name}{{{', '.join(given)}, ({TYPES[dtype]}*)p{count}}});\n}}\n",
        ]
    )


def schedule(cfg: Config, workload: Workload, sch: s_tir.Schedule) -> None:
    """The TE stages around a kernel are elementwise."""
    # A lone call is itself the root.
    for block in sch.get_child_blocks(sch.get_sblock(sch.mod["main"].body.block.name_hint)):
        if sizes := [work_items.extent(sch, loop) for loop in sch.get_loops(block)]:
            width = work_items.vector_width(work_items.gpu_of(cfg), sizes[-1])
            threads = work_items.group_size(cfg, math.prod(sizes) // width)
            work_items.in_vectors(sch, block, width, threads)
