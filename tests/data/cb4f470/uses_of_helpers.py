"""The ways in which a user's template can reach the public helpers."""

from typing import Any

import tvm_ext
from tvm_ext import epilogue
from tvm_ext.epilogue import apply_step, clip, relu


def by_name(step, x):
    return relu(clip(apply_step(step, x), 0, 1))


def only_relu(x):
    return relu(x)


def through_the_module(conv, x):
    return epilogue.apply(conv.epilogue, epilogue.clip(x, 0), [], [], 0)


def through_the_package(conv, x):
    def element(*at: Any):
        return tvm_ext.epilogue.apply(conv.epilogue, relu(x), [], at, 0)

    return element


def with_attributes_named_like_modules(cfg, conv, x):
    if conv.kernel[0] > cfg.hardware.lanes:
        raise tvm_ext.Error("too wide")
    return tvm_ext.epilogue.relu(x)


USES = [
    by_name,
    only_relu,
    through_the_module,
    through_the_package,
    with_attributes_named_like_modules,
]
