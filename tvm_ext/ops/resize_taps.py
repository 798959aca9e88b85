"""`Resize.taps` as stages of a kernel, for an axis whose sizes or scale wait for run time."""

from dataclasses import dataclass

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.support.scalar import balanced_sum
from tvm_ext.workloads import Resize

#: How the stages' names begin.
STAGE = "taps"
#: The nearest mode of old opsets: down along an axis that grows, and up along one that shrinks.
INWARDS = "inwards"
_REACH = {"nearest": 0, "linear": 1, "cubic": 2}


def tables(
    resize: Resize, axis: int, size: Expr, count: Expr, real: str = "float64"
) -> list[te.Tensor]:
    """The indices (-1 where outside) and, unless nearest, the weights of an axis of open size."""
    return Axis(resize, axis, size, count, real=real).tables()


def are_uncounted(resize: Resize) -> bool:
    """Whether an output's number of taps depends on an open size, as antialiasing can make it."""
    return resize.antialias and not all(resize.scales[axis] for axis in resize.axes)


def rounded_product(a: Expr, b: Expr) -> Expr:
    """It cannot be fused with a sum that follows."""
    return te.max(a * b, _real(-3e38))


def _real(value: float) -> Expr:
    return tirx.const(value, "float32")


@dataclass(frozen=True)
class Axis:
    """It takes `size` inputs to `count` outputs."""

    resize: Resize
    axis: int
    size: Expr
    count: Expr
    #: Those that are read from a tensor, in place of the workload's.
    scale: Expr | None = None
    roi: tuple[Expr, Expr] | None = None
    #: The type in which the filter is worked out. Not every GPU has float64.
    real: str = "float64"

    @property
    def _known_scale(self) -> float:
        return self.resize.scales[self.axis] if self.resize.scales else 0

    @property
    def _scale(self) -> Expr:
        if self.scale is not None:
            return self.scale
        ratio = self.count.astype("float32") / self.size.astype("float32")
        return _real(self._known_scale) if self._known_scale else ratio

    @property
    def _reach(self) -> "int | Expr":
        """The taps to either side. Antialiasing spreads them over all that one output replaces."""
        reach = _REACH[self.resize.mode]
        if not self.resize.antialias:
            return reach
        if self._known_scale:
            return int(-(-reach // min(self._known_scale, 1)))
        return te.max((reach * self.size + self.count - 1) // te.max(self.count, 1), reach)

    def tables(self) -> list[te.Tensor]:
        resize, reach, last = self.resize, self._reach, (self.size - 1).astype("int32")
        is_nearest = resize.mode == "nearest"
        source = te.compute([self.count], self._source, f"{STAGE}_at{self.axis}")

        def place(at: Expr, tap: Expr) -> Expr:
            exact = source[at].astype(self.real)
            return self._rounded(exact) if is_nearest else tirx.floor(exact) + (tap + 1 - reach)

        def index(at: Expr, tap: Expr) -> Expr:
            inside = te.max(te.min(place(at, tap).astype("int32"), last), 0)
            if resize.coordinate_mode != "tf_crop_and_resize":
                return inside
            return tirx.Select(tirx.all(source[at] >= 0, source[at] <= last), inside, -1)

        def weight(at: Expr, tap: Expr) -> Expr:
            found = self._filter(tirx.abs(place(at, tap) - source[at].astype(self.real)))
            if resize.exclude_outside:
                found *= tirx.all(place(at, tap) >= 0, place(at, tap) <= last).astype(self.real)
            return found.astype("float32")

        shape = [self.count, 1 if is_nearest else 2 * reach]
        parts = [index] if is_nearest else [index, weight]
        made = [te.compute(shape, each, f"{STAGE}_{each.__name__}{self.axis}") for each in parts]
        if made[1:] and (resize.antialias or resize.exclude_outside):
            made[1] = _normalized(made[1])
        return made

    def _rounded(self, exact: Expr) -> Expr:
        half = tirx.const(0.5 if self.resize.by_reciprocal else 0.5 + 1e-6, self.real)
        below = tirx.floor(exact)
        return {
            "round_prefer_floor": below + (exact - below > half).astype(self.real),
            "round_prefer_ceil": below + (exact - below >= 1 - half).astype(self.real),
            "floor": below,
            "ceil": tirx.ceil(exact),
            INWARDS: tirx.Select(self._scale < 1, tirx.ceil(exact), below),
        }[self.resize.nearest_mode]

    def _filter(self, distance: Expr) -> Expr:
        if self.resize.antialias:
            distance *= te.min(self._scale, 1).astype(self.real)
        if self.resize.mode == "linear":
            return te.max(1 - distance, 0)
        a = tirx.const(self.resize.cubic_a, self.real)
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        beyond = te.min(distance - 2, 0)
        return tirx.Select(distance <= 1, near, a * (distance - 1) * beyond * beyond)

    def _source(self, at: Expr) -> Expr:
        """Where an output lies in the input, rounded at each step as the frameworks round it."""
        resize, known, half = self.resize, self._known_scale, _real(0.5)
        out, old, new = (each.astype("float32") for each in (at, self.size, self.count))
        last = te.max(new - 1, 1)

        def unscaled(x: Expr) -> Expr:
            if not resize.by_reciprocal:
                return x / self._scale
            return rounded_product(x, _real(1 / known) if known else old / new)

        match resize.coordinate_mode:
            case "half_pixel":
                found = unscaled(out + half) - half
            case "half_pixel_symmetric":
                offset = rounded_product(old * half, 1 - new / (self._scale * old))
                found = offset + unscaled(out + half) - half
            case "pytorch_half_pixel":
                found = tirx.Select(self.count > 1, unscaled(out + half) - half, out)
            case "tf_half_pixel_for_nn":
                found = unscaled(out + half)
            case "asymmetric":
                found = unscaled(out)
            case "align_corners":
                found = out * ((old - 1) / last) if resize.by_reciprocal else out * (old - 1) / last
            case _:
                start, end = self.roi or map(_real, resize.roi[self.axis] if resize.roi else (0, 1))
                found = rounded_product(start, old - 1) + out * (end - start) * (old - 1) / last
                return tirx.Select(self.count > 1, found, half * (start + end) * (old - 1))
        is_kept = tirx.all(self.size == self.count, self._scale == 1)
        return found if known else tirx.Select(is_kept, out, found)


def _normalized(weights: te.Tensor) -> te.Tensor:
    name, tap = weights.op.name, te.reduce_axis((0, weights.shape[1]), "tap")

    def total(at: Expr) -> Expr:
        if isinstance(weights.shape[1], tirx.IntImm):
            return balanced_sum([weights[at, number] for number in range(int(weights.shape[1]))])
        return te.sum(weights[at, tap], tap)

    totals = te.compute(weights.shape[:1], total, f"{name}_sum")

    def share(at: Expr, tap: Expr) -> Expr:
        return weights[at, tap] / tirx.Select(totals[at] == 0, _real(1), totals[at])

    return te.compute(weights.shape, share, f"{name}_share")
