"""Gives the stock wheel, which generates OpenCL but cannot run it, our runtime on first use.

The runtime stays in place under `disabled()`, so that stock schedules can be compared on it.
"""

import functools
import threading

import tvm
import tvm_ffi
from tvm.target import Target

from tvm_ext._tvm import patching
from tvm_ext.hooks import opencl_vectors
from tvm_ext.native import opencl as runtime
from tvm_ext.support.errors import Error

_BUILD = "target.build.opencl"


class OpenCLError(Error):
    """What the runtime raises."""


def install() -> None:
    """Register stand-ins that load the runtime, unless this TVM has one of its own."""
    tvm_ffi.register_error("OpenCLError", OpenCLError)
    stock_build = tvm_ffi.get_global_func(_BUILD)
    one_at_a_time = threading.Lock()
    has_its_own = tvm_ffi.get_global_func("device_api.opencl", allow_missing=True) is not None

    def build(mod: tvm.IRModule, target: Target) -> tvm_ffi.Module:
        with one_at_a_time:  # TVM's hook for the source is global.
            ours = functools.partial(opencl_vectors.build, stock_build)
            built = (ours if patching.enabled() else stock_build)(mod, target)
        if has_its_own:
            return built
        try:
            return runtime.function("adopt")(built)
        except OpenCLError:
            raise
        except Error:
            return built  # Without a C++ compiler it can still be saved for another machine.

    tvm_ffi.register_global_func(_BUILD, build, override=True)
    if has_its_own:
        return
    forwarded = {
        "device_api.opencl": functools.partial(_forward, "interface"),
        "ffi.Module.load_from_bytes.opencl": functools.partial(_forward, "load"),
        "tvm_ext.opencl.forwarded": lambda: True,
    }
    for name, function in forwarded.items():
        tvm_ffi.register_global_func(name, function)
    _keep_exist_a_question()


def _forward(name: str, *args: object) -> object:
    try:
        function = runtime.function(name)
    except Error as error:
        raise OpenCLError(str(error)) from None  # Only this kind keeps its type through TVM.
    return function(*args)


def _keep_exist_a_question() -> None:
    """`tvm.opencl().exist` is False, not an error, where the runtime cannot be built."""
    stock = tvm.runtime.Device.exist.fget

    def exist(device: tvm.runtime.Device) -> bool:
        try:
            return stock(device)
        except Error:
            return False

    tvm.runtime.Device.exist = property(exist, doc=stock.__doc__)
