"""Vectors of output channels that straddle the groups of a convolution."""

from collections.abc import Callable

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.workloads import Conv2D


def width(conv: Conv2D) -> int:
    """The output channels of one group."""
    return conv.out_channels // conv.groups


def most_in_a_block(conv: Conv2D, lanes: int) -> int:
    """The most groups that one vector of output channels has lanes of."""
    return max(
        (min(first + lanes, conv.out_channels) - 1) // width(conv) - first // width(conv) + 1
        for first in range(0, conv.out_channels, lanes)
    )


def blended(
    conv: Conv2D, lanes: int, block: Expr, lane: Expr, read: Callable[[Expr], Expr]
) -> Expr:
    """`read(group)` for the group of an output channel.

    No group that `read` gets depends on the lane, so each is one load or broadcast and one blend.
    """
    first = block * lanes // width(conv)
    value = read(first)
    for later in range(1, most_in_a_block(conv, lanes)):
        has_begun = lane >= (first + later) * width(conv) - block * lanes
        value = tirx.Select(has_begun, read(te.min(first + later, conv.groups - 1)), value)
    return value
