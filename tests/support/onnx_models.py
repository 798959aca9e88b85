"""Small ONNX models, made with onnx.helper."""

import numpy as np
from onnx import helper, numpy_helper


def model(nodes, inputs, outputs=("y",), weights=None, opset=18):
    """A model of `nodes`. `inputs` maps each name to an example array or to a float32 shape."""

    def declared(name, like):
        if not isinstance(like, np.ndarray):
            return helper.make_tensor_value_info(name, 1, like)
        kind = helper.np_dtype_to_tensor_dtype(like.dtype)
        return helper.make_tensor_value_info(name, kind, like.shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declared(name, like) for name, like in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(name, 1) for name in {node.domain for node in nodes} - {""}]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def single(op, x, *constants, opset=18, outputs=("y",), **attrs):
    """One node on input "x". Its other inputs are `constants`, where None omits one."""
    names = ["" if value is None else f"c{at}" for at, value in enumerate(constants)]
    weights = {name: value for name, value in zip(names, constants, strict=True) if name}
    node = helper.make_node(op, ["x", *names], outputs, "only", **attrs)
    return model([node], {"x": x}, outputs, weights, opset)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)
