"""What a CPU multiplies with: one instruction, and the register tile that is built on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tvm import s_tir
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tvm_ext.kernels.layouts import pad_axis


class Tile(NamedTuple):
    """Accumulators for `pixels` pixels and `blocks` vectors of output channels."""

    pixels: int
    blocks: int


class ElementTypes(NamedTuple):
    """The types of an instruction's two factors, and of its sums."""

    pixels: str
    weights: str
    sums: str


FLOAT32 = ElementTypes("float32", "float32", "float32")
FLOAT16 = ElementTypes("float16", "float16", "float16")


@dataclass(frozen=True)
class Microkernel:
    """One CPU's way to multiply `types`. Costs are in issue slots of its `instruction`.

    A step of the reduction issues the instruction once for each accumulator of the tile.
    """

    #: How its mnemonic begins, on the usual CPU of its kind.
    instruction: str
    types: ElementTypes
    #: Whether a tile's accumulators leave registers for its factors.
    fits: Callable[[Tile], bool]
    #: Weights of (out_channels, *reduction), in the order in which a tile reads them.
    pack: Callable[[np.ndarray, Tile], np.ndarray]
    step_cost: Callable[[Tile], float]
    #: Streaming one vector from memory while every core does.
    memory_cost: float
    #: The most steps that one iteration takes from a chunk of adjacent input channels.
    unroll: Callable[[Tile], int]
    #: The chunks that one iteration takes.
    chunks: int
    #: Given the block of sums, its innermost rolled loop and the steps in an iteration of that,
    #: arranges how adjacent channels of the pixels reach registers. None if they need no help.
    load_pixels: Callable[[s_tir.Schedule, SBlockRV, LoopRV, int], None] | None
    #: Whether a prefetch issues beside the instruction, and so costs no slot.
    free_prefetch: bool
    #: The most steps whose sum may stay in `types.sums`, if that is narrower than float32.
    run: int = 0
    #: If the reduction is written in assembly, the kind of core that it is ordered for.
    pipeline: str = ""
    #: If a block of `types` takes fewer registers than one of floats, how many blocks they hold.
    registers: int = 0
    #: Whether a layer's tensors may be halves that are widened, which the assembly cannot do.
    may_widen: bool = False
    #: `step_cost` for weights in L1, if those in L2 can hold a tile up.
    l1_step_cost: Callable[[Tile], float] | None = None


def pack_panels(weight: np.ndarray, tile: Tile, lanes: int) -> np.ndarray:
    """(panel, *reduction, block, lane), for an instruction that adds one product to each lane."""
    reduction = tuple(weight.shape[1:])
    split = pad_axis(weight, 0, tile.blocks * lanes).reshape(-1, tile.blocks, lanes, *reduction)
    return split.transpose(0, *range(3, 3 + len(reduction)), 1, 2)
