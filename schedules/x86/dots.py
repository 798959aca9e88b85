"""Integer products on x86. Each step broadcasts four bytes of a pixel from memory."""

import functools
from collections.abc import Sequence

from tvm import tirx
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.schedules.dots import MIXED_BYTES, WORDS, Dot, IntegerUnit
from tvm_ext.schedules.microkernel import Tile
from tvm_ext.schedules.vectors import count, intrinsic, like, splat

_PMADDWD = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
_CURRENT_ROUNDING = 4


def unit(cpu: Cpu) -> IntegerUnit:
    lanes = 16 if "avx512bw" in cpu.features else 8 if "avx2" in cpu.features else 4
    registers = min(cpu.registers, 32 if lanes == 16 else 16)
    dot = functools.partial(Dot, lanes=lanes)

    def leaving(spare: int) -> functools.partial[bool]:
        return functools.partial(_fits, registers - spare)

    dots = []
    if "avx512vnni" in cpu.features or ("avxvnni" in cpu.features and lanes == 8):
        # Two pipes of latency 5.
        vnni = functools.partial(dot, cost=1, fits=leaving(1), in_flight=10)
        dots.append(vnni("vpdpbusd", MIXED_BYTES, depth=4, add=functools.partial(_vnni, "busd")))
        dots.append(vnni("vpdpwssd", WORDS, depth=2, add=functools.partial(_vnni, "wssd")))
        return IntegerUnit(tuple(dots), lanes, _nearest)
    if lanes > 4:
        # It saturates two products to 16 bits, which 2 * 255 * 64 and 256 * -128 just fit.
        narrow = functools.partial(dot, cost=3, fits=leaving(3), weight_bound=64)
        dots.append(narrow("vpmaddubsw", MIXED_BYTES, depth=4, add=_add_bytes, pair_bound=256))
    name = "vpmaddwd" if lanes > 4 else "pmaddwd"
    dots.append(dot(name, WORDS, depth=2, add=_add_words, cost=2, fits=leaving(2)))
    return IntegerUnit(tuple(dots), lanes, _nearest)


def _fits(registers: int, tile: Tile) -> bool:
    # Each pixel may need an address register too.
    return tile.pixels * tile.blocks + tile.blocks <= registers and tile.pixels <= 12


def _vnni(name: str, sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    lanes = count(sums)
    return intrinsic(f"x86.avx512.vpdp{name}.{32 * lanes}", "int32", lanes, sums, *pixels, *weights)


def _add_words(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    return sums + intrinsic(_PMADDWD[count(sums)], "int32", count(sums), *pixels, *weights)


def _add_bytes(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    pairs = intrinsic(_PMADDUBSW[count(sums)], "int16", 2 * count(sums), *pixels, *weights)
    return _add_words(sums, [pairs], [like(1, pairs)])


def _nearest(x: Expr) -> Expr:
    if count(x) == 16:
        unused, every_lane = splat(tirx.const(0, "int32"), 16), tirx.const(-1, "int16")
        settings = unused, every_lane, tirx.const(_CURRENT_ROUNDING, "int32")
        return intrinsic("x86.avx512.mask.cvtps2dq.512", "int32", 16, x, *settings)
    name = "x86.avx.cvt.ps2dq.256" if count(x) == 8 else "x86.sse2.cvtps2dq"
    return intrinsic(name, "int32", count(x), x)
