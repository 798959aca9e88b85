"""A read that is clamped stays so within a selection, which evaluates both of its sides."""

import ctypes
import functools
import mmap

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import graphs

import tvm_ext
from tvm_ext.support import workers

GRID = numpy_helper.from_array(np.linspace(-3, 3, 64, dtype="float32").reshape(1, 4, 8, 2), "grid")
CASES = {
    "LRN": ((1, 4, 16, 16), [], {"size": 5}),
    "GridSample": ((1, 1, 32, 32), [GRID], {}),
    "Softmax": ((1024, 35), [], {}),
}


def between_guards(x):
    """`x`, which fills whole pages, between two that cannot be read."""
    page = mmap.PAGESIZE
    room = np.frombuffer(mmap.mmap(-1, x.nbytes + 2 * page), "uint8")
    for start in (0, page + x.nbytes):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(room.ctypes.data + start), page, 0)
    guarded = room[page:-page].view(x.dtype).reshape(x.shape)
    guarded[...] = x
    return guarded


def guarded_run(model, x):
    return model.run(between_guards(x))


@pytest.mark.parametrize("op", CASES)
def test_nothing_beside_the_input_is_read(op):
    shape, constants, attributes = CASES[op]
    node = helper.make_node(op, ["x", *(each.name for each in constants)], ["y"], **attributes)
    x, y = (
        helper.make_tensor_value_info(*it)
        for it in [("x", TensorProto.FLOAT, shape), ("y", TensorProto.FLOAT, None)]
    )
    graph = helper.make_graph([node], op, [x], [y], constants)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    data = graphs.random(*shape)
    found = workers.Worker(fresh=False).call(
        functools.partial(guarded_run, tvm_ext.compile(proto), data)
    )
    assert not isinstance(found, workers.Died), found
    graphs.assert_close(
        found, onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": data})
    )
