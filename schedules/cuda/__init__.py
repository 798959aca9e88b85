"""Templates for NVIDIA GPUs, around the CUDA kernels in native/src/cuda."""
