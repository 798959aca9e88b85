"""ONNX's node tests on plain tensors, and what becomes of each."""

import functools
import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx

import tvm_ext

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
# The inputs on which an output's shape depends.
# fmt: off
SHAPING = {
    **{f"Reduce{kind}": [1] for kind in _REDUCTIONS},
    **{f"{kind}Window": [0] for kind in ("Blackman", "Hamming", "Hann")},
    "AffineGrid": [1], "CenterCropPad": [1], "Col2Im": [1, 2], "ConstantOfShape": [0],
    "DFT": [1, 2], "Expand": [1], "Loop": [0, 1], "MaxUnpool": [2],
    "MelWeightMatrix": [0, 1, 2, 3, 4], "OneHot": [1], "Pad": [1, 3], "Range": [0, 1, 2],
    "Reshape": [1], "Resize": [1, 2, 3], "STFT": [1, 3], "Slice": [1, 2, 3, 4], "Split": [1],
    "Squeeze": [1], "Tile": [1], "TopK": [1], "Unpack": [1], "Unsqueeze": [1], "Upsample": [1],
}
# fmt: on
# "frozen" keeps only the first input, "run-time" all that shape nothing, and "open" every one.
MODES = ("frozen", "run-time", "open")


@dataclass(frozen=True)
class Case:
    name: str
    #: The operator under test, also where the model spells it out.
    op: str
    model: onnx.ModelProto
    inputs: dict
    outputs: list
    shaping: frozenset
    rtol: float
    atol: float

    def frozen(self, mode):
        """The inputs that become initializers."""
        extra = list(self.inputs)[1:] if mode == "frozen" else []
        return frozenset() if mode == "open" else self.shaping.union(extra)

    @property
    def modes(self):
        """The modes that differ."""
        return list({self.frozen(mode): mode for mode in reversed(MODES)}.values())[::-1]


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _is_plain(put):
    kind = put.type
    return kind.HasField("tensor_type") and kind.tensor_type.elem_type != onnx.TensorProto.STRING


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = {case.name: case for case in collect_testcases(None)}
    found = []
    for name, case in sorted(theirs.items()):
        graph = case.model.graph
        if not all(map(_is_plain, [*graph.input, *graph.output])):
            continue
        node = theirs.get(re.sub("_expanded.*", "", name), case).model.graph.node[-1]
        shaping = {put for at, put in enumerate(node.input) if at in SHAPING.get(node.op_type, ())}
        given, expected = case.data_sets[0]
        inputs = {put.name: _array(value) for put, value in zip(graph.input, given, strict=True)}
        outputs, shaping = list(map(_array, expected)), frozenset(shaping & set(inputs))
        found.append(
            Case(name, node.op_type, case.model, inputs, outputs, shaping, case.rtol, case.atol)
        )
    return found


def assert_right(case, outputs):
    assert len(outputs) == len(case.outputs)
    for out, ref in zip(outputs, case.outputs, strict=True):
        assert (out.shape, out.dtype) == (ref.shape, ref.dtype)
        if ref.dtype.kind in "biu":
            np.testing.assert_array_equal(out, ref)
        else:
            # As ONNX's own runner allows, bfloat16 may be two of its coarse steps away.
            rtol = max(case.rtol, 2**-6) if ref.dtype.name == "bfloat16" else case.rtol
            # A transform's exact zeros are stored with the reference's own rounding errors.
            atol = 1e-5 * np.abs(ref).max() if case.op in ("DFT", "STFT") else case.atol
            np.testing.assert_allclose(out.astype("f8"), ref.astype("f8"), rtol, atol)


def run(case, mode, target="host"):
    """Our outputs."""
    model, frozen = onnx.ModelProto(), case.frozen(mode)
    model.CopyFrom(case.model)
    for name in sorted(frozen):
        model.graph.initializer.append(onnx.numpy_helper.from_array(case.inputs[name], name))
    given = {name: value for name, value in case.inputs.items() if name not in frozen}
    shapes = {name: value.shape for name, value in given.items() if value.size}
    return tvm_ext.compile(model, target, shapes).run(given)
