"""A product's constants, packed panel by panel, and as its kernel reads them.

A kernel multiplies staged pixels x + shift, whose padding is zero + shift. Since

    sum((x - zero) * w) + bias = sum((x + shift) * w) + (bias - (zero + shift) * sum(w)),

the zero point costs nothing at run time: the last term is where each sum starts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm.tirx import Expr

from tvm_ext.kernels.layouts import pad_axis
from tvm_ext.schedules import vectors
from tvm_ext.schedules.dots import Dot
from tvm_ext.schedules.int8 import results
from tvm_ext.schedules.int8.staging import Tensors
from tvm_ext.support.code import Code, Index
from tvm_ext.workloads.base import WEIGHT
from tvm_ext.workloads.quantized_products import Product


def usable(dots: Sequence[Dot], product: Product) -> list[Dot]:
    """Those whose sums are exact. Only weights that are widened can lose a zero point."""
    return [
        dot
        for dot in dots
        if product.weight_bound <= dot.weight_bound
        and (dot.types.weights == "int16" or not product.has_weight_zero)
    ]


def panel_channels(channels: int, width: int) -> np.ndarray:
    """The channel in each lane of each panel. The last panel moves back, as in `staging.start`."""
    firsts = np.minimum(np.arange(0, channels, width), max(channels - width, 0))
    return np.minimum(firsts[:, None] + np.arange(width), channels - 1)


def in_steps(weight: np.ndarray, depth: int) -> np.ndarray:
    """(panel, lane, ..., term) as (panel, ..., step, lane, depth), with zeros after the terms."""
    padded = pad_axis(weight, weight.ndim - 1, depth)
    return np.moveaxis(padded.reshape(*weight.shape[:-1], -1, depth), 1, -2)


def packed(
    product: Product,
    given: Sequence[np.ndarray],
    shift: int,
    arrange: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
) -> list[np.ndarray]:
    """The constants of `product`.

    `arrange(weight)` gives the weights with a first axis of panels and the lanes second to last,
    and the output channel of each panel's lanes. It pads with zeros, which are real zeros here.
    """
    names = [each.name for each in product.inputs if each.role == WEIGHT]
    found = dict(zip(names, given, strict=True))
    weight = found["weight"]
    if product.has_weight_zero:
        weight = (weight.T.astype("int16") - found["weight_zero"]).T
    panels, channels = arrange(weight)
    totals = panels.reshape(len(panels), -1, panels.shape[-2] * panels.shape[-1]).sum(1, "int32")
    totals = totals.reshape(*channels.shape, -1).sum(2, "int64")
    starts = found["bias"][channels] - shift * totals
    if product.dynamic:
        found["bias"] = results.wrapped(np.stack([starts, -totals]))
    else:
        found["bias"] = results.wrapped(starts - int(found["zero"][0]) * totals)
    if product.has_weight_zero:
        zero = found["weight_zero"][channels]
        panels = panels + zero.reshape(len(zero), *[1] * (panels.ndim - 3), -1, 1)
        found["weight_zero"] = zero
    found["weight"] = panels.astype("int8", copy=False)
    if "scale" in found:
        found["scale"] = found["scale"][channels]
    return [found[name] for name in names]


@dataclass(frozen=True)
class Panel:
    """What is the same for all the pixels of a panel: one vector for each of its blocks."""

    dot: Dot
    given: Tensors
    starts: list[Expr]
    scales: list[Expr]
    zeros: list[Expr]

    @classmethod
    def load(
        cls, code: Code, product: Product, given: Tensors, dot: Dot, blocks: int, number: Index
    ) -> "Panel":
        def each_block(name: str, offset: int = 0) -> list[Expr]:
            firsts = [offset + (number * blocks + block) * dot.lanes for block in range(blocks)]
            return [given[name].load(at, dot.lanes) for at in firsts] if name in given else []

        starts = each_block("bias")
        if product.dynamic:
            slopes = each_block("bias", int(given["bias"].shape[0]) // 2)
            zero = vectors.like(given["zero"][0], starts[0])
            starts = [code.let(a + zero * b) for a, b in zip(starts, slopes, strict=True)]
        repeated = [lane for lane in range(dot.lanes) for _ in range(dot.depth)]
        zeros = [vectors.shuffle([each], repeated) for each in each_block("weight_zero")]
        zeros = [code.let(vectors.cast(each, "int16")) for each in zeros]
        return cls(dot, given, starts, each_block("scale"), zeros)

    def weights(self, step: Index, block: int) -> Expr:
        """One vector, as the microkernel takes it. `step` counts through all the panels."""
        size = self.dot.lanes * self.dot.depth
        stored = self.given["weight"].load((step * len(self.starts) + block) * size, size)
        widened = vectors.cast(stored, self.dot.types.weights)
        return widened - self.zeros[block] if self.zeros else widened
