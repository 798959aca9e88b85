"""One size of a resize whose taps tell those at all the sizes of an open axis."""

from dataclasses import replace

from tvm_ext.workloads import Resize

#: With these, float32 holds each coordinate exactly.
_EXACT_SCALES = (2, 4, 8)
_SIZELESS_MODES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn")
_LENGTH = 16


def sample(resize: Resize, axis: int) -> Resize | None:
    """`resize` with fixed sizes along `axis`, or None if none would stand for the others."""
    if not resize.is_open(axis):
        return resize
    scales = (it for it in _EXACT_SCALES if it * resize.shape[axis] == resize.out_shape[axis])
    if not (scale := next(scales, 0)) or resize.coordinate_mode not in _SIZELESS_MODES:
        return None
    shape, out_shape = list(resize.shape), list(resize.out_shape)
    shape[axis], out_shape[axis] = _LENGTH, _LENGTH * scale
    return replace(resize, shape=tuple(shape), out_shape=tuple(out_shape))
