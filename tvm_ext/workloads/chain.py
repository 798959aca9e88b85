"""Layers that follow one another, as one workload."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from tvm_ext.workloads.base import Operand, Shape, Workload, describe, register, text
from tvm_ext.workloads.conv2d import Conv2D

_OF_CONVOLUTIONS = "conv2d_chain"
_Link = TypeVar("_Link", bound=Workload, covariant=True)


@dataclass(frozen=True)
class Chain(Workload, Generic[_Link]):
    """Each link's first input is the result of the one before, which nothing else reads.

    Only the last may have several outputs, or a step that reads a tensor like its output. The op
    is "conv2d_chain" if all the links are convolutions.
    """

    op: ClassVar[str] = "chain"

    links: tuple[_Link, ...]

    def __post_init__(self) -> None:
        if all(type(link) is Conv2D for link in self.links):
            object.__setattr__(self, "op", _OF_CONVOLUTIONS)

    @property
    def inputs(self) -> Sequence[Operand]:
        """The first link's. `workloads.arguments` adds those of the steps and the other links."""
        return self.links[0].inputs

    @property
    def outputs(self) -> Sequence[Operand]:
        return self.links[-1].outputs

    @property
    def shape(self) -> Shape:
        """The shape of the first input."""
        return self.inputs[0].shape

    @property
    def out_shape(self) -> Shape:
        """The shape of the first result."""
        return self.outputs[0].shape

    @property
    def tolerance(self) -> float:
        return max(link.tolerance for link in self.links)

    @property
    def flops(self) -> int:
        return sum(link.flops for link in self.links)

    def __str__(self) -> str:
        return " -> ".join([text(self.shape), *map(_short, self.links)]) + describe(self.links[-1])


def _short(link: Workload) -> str:
    if not isinstance(conv := getattr(link, "layer", link), Conv2D):
        return link.op
    kind = "depthwise" if conv.groups > 1 else str(conv.out_channels)
    return kind + (f" s{conv.strides[0]}" if conv.strides != (1, 1) else "")


register(_OF_CONVOLUTIONS, Chain)
