"""`Model.run` skips the copies of inputs and outputs only where nobody can tell."""

import numpy as np
import pytest
from support.graphs import assert_close, const, conv, emit, module, random, run_stock
from tvm import relax

import tvm_ext
from tvm_ext.runtime import saved

op, nn = relax.op, relax.op.nn
SHAPE = (1, 16, 16, 32)
READERS = {
    "conv": lambda x: conv(x, 16, 8),
    "relu": nn.relu,
    "softmax_rows": nn.softmax,
    "softmax_columns": lambda x: nn.softmax(x, 1),
    "resize": lambda x: op.image.resize2d(x, (32, 64)),
    "pool": lambda x: nn.max_pool2d(x, 2),
    "dense": lambda x: op.matmul(x, const(32, 9)),
    "copy": lambda x: op.concat([x, x], 0),
    "reshaped": lambda x: op.exp(op.reshape(x, (16, 512))),
    "itself": lambda x: x,
}


def misaligned(array):
    """The same values, four bytes past a cache line."""
    room = np.empty(array.size + 32, "float32")
    start = (4 - room.ctypes.data) % 64 // 4
    moved = room[start : start + array.size].reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize("reader", READERS)
def test_an_input_may_lie_anywhere(reader):
    mod, x = module(READERS[reader], x=SHAPE), random(*SHAPE)
    model, expected, given = tvm_ext.compile(mod), run_stock(mod, [x]), misaligned(x)
    outputs = model.run(given)
    assert np.array_equal(given, x)
    given[...] = 0
    assert_close(outputs, expected)
    x.flags.writeable = False
    assert_close(model.run(x), expected)


def test_outputs_are_the_callers_own(tmp_path):
    def body(x, y):
        made = emit(conv(x, 3, 8))
        return relax.Tuple([made, made, op.reshape(made, (8, 35)), y, const(4), op.exp(x)])

    mod, arrays = module(body, x=(1, 3, 5, 7), y=(6,)), [random(1, 3, 5, 7), random(6)]
    tvm_ext.compile(mod).save(tmp_path / "net.so")
    described = saved.read_manifest(tmp_path / "net.so").target
    assert (described["shared_inputs"], described["shared_outputs"]) == ([0], [0, 5])

    model, expected = tvm_ext.load(tmp_path / "net.so"), run_stock(mod, arrays)
    for position, spoilt in enumerate(outputs := model.run(*arrays)):
        assert_close([spoilt], [expected[position]])
        spoilt[...] = np.nan
    outputs = model.run(*arrays)
    model.run(*(each + 1 for each in arrays))
    del model
    assert_close(outputs, expected)


@pytest.mark.parametrize(
    "array",
    [
        random(5, 7)[None],
        random(5, 7, 1).transpose(2, 0, 1),
        random(4, 5, 7)[1::9, :, :, None],
        np.asarray(random(1)[0]),
        random(0, 3),
        np.zeros((2, 3, 0), "float32"),
        random(3, 4) > 0,
        (random(3, 4) * 9).astype("int8"),
        random(3, 4).astype("float16"),
    ],
    ids=lambda array: f"{array.dtype}{array.strides}",
)
def test_any_dtype_and_any_stride_of_a_unit_axis(array):
    builder, x = (
        relax.BlockBuilder(),
        relax.Var("x", relax.TensorType(array.shape, str(array.dtype))),
    )
    with builder.function("main", [x]):
        builder.emit_func_output(op.astype(x, "float64"))
    (out,) = tvm_ext.compile(builder.get()).run(array)
    assert out.dtype == "float64"
    assert np.array_equal(out, array)
