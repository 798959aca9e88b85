"""Kernels on 8-bit tensors for any CPU, written against its integer microkernels."""
