"""The built-in strategies. Importing this package registers them.

A general implementation has plevel 10 and a specialised one 15; those below 10 are offered to
pins and to the tuner only. A library has 18 or 19, and a user's override starts at 20.
"""

from tvm_ext.strategies import (
    cpu,
    cpu_conv2d,
    cpu_sequences,
    cuda,
    gpu,
    gpu_conv2d,
    gpu_sequences,
    libraries,
    nvidia,
    quantized,
)

__all__ = [
    "cpu",
    "cpu_conv2d",
    "cpu_sequences",
    "cuda",
    "gpu",
    "gpu_conv2d",
    "gpu_sequences",
    "libraries",
    "nvidia",
    "quantized",
]
