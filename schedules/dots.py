"""What a CPU multiplies integers with, and the forms that any CPU has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx import Expr

from tvm_ext.schedules import vectors
from tvm_ext.schedules.microkernel import ElementTypes, Tile

WORDS = ElementTypes("int16", "int16", "int32")
SIGNED_BYTES = ElementTypes("int8", "int8", "int32")
MIXED_BYTES = ElementTypes("uint8", "int8", "int32")


@dataclass(frozen=True)
class Dot:
    """An integer microkernel. One step adds `depth` adjacent products to each of `lanes` sums.

    Weights are packed as (lanes, depth). Costs count vector instructions.
    """

    instruction: str
    types: ElementTypes
    lanes: int
    depth: int
    #: The new sums, given the old ones and the pixels and the weights of up to `steps` steps.
    add: Callable[[Expr, Sequence[Expr], Sequence[Expr]], Expr]
    #: Of one step, for one vector of sums.
    cost: float
    #: Whether a tile's accumulators leave registers for its factors.
    fits: Callable[[Tile], bool]
    #: Of loading a step's pixel, and of loading a vector of its weights.
    load_costs: tuple[float, float] = (0.5, 1)
    #: The independent sums that keep its pipes full.
    in_flight: int = 4
    steps: int = 1
    #: The steps that one load of a pixel brings, where the instruction can index a lane.
    reach: int = 1
    #: The pixels that share an accumulator. Two lie in it as 2 x 2 matrices.
    pixels: int = 1
    #: Those that one accumulator takes.
    registers: int = 1
    #: The largest weights for which no partial sum can saturate or wrap.
    weight_bound: int = 2**15
    #: Nor can one with any int8 weights, if no two adjacent pixels add up to more than this.
    pair_bound: int = 0

    def step_cost(self, tile: Tile) -> float:
        loads = self.load_costs[0] * tile.pixels + self.load_costs[1] * tile.blocks
        looping = 2 / self.reach
        return max(tile.pixels * tile.blocks, self.in_flight) * self.cost + loads + looping


@dataclass(frozen=True)
class IntegerUnit:
    """A CPU's microkernels, and how it rounds."""

    dots: tuple[Dot, ...]
    #: The floats in a vector.
    lanes: int
    #: The nearest int32 to each of `lanes` floats, ties to even. They are below 2**31 in magnitude.
    nearest: Callable[[Expr], Expr]
    #: A vector of bytes through a table of 256, if that beats one load for each.
    look_up: Callable[[Expr, Expr], Expr] | None = None


def widening_add(sums: Expr, pixels: Sequence[Expr], weights: Sequence[Expr]) -> Expr:
    """One product for each lane, in plain arithmetic."""
    return sums + vectors.cast(pixels[0], "int32") * vectors.cast(weights[0], "int32")


def nearest_by_addition(x: Expr) -> Expr:
    """Floats from 2**23 on are whole, so the addition rounds, and leaves the result in low bits."""
    shifted = vectors.clamp(x, -1024, 1024) + vectors.like(1.5 * 2**23, x)
    bits = tirx.reinterpret(vectors.typed("int32", vectors.count(x)), shifted)
    return bits - vectors.like(0x4B400000, bits)
