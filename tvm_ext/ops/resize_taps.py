"""`Resize.taps` as stages of a kernel, for an axis whose sizes are open."""

from tvm import te, tirx
from tvm.tirx import Expr

from tvm_ext.support.errors import Error
from tvm_ext.workloads import Resize

#: How the stages' names begin.
STAGE = "taps"


def tables(resize: Resize, axis: int, size: Expr, count: Expr) -> list[te.Tensor]:
    """The indices and, unless nearest, the weights that take `size` inputs to `count` outputs."""
    plain = resize.coordinate_mode not in ("tf_crop_and_resize", "half_pixel_symmetric")
    if not plain or resize.antialias or resize.exclude_outside:
        raise Error(
            "along an axis of open size it cannot crop, antialias, exclude what is outside or "
            "be symmetric.",
            "Give a number in place of the name.",
        )

    source = te.compute(
        [count], lambda at: _source(resize, axis, size, count, at), f"{STAGE}_at{axis}"
    )
    reach = {"nearest": 0, "linear": 1, "cubic": 2}[resize.mode]

    def place(at: Expr, tap: Expr) -> Expr:
        exact = source[at].astype("float64")
        return tirx.floor(exact) + (tap + 1 - reach) if reach else _rounded(resize, exact)

    def index(at: Expr, tap: Expr) -> Expr:
        return te.max(te.min(place(at, tap).astype("int32"), (size - 1).astype("int32")), 0)

    def weight(at: Expr, tap: Expr) -> Expr:
        distance = tirx.abs(place(at, tap) - source[at].astype("float64"))
        if resize.mode == "linear":
            return (1 - distance).astype("float32")
        a = tirx.const(resize.cubic_a, "float64")
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = a * (distance - 1) * (distance - 2) * (distance - 2)
        return tirx.Select(distance <= 1, near, far).astype("float32")

    parts = [index, weight] if reach else [index]
    shape = [count, max(2 * reach, 1)]
    return [te.compute(shape, each, f"{STAGE}_{each.__name__}{axis}") for each in parts]


def _source(resize: Resize, axis: int, size: Expr, count: Expr, at: Expr) -> Expr:
    """Where an output lies in the input, rounded at each step as the frameworks round it."""
    out, old, new = (each.astype("float32") for each in (at, size, count))
    half, given = tirx.const(0.5, "float32"), resize.scales[axis]

    def unscaled(x: Expr) -> Expr:
        if not resize.by_reciprocal:
            return x / (tirx.const(given, "float32") if given else new / old)
        return _product(x, tirx.const(1 / given, "float32") if given else old / new)

    match resize.coordinate_mode:
        case "half_pixel":
            found = unscaled(out + half) - half
        case "pytorch_half_pixel":
            found = tirx.Select(count > 1, unscaled(out + half) - half, out)
        case "tf_half_pixel_for_nn":
            found = unscaled(out + half)
        case "asymmetric":
            found = unscaled(out)
        case _:
            last = te.max(new - 1, 1)
            found = out * ((old - 1) / last) if resize.by_reciprocal else out * (old - 1) / last
    return found if given else tirx.Select(size == count, out, found)


def _product(a: Expr, b: Expr) -> Expr:
    """It is rounded, and so cannot be fused with a sum that follows."""
    return te.max(a * b, 0)


def _rounded(resize: Resize, exact: Expr) -> Expr:
    half = tirx.const(0.5 if resize.by_reciprocal else 0.5 + 1e-6, "float64")
    return {
        "round_prefer_floor": tirx.ceil(exact - half),
        "round_prefer_ceil": tirx.floor(exact + half),
        "floor": tirx.floor(exact),
        "ceil": tirx.ceil(exact),
    }[resize.nearest_mode]
