"""Integer products on WebAssembly, on a Cortex-M, and in plain arithmetic on any other CPU."""

from collections.abc import Sequence

from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules import dots
from tvm_ext.schedules.dots import WORDS, Dot, IntegerUnit
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.schedules.vectors import bits_as, intrinsic, joined, parts


def unit(cpu: Cpu) -> IntegerUnit:
    def fits(tile: Tile) -> bool:
        return tile.pixels * tile.blocks + tile.blocks + 2 <= cpu.registers

    dot, lanes = Dot("mul", WORDS, 4, 1, dots.widening_add, 2, fits, (1, 2)), 4
    if cpu.arch == "wasm32":
        dot = Dot("i32x4.dot", WORDS, 4, 2, _wasm_dot, 2, fits, (1, 1))
    elif cpu.arch == "thumbv7em":
        # Thirteen general registers hold four sums, their factors and the addresses.
        dot = Dot("smlad", WORDS, 2, 2, _smlad, 2, lambda it: it in ((1, 1), (2, 1)), (1, 6), 1)
        lanes = 1
    return IntegerUnit((dot,), lanes, dots.nearest_by_addition)


def _wasm_dot(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    return sums + intrinsic("wasm.dot", "int32", 4, *pixels, *weights)


def _smlad(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    factors = (parts(bits_as(each[0], "int32"), 1) for each in (pixels, weights))
    lanes = zip(*factors, parts(sums, 1), strict=True)
    return joined([intrinsic("arm.smlad", "int32", 1, *each) for each in lanes])
