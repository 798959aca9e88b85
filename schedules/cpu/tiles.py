"""The register tile that every matrix-like kernel ends in: pixels by blocks of output channels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.tirx import Expr

from tvm_ext.hardware.cpus import Cpu
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.lowering import hints
from tvm_ext.schedules.microkernel import Microkernel, Tile
from tvm_ext.support.integers import ceil_div as ceil_div
from tvm_ext.workloads.epilogue import Epilogue

#: Wider tiles gain nothing: they only lengthen the code and the tails.
_TILES = [Tile(pixels, blocks) for pixels in range(1, 17) for blocks in range(1, 9)]
#: The usual `far_cost`, where the last cache is near the cores.
FAR_COST = 6.0
#: The part of the last cache that a layer can count on, as a multiple of L2.
LAST_CACHE_IN_L2S = 6


def far_cost(cpu: Cpu) -> float:
    """Reading a vector that is not in this core's L2, in FMA issue slots."""
    return cpu.l3_cost or FAR_COST


def divisors(size: int) -> list[int]:
    """The divisors of `size`, rising."""
    small = [d for d in range(1, math.isqrt(size) + 1) if size % d == 0]
    return sorted({*small, *(size // d for d in small)})


def largest_divisor(size: int, limit: float) -> int:
    """The largest divisor of `size` that is at most `limit`, or 1."""
    return max((d for d in divisors(size) if d <= limit), default=1)


@functools.lru_cache(maxsize=4096)
def candidates(micro: Microkernel, pixels: int, blocks: int) -> tuple[Tile, ...]:
    """The tiles that fit the registers, for a row of `pixels` by `blocks`; the cheapest first."""
    tiles = [each for each in _TILES if each.pixels <= pixels and each.blocks <= blocks]
    tiles = sorted(
        filter(micro.fits, tiles), key=lambda tile: row_cost(micro, tile, pixels, blocks)
    )
    limit = 1.3 * row_cost(micro, tiles[0], pixels, blocks)
    return tuple(tile for tile in tiles[:12] if row_cost(micro, tile, pixels, blocks) <= limit)


def define_tile(
    cfg: Config,
    likely: Sequence[Tile],
    default: Tile | None = None,
    name: str = "tile",
    within: int = 0,
) -> Tile:
    """A knob for a tile. With `within`, a panel must divide that many blocks."""
    possible = (each for each in _TILES if within % each.blocks == 0)
    return cfg.define_shortlist(name, likely, possible, default)


def row_cost(micro: Microkernel, tile: Tile, pixels: int, blocks: int) -> float:
    """One step of the reduction over a row, with its narrower last tile, in FMA issue slots."""
    whole, tail = divmod(pixels, tile.pixels)
    row = whole * micro.step_cost(tile)
    if tail:
        row += micro.step_cost(Tile(tail, tile.blocks))
    return row * ceil_div(blocks, tile.blocks)


def with_weights(micro: Microkernel, work: float, vectors: float) -> float:
    """The time for `work` slots of arithmetic while `vectors` of weights stream from memory."""
    streaming = vectors * micro.memory_cost
    # Prefetching hides most of the shorter one behind the longer.
    return max(work, streaming) + min(work, streaming) / 4


def define_prefetch(cfg: Config, micro: Microkernel, uses_per_weight: float) -> bool:
    """The knob "prefetch". Where that is free, it is on unless fetching the weights is a trifle.

    Elsewhere it costs 4% more instructions, for a gain that only tuning on a board can show.
    """
    worthwhile = micro.free_prefetch and uses_per_weight < 50 * micro.memory_cost
    return bool(cfg.define_knob("prefetch", (False, True), worthwhile))


def channel_chunk(cpu: Cpu, channels: int) -> int:
    """How many input channels lie side by side wherever the reduction stands.

    Reducing in chunks of this size never reads the unspecified lanes of a last block.
    """
    return math.gcd(channels, cpu.lanes)


def sums_of(stage: str) -> str:
    """The name of the stage that holds the sums behind `stage`."""
    return "conv" if stage == "out" else f"{stage}_conv"


class Start(NamedTuple):
    """A leading bias is where the sums start, which costs nothing. The rest is still to apply."""

    bias: te.Tensor | None
    epilogue: Epilogue
    operands: Sequence[te.Tensor]

    @classmethod
    def of(cls, epilogue: Epilogue, operands: Sequence[te.Tensor]) -> "Start":
        """Split an epilogue and its operands."""
        if epilogue and epilogue[0].kind == "bias":
            return cls(operands[0], epilogue[1:], operands[1:])
        return cls(None, epilogue, operands)

    def sum(
        self, term: Expr, axes: Sequence[tirx.IterVar], block: Expr, lane: Expr, lanes: int
    ) -> Expr:
        """The sum of `term` over `axes`, for one lane of one block of channels."""
        if self.bias is None:
            return te.sum(term, list(axes))
        first = self.bias(te.min(block, self.bias.shape[0] // lanes - 1) * lanes + lane)
        return te.comm_reducer(lambda a, b: a + b, lambda dtype: first)(term, list(axes))


def schedule_tile(
    sch: s_tir.Schedule,
    micro: Microkernel,
    block: SBlockRV,
    tile_loops: Sequence[LoopRV],
    reduction: Sequence[LoopRV],
    side_by_side: bool = True,
    in_floats: bool = False,
) -> LoopRV:
    """Hold `tile_loops` (pixel, block, lane) in registers across `reduction`.

    `side_by_side` says that the last reduction loop walks adjacent inputs. `in_floats` says that
    the factors are float32 even in a float16 layer. Returns the innermost rolled loop.
    """
    pixel, out_block, lane = tile_loops
    *outer, last = reduction
    tile = Tile(*(int(sch.get(loop).extent) for loop in (pixel, out_block)))
    steps = largest_divisor(int(sch.get(last).extent), micro.unroll(tile))
    rolled, step = sch.split(last, [None, steps])
    sch.reorder(*outer, rolled, step, pixel, out_block, lane)
    for loop in (step, pixel, out_block):
        sch.unroll(loop)
    sch.vectorize(lane)
    sch.decompose_reduction(block, [*outer, rolled][0])
    is_regular = steps == micro.unroll(tile) or not side_by_side
    is_assembled = is_regular and (in_floats or not micro.may_widen) and assemble(sch, micro, pixel)
    if side_by_side and not is_assembled:
        if micro.load_pixels:
            micro.load_pixels(sch, block, rolled, steps)
        long = [loop for loop in outer if int(sch.get(loop).extent) > 1]
        is_free = long and not sch.get(long[-1]).annotations
        if micro.chunks > 1 and is_free and int(sch.get(long[-1]).extent) % micro.chunks == 0:
            sch.unroll(sch.split(long[-1], [None, micro.chunks])[1])
    return rolled


def assemble(sch: s_tir.Schedule, micro: Microkernel, pixel: LoopRV) -> bool:
    """Have the sums of the tile at `pixel` written in assembly, if `micro` has any for them."""
    # Open sizes follow the tensors among a kernel's arguments.
    can = bool(micro.pipeline) and all(map(tirx.is_buffer_var, sch.mod["main"].params))
    if can:
        hints.assemble(sch, pixel, micro.pipeline)
    return can
