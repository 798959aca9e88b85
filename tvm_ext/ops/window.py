"""The geometry that convolutions and pools share."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm_ext.support.errors import Error
from tvm_ext.support.sizes import NotStatic, is_open, larger

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """A sliding window, with one entry in each field for each spatial axis."""

    kernel: Sizes
    strides: Sizes
    dilation: Sizes
    before: Sizes
    after: Sizes

    def __post_init__(self) -> None:
        fields = (self.kernel, self.strides, self.dilation, self.before, self.after)
        if len(set(map(len, fields))) != 1 or min(self.kernel + self.strides + self.dilation) < 1:
            raise Error(
                f"kernel {self.kernel}, strides {self.strides}, dilation {self.dilation} and "
                f"padding {self.padding} do not describe a window."
            )

    @property
    def reach(self) -> Sizes:
        """The span of the dilated kernel."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def padding(self) -> Sizes:
        """The padding in the order of Relax and ONNX."""
        return self.before + self.after

    def covered(self, positions: Sequence[int]) -> Sizes:
        """The span, padding included, that so many positions of the window cover."""
        axes = zip(positions, self.strides, self.reach, strict=True)
        return tuple((count - 1) * stride + reach for count, stride, reach in axes)

    def padded_by(self, totals: Sequence[int], *, odd_first: bool = False) -> "Window":
        """This window with `totals` split between the two ends of each axis."""
        small = tuple(total // 2 for total in totals)
        large = tuple(total - total // 2 for total in totals)
        return replace(
            self, before=large if odd_first else small, after=small if odd_first else large
        )

    def same(self, sizes: Sequence[int], *, odd_first: bool = False) -> "Window":
        """This window, padded to give ceil(size / stride) positions."""
        positions = [-(-size // stride) for size, stride in zip(sizes, self.strides, strict=True)]
        totals = []
        for axis, span in enumerate(self.covered(positions)):
            # What is known of the excess keeps the formula of an open size plain.
            excess, reach = span - sizes[axis], self.reach[axis]
            is_never_short = reach >= self.strides[axis]
            totals.append(0 if reach == 1 else excess if is_never_short else larger(excess, 0))
        return self.padded_by(totals, odd_first=odd_first)

    def positions(self, sizes: Sequence[int], *, ceil: bool = False) -> Sizes:
        """The output's sizes. `ceil` adds a last, partial window if it starts inside the input."""
        counts = []
        for axis, size in enumerate(sizes):
            stride, before = self.strides[axis], self.before[axis]
            room = size + before + self.after[axis] - self.reach[axis]
            count = (-(-room // stride) if ceil else room // stride) + 1
            counts.append(count - 1 if ceil and (count - 1) * stride >= size + before else count)
        if min(counts) < 1:
            raise Error(f"its window {self.reach} does not fit an input of size {tuple(sizes)}.")
        return tuple(counts)

    def rounded_up(self, sizes: Sequence[int]) -> "Window":
        """This window, padded at the end so that rounding down gives what `ceil` would."""
        if is_open(sizes):
            after = tuple(
                pad + step - 1 for pad, step in zip(self.after, self.strides, strict=True)
            )
            if any(map(operator.ge, after, self.reach)):  # The last window may not count.
                raise NotStatic
            return replace(self, after=after)
        spans = zip(self.covered(self.positions(sizes, ceil=True)), sizes, self.before, strict=True)
        return replace(self, after=tuple(max(span - size - pad, 0) for span, size, pad in spans))

    def as_2d(self) -> "Window":
        """A 1-D window as a 2-D one of height 1."""
        ones = [(1, *field) for field in (self.kernel, self.strides, self.dilation)]
        return Window(ones[0], ones[1], ones[2], (0, *self.before), (0, *self.after))
