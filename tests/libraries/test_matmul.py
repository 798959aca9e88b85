"""Products of two run-time tensors through oneDNN, CLBlast and a stand-in for clBLAS."""

import pytest
from support import graphs
from support.graphs import module, number
from tvm import relax

import tvm_ext

op = relax.op
SHAPES = {"x": (3, 5, 8), "y": (3, 8, 7), "heads": (1, 6, 24), "batch": (2, 6, 24), "row": (8,)}


def split(x, images, order):
    return op.permute_dims(op.reshape(x, (images, 6, 3, 8)), order)


def products(x, y, heads, batch, row):
    turned = [op.permute_dims(each, [0, 2, 1]) for each in (x, y)]
    one = op.strided_slice(y, [0], [1], [2])
    pairs = [
        (x, y),
        (turned[1], turned[0]),
        (x * number(0.5), one),
        (op.broadcast_to(op.strided_slice(x, [0], [2], [3]), (3, 5, 8)), one),
        (split(heads, 1, [0, 2, 1, 3]), split(heads, 1, [0, 2, 3, 1])),
        (split(batch, 2, [0, 2, 1, 3]), y),
        (op.strided_slice(x, [2], [0], [8], [2]), op.strided_slice(y, [1], [4], [8])),
        (row, y),
        (x, row),
        (op.strided_slice(x, [2], [3], [4]), op.strided_slice(y, [1], [1], [2])),
    ]
    results = [op.matmul(*pair) for pair in pairs]
    return relax.Tuple([*results[1:], op.nn.relu(results[0] + results[2])])


@pytest.mark.parametrize("library", ["dnnl", "clblast", "clblas"])
def test_views_broadcasts_and_epilogues(library, stand_in, monkeypatch):
    if library == "clblas":
        monkeypatch.setenv("TVM_EXT_CLBLAS_LIBRARY", stand_in("clblas"))
    target = tvm_ext.target("host" if library == "dnnl" else "opencl", libs=[library])
    model = graphs.compile_checked(module(products, **SHAPES), target)
    assert graphs.implementations(model).count(f"matmul.{library}") == 10
