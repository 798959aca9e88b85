"""Targets that carry a description of their hardware, and what can be asked of one."""

from tvm_ext.targets.choosing import TargetSpec, names_any_gpu, target, with_checked_libs
from tvm_ext.targets.facts import (
    GPU_KINDS,
    allows_tf32,
    allows_winograd,
    as_json,
    hardware,
    host_arch,
    host_of,
    is_gpu,
    is_portable,
    keys,
    libs,
    placement,
    required_features,
)

__all__ = [
    "GPU_KINDS",
    "TargetSpec",
    "allows_tf32",
    "allows_winograd",
    "as_json",
    "hardware",
    "host_arch",
    "host_of",
    "is_gpu",
    "is_portable",
    "keys",
    "libs",
    "names_any_gpu",
    "placement",
    "required_features",
    "target",
    "with_checked_libs",
]
