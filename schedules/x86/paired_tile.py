"""The register tile of Winograd's inner product, for AVX2.

It is assembly, since LLVM adds a copy of a register for every fifth instruction, and spills.
"""

import functools
import itertools

from tvm import ir, tirx
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.lowering.hints import LINE_BYTES

#: Eight sums, four weights and a pair of inputs fit the registers. Five pixels are no faster.
PIXELS, BLOCKS, LANES = 4, 2, 8
#: The floats that one step reads of the pixels, and of the weights: two chunks of channels.
PIXEL_RUN, WEIGHT_RUN = 2 * PIXELS * LANES, 2 * LANES * BLOCKS * LANES

_SUMS = PIXELS * BLOCKS
_X1, _X2 = "%ymm14", "%ymm15"


def runs_on(cpu: Cpu) -> bool:
    return cpu.arch == "x86_64" and cpu.lanes == LANES and "avx2" in cpu.features


def _pair(lane: int) -> list[str]:
    """One block takes the pair by two additions and an FMA, and the other by two FMAs."""
    loaded = [f"%ymm{_SUMS + at}" for at in range(2 * BLOCKS)]
    lines = [f"vmovups {(lane * 4 + at) * 32}($1), {it}" for at, it in enumerate(loaded)]
    paired, plain = lane % 2, 1 - lane % 2
    for pixel in range(PIXELS):
        sums = [f"%ymm{pixel * BLOCKS + block}" for block in range(BLOCKS)]
        lines += [
            f"vbroadcastss {(pixel * LANES + lane) * 4 - 128}($0), {_X1}",
            f"vbroadcastss {((PIXELS + pixel) * LANES + lane) * 4 - 128}($0), {_X2}",
            f"vfmadd231ps {_X1}, {loaded[plain]}, {sums[plain]}",
            f"vaddps {_X1}, {loaded[BLOCKS + paired]}, {_X1}",
            f"vfmadd231ps {_X2}, {loaded[BLOCKS + plain]}, {sums[plain]}",
            f"vaddps {_X2}, {loaded[paired]}, {_X2}",
            f"vfmadd231ps {_X1}, {_X2}, {sums[paired]}",
        ]
    return lines


@functools.cache
def _function(name: str, fetched: int) -> str:
    lines = [
        # Starting from zero keeps the sums short, and so their roundings small.
        *(f"vxorps %xmm{at}, %xmm{at}, %xmm{at}" for at in range(_SUMS)),
        "sub $$-128, $0",  # Every displacement then fits a byte.
        ".p2align 5",
        "1:",
        *(f"prefetcht1 {at}($2)" for at in range(0, fetched, LINE_BYTES)),
        *itertools.chain.from_iterable(map(_pair, range(LANES))),
        f"add $${PIXEL_RUN * 4}, $0",
        f"add $${WEIGHT_RUN * 4}, $1",
        f"add $${fetched}, $2",
        "dec ${3:k}",
        "jnz 1b",
        *(f"vaddps {at * 32}($8), %ymm{at}, %ymm{at}" for at in range(_SUMS)),
        *(f"vmovups %ymm{at}, {at * 32}($8)" for at in range(_SUMS)),
    ]
    clobbers = [f"~{{xmm{at}}}" for at in range(16)]
    constraints = ",".join([*["=&r"] * 4, *"0123r", *clobbers, "~{flags}", "~{memory}"])
    given, text = "ptr %pixels, ptr %weights, ptr %ahead, i32 %steps, ptr %sums", "\\0A".join(lines)
    # LLVM takes it for one instruction, and would unroll the loops around it.
    call = (
        f'call {{ptr, ptr, ptr, i32}} asm sideeffect "{text}", "{constraints}"({given}) noduplicate'
    )
    return f"define i32 @{name}({given}) nounwind {{\n%ends = {call}\nret i32 0\n}}\n"


def add_products(
    sums: Expr, pixels: Expr, weights: Expr, steps: Expr, ahead: Expr, fetched: int
) -> tirx.Stmt:
    """Add one or more `steps` to a tile's sums. Each array is given by its first element.

    Each step also fetches so many bytes more, starting `ahead` bytes after `weights`.
    """
    name, (sums, pixels, weights) = (
        f"paired_tile_{fetched}",
        map(tirx.address_of, (sums, pixels, weights)),
    )
    later = tirx.handle_add_byte_offset(weights, ahead)
    call = tirx.call_extern("int32", name, pixels, weights, later, steps.astype("int32"), sums)
    source = ir.StringImm(_function(name, fetched))
    return tirx.AttrStmt(0, "pragma_import_llvm", source, tirx.Evaluate(call))
