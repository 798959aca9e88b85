"""The arithmetic of an epilogue, for your own templates. docs/strategies.md describes it."""

from tvm_ext.kernels.epilogue import apply, apply_step
from tvm_ext.support.scalar import clip, relu

__all__ = ["apply", "apply_step", "clip", "relu"]
