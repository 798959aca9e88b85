"""This machine's OpenCL devices. docs/opencl.md describes them."""

from tvm_ext.hardware.gpus import Gpu
from tvm_ext.targets.opencl_devices import device, devices

__all__ = ["Gpu", "device", "devices"]
