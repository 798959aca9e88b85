"""Links our calls into vendor libraries with the kernels that make them.

A route is part of each model's own file. So a saved model needs no compiler, and goes to a board
or into a C program as any other does; only the vendor's library has to be there.
"""

import functools
from typing import Any

import tvm
from tvm.target import Target

from tvm_ext import targets
from tvm_ext.hardware import libraries
from tvm_ext.native.build import SOURCES, compile_object


def modules(target: Target) -> list[Any]:
    """The routes of the target's `libs`, as modules that `export_library` links in."""
    known = (libraries.LIBRARIES.get(name) for name in targets.libs(target))
    routes = sorted({library.route for library in known if library})
    return [_module(route, targets.host_arch(target)) for route in routes]


def attached(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """`mod`, with the routes among the modules that TVM builds it with."""
    if not (found := modules(target)):
        return mod
    return mod.with_attr("external_mods", [*mod.attrs.get("external_mods", []), *found])


def _module(route: str, arch: str) -> Any:
    return tvm.runtime.load_static_library(object_file(route, arch), [])


@functools.cache
def object_file(route: str, arch: str) -> str:
    """The path of a route's compiled source."""
    return str(compile_object(SOURCES / "routes" / f"{route}.cc", arch))
