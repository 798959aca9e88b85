"""Templates for GPUs. They use only what OpenCL and CUDA have in common."""
