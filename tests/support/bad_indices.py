"""One-node models whose only input holds indices."""

import numpy as np
from onnx.helper import make_node

from support.onnx_models import floats, ints, model, normal

VALUES = (9, -9, 2**31 - 1, -(2**31))
TABLE = normal(4, 3)
# The operands, where None stands for the indices; good indices; and the attributes.
MODELS = {
    "Gather": ([TABLE, None], ints(3, -4), {}),
    "GatherElements": ([TABLE, None], ints([2, -1]), {"axis": 1}),
    "GatherND": ([TABLE, None], ints([3, 2], [0, -1]), {}),
    "ScatterElements": ([TABLE, None, normal(1, 2)], ints([3, -1]), {}),
    "ScatterND": ([TABLE, None, normal(2, 3)], ints([3], [0]), {"reduction": "add"}),
    "ReverseSequence": ([TABLE, None], ints(4, 1, 2), {}),
    "RoiAlign": ([normal(2, 1, 4, 4), floats([0, 0, 3, 3]), None], ints(1), {}),
    "RNN": (
        [normal(4, 2, 3), normal(1, 2, 3), normal(1, 2, 2), normal(1, 4), None],
        np.array([4, 1], np.int32),
        {"hidden_size": 2},
    ),
}


def build(name):
    """The model, and indices that are good."""
    operands, good, attrs = MODELS[name]
    names = ["x" if each is None else f"c{at}" for at, each in enumerate(operands)]
    weights = {key: each for key, each in zip(names, operands, strict=True) if each is not None}
    return model(
        [make_node(name, names, ["y"], "my node", **attrs)], {"x": good}, weights=weights
    ), good


def spoilt(good, value):
    bad = good.copy()
    bad.flat[-1] = value
    return bad
