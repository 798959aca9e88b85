"""The largest tensor and model that we import. Declared sizes are checked before any allocation."""

import math
from collections.abc import Iterable

from tvm_ext.support.errors import Error

# Kernels index a tensor with 32-bit arithmetic wherever they can.
MAX_TENSOR_ELEMENTS = 2**31 - 1
MAX_MODEL_BYTES = 16 * 2**30


def check_tensor(what: str, shape: Iterable[int]) -> None:
    """Refuse a tensor of this shape if it is too large. `what` names it for the message."""
    sizes = [int(size) for size in shape]
    if any(size < 0 for size in sizes):
        raise Error(f"{what} has the impossible shape {sizes}.", "Export the model again.")
    if math.prod(sizes) > MAX_TENSOR_ELEMENTS:
        raise Error(
            f"{what} has shape {sizes}, over the limit of {MAX_TENSOR_ELEMENTS:,} elements.",
            "Use a smaller batch or image; if the size is a surprise, the file is damaged.",
        )


def check_model(size: int) -> None:
    """Refuse a model of `size` bytes if it is too large."""
    if size > MAX_MODEL_BYTES:
        raise Error(
            f"The model holds {size / 2**30:.1f} GiB, over the limit of "
            f"{MAX_MODEL_BYTES >> 30} GiB.",
            "Split it into parts; if the size is a surprise, the file is damaged.",
        )
