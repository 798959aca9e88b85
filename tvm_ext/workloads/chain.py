"""Convolutions that follow one another, as one workload."""

from dataclasses import dataclass
from typing import ClassVar

from tvm_ext.workloads.conv2d import Conv2D
from tvm_ext.workloads.epilogue import describe


@dataclass(frozen=True)
class Chain:
    """Each link is the only reader of the one before, and only the last may add a residual.

    Its tensors are the data, then for each link its weights and its epilogue's operands.
    """

    op: ClassVar[str] = "conv2d_chain"

    links: tuple[Conv2D, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """The NCHW shape of the input."""
        return self.links[0].shape

    @property
    def out_shape(self) -> tuple[int, ...]:
        """The NCHW shape of the result."""
        return self.links[-1].out_shape

    @property
    def flops(self) -> int:
        """The multiplications and additions of all the links."""
        return sum(link.flops for link in self.links)

    def __str__(self) -> str:
        def short(link: Conv2D) -> str:
            kind = "depthwise" if link.groups > 1 else str(link.out_channels)
            return kind + (f" s{link.strides[0]}" if link.strides != (1, 1) else "")

        path = " -> ".join(["x".join(map(str, self.shape)), *map(short, self.links)])
        return path + describe(self.links[-1].epilogue)
