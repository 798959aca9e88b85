"""Compares a TFLite model that unpools, where rounding may decide a pool's tie either way."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support.references import ONE_OPERATOR, WHOLE_MODEL, assert_match


def with_unpooling_exposed(path, copy):
    """Saves the model with more outputs: each unpooling's result, after its pool's input."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    graph = model.subgraphs[0]
    makers = {int(tensor): op for op in graph.operators for tensor in op.outputs}
    outputs = list(graph.outputs)
    for op in graph.operators:
        if model.operatorCodes[op.opcodeIndex].customCode == b"MaxUnpooling2D":
            outputs += [makers[int(op.inputs[1])].inputs[0], op.outputs[0]]
    graph.outputs = outputs
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    copy.write_bytes(builder.Output())
    return copy


def windows(image):
    """An NHWC image as rows of 2x2 windows."""
    _, height, width, channels = image.shape
    split = image.reshape(height // 2, 2, width // 2, 2, channels)
    return split.transpose(0, 2, 4, 1, 3).reshape(-1, 4)


def matches_but_for_ties(outputs, references):
    """Asserts that only ties moved, for a model with its unpooling exposed.

    Returns whether none did, in which case the model's own output is held to the bound too.
    """
    (out, *ours), (ref, *theirs) = outputs, references
    assert_match(ours[::2], theirs[::2], WHOLE_MODEL)
    moved = 0
    for pooled, *unpooled in zip(theirs[::2], ours[1::2], theirs[1::2], strict=True):
        places = [np.abs(windows(each)).argmax(1)[:, None] for each in unpooled]
        one, other = (np.take_along_axis(windows(pooled), at, 1) for at in places)
        assert np.abs(one - other).max() <= ONE_OPERATOR * np.abs(pooled).max()
        moved += np.count_nonzero(places[0] != places[1])
    if not moved:
        assert_match([out], [ref], WHOLE_MODEL)
    return not moved
