"""Descriptions of CPUs and GPUs, and what this machine has. Nothing here imports TVM."""
