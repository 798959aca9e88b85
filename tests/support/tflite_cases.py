"""One or more small models for each TFLite builtin that we accept."""

from dataclasses import dataclass, field

import numpy as np
from flatbuffers import flexbuffers

from support.onnx_models import normal
from support.references import litert
from support.tflite_models import RELU6, SAME, VALID, Builder, schema

FLOAT32, INT32, INT64, BOOL = (
    getattr(schema.TensorType, n) for n in ("FLOAT32", "INT32", "INT64", "BOOL")
)
TANH = schema.ActivationFunctionType.TANH


@dataclass
class Fixed:
    """A constant operand. Plain arrays are inputs of the model, and None omits an operand."""

    value: np.ndarray


@dataclass
class State:
    shape: tuple


def ints(*values):
    return np.array(values, np.int32)


def axes(*values):
    return Fixed(ints(*values))


def one(value, dtype="int32"):
    return Fixed(np.array(value, dtype))


def weights(*shape, seed=0):
    return Fixed(normal(*shape, seed=seed + 10) / 2)


@dataclass
class Case:
    op: str
    operands: list
    options: str | None = None
    fields: dict = field(default_factory=dict)
    #: The types of the outputs; by default one, like the first operand.
    types: tuple = ()

    @property
    def inputs(self):
        return [each for each in self.operands if isinstance(each, np.ndarray)]

    def build(self, folder, shapes=None, grids=None):
        """With `grids`, the (scale, zero point) of the inputs and of the outputs, it is int8."""
        b, first = Builder(), getattr(self.operands[0], "value", self.operands[0])

        def declared(dtype, grid):
            return {"scale": grid[0], "zero": grid[1]} if grids and dtype == "float32" else {}

        def operand(given):
            if given is None or isinstance(given, State):
                return -1 if given is None else b.tensor(given.shape, state=True)
            value = getattr(given, "value", given)
            details = declared(value.dtype, grids and grids[0])
            value = quantized(value, grids[0]) if details else value
            return (b.constant if isinstance(given, Fixed) else b.input)(value, **details)

        operands, outputs = list(map(operand, self.operands)), []
        for at, dtype in enumerate(self.types or [first.dtype]):
            details = declared(dtype, grids and grids[1])
            outputs.append(
                b.tensor(shapes[at] if shapes else [], "int8" if details else dtype, **details)
            )
        b.op(self.op, operands, outputs, self.options, **self.fields)
        return b.save(folder, *outputs)

    def model(self, folder, grids=None):
        """The file, with the output shapes that a converter would have declared."""
        found = litert(self.build(folder), *self.inputs, kernels="BUILTIN_REF")
        return self.build(folder, [each.shape for each in found], grids)


def quantized(x, grid):
    if x.dtype != np.float32:
        return x
    return np.clip(np.rint(x / grid[0]) + grid[1], -128, 127).astype(np.int8)


def case(op, *operands, options=None, types=(), **fields):
    return Case(op, list(operands), options, fields, (types,) if isinstance(types, str) else types)


X, Y, IMAGE = normal(2, 3, 5) * 2, normal(3, 1, seed=1) * 2, normal(2, 6, 8, 4)
POSITIVE, TIES = np.abs(X) + 0.1, np.arange(-8, 7, dtype="f").reshape(3, 5) / 2
I, J = (X * 9).astype(np.int32), ints([-3], [2], [5])  # noqa: E741
MASK, VOLUME = X > 0, normal(1, 4, 5, 6, 3)
SLIDE = {"padding": SAME, "strideH": 2, "strideW": 3}
POOL = {"options": "Pool2DOptions", "filterHeight": 3, "filterWidth": 2, **SLIDE}
CORNERS = np.random.default_rng(0).random((40, 2), np.float32)
BOXES, SCORES = np.concatenate([CORNERS, CORNERS + 0.4], 1), normal(40)


def _lstm(size=4, out=4, *, coupled=False, peephole=False, projection=False):
    """The seventeen weights of one direction, for inputs of 5."""
    gates = range(4)
    own = [weights(size, 5, seed=n) for n in gates] + [
        weights(size, out, seed=4 + n) for n in gates
    ]
    own += [weights(size, seed=8 + n) if peephole else None for n in range(3)]
    own += [weights(size, seed=11 + n) for n in gates]
    own += [weights(out, size), weights(out)] if projection else [None, None]
    return [None if coupled and at in (0, 4, 8, 11) else each for at, each in enumerate(own)]


def _recurrent():
    states, norms = [State((2, 4)), State((2, 4))], [weights(4, seed=20 + n) for n in range(4)]
    activation = {"fusedActivationFunction": TANH}
    sequence = {"options": "UnidirectionalSequenceLSTMOptions", **activation}
    op, by_time = "UNIDIRECTIONAL_SEQUENCE_LSTM", X.transpose(1, 0, 2).copy()
    yield case(op, X, *_lstm(), *states, *[None] * 4, **sequence)
    yield case(op, by_time, *_lstm(coupled=True), *states, timeMajor=True, cellClip=0.4, **sequence)
    full = _lstm(out=3, peephole=True, projection=True)
    yield case(op, X, *full, State((2, 3)), State((2, 4)), *norms, projClip=0.5, **sequence)
    rnn, back = ([weights(4, 5, seed=n), weights(4, 4, seed=n), weights(4, seed=n)] for n in (0, 1))
    for x, major in ((X, False), (by_time, True)):
        settings = {"timeMajor": major, **activation}
        yield case(
            "UNIDIRECTIONAL_SEQUENCE_RNN",
            x,
            *rnn,
            states[0],
            options="SequenceRNNOptions",
            **settings,
        )
        settings |= {"mergeOutputs": major, "types": ("float32",) * (2 - major)}
        both = [*rnn, states[0], *back, states[0], None, None, None]
        yield case(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            x,
            *both,
            options="BidirectionalSequenceRNNOptions",
            **settings,
        )
        both = [*_lstm(), *_lstm(coupled=True, peephole=True), *states * 2, *[None] * 9]
        yield case(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            x,
            *both,
            options="BidirectionalSequenceLSTMOptions",
            **settings,
        )


def _detection(regular, most):
    settings = {"num_classes": 3, "max_detections": most, "max_classes_per_detection": 1}
    settings |= {"nms_iou_threshold": 0.3, "nms_score_threshold": 0.5, "use_regular_nms": regular}
    settings |= {
        "y_scale": 10.0,
        "x_scale": 9.0,
        "h_scale": 5.0,
        "w_scale": 4.0,
        "detections_per_class": 4,
    }
    anchors = Fixed(np.concatenate([CORNERS, CORNERS * 0 + 0.3], 1))
    custom, operands = (
        bytes(flexbuffers.Dumps(settings)),
        (normal(1, 40, 4), normal(1, 40, 4, seed=2), anchors),
    )
    return case("TFLite_Detection_PostProcess", *operands, custom=custom, types=("float32",) * 4)


def _elementwise():
    yield from (case(op, X) for op in ("ABS", "COS", "ELU", "EXP", "HARD_SWISH", "LOG_SOFTMAX"))
    yield from (case(op, X) for op in ("LOGISTIC", "NEG", "SIN", "SQUARE", "TANH", "ZEROS_LIKE"))
    yield from (case(f"RELU{kind}", X) for kind in ("", "6", "_0_TO_1", "_N1_TO_1"))
    yield from (case(op, POSITIVE) for op in ("LOG", "RSQRT", "SQRT"))
    yield from (case(op, TIES) for op in ("CEIL", "FLOOR", "ROUND", "SIGN"))
    yield from (case(op, I) for op in ("ABS", "NEG", "SIGN"))
    yield from (case("GELU", X, options="GeluOptions", approximate=flag) for flag in (False, True))
    yield case("LEAKY_RELU", X, options="LeakyReluOptions", alpha=0.3)
    yield case("PRELU", X, weights(1, 5))
    yield case("SOFTMAX", X, options="SoftmaxOptions", beta=0.7)
    yield case("FAKE_QUANT", X, options="FakeQuantOptions", min=-1.3, max=2.0, numBits=6)
    for x, y in ((X, Y), (I, J)):
        for op in ("ADD", "SUB", "MUL", "DIV"):
            yield case(op, x, y, options=f"{op.title()}Options")
            yield case(
                op, x, Fixed(y), options=f"{op.title()}Options", fusedActivationFunction=RELU6
            )
        for op in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
            yield case(op, x, y)
        for op in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
            yield case(op, x.round(), y.round(), types="bool")
        for op in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"):
            yield case(f"STABLEHLO_{op}", x, x[::-1].copy())
        yield case("ADD_N", x, x[::-1].copy(), Fixed(x))
    yield from (
        case("POW", POSITIVE, Y),
        case("POW", I // 4, abs(J)),
        case("ATAN2", X, X[::-1].copy()),
    )
    yield from (case("BITWISE_XOR", I, J), case("RIGHT_SHIFT", I, abs(J)))
    yield case("STABLEHLO_AND", I, I[::-1].copy())
    yield case("STABLEHLO_SHIFT_LEFT", I, abs(I) % 7)
    yield from (
        case("LOGICAL_AND", MASK, Y > 0),
        case("LOGICAL_OR", MASK, Y > 0),
        case("LOGICAL_NOT", MASK),
    )
    yield case("SELECT", MASK, X, -X, types="float32")
    yield case("SELECT", np.array([True, False]), X, -X, types="float32")
    yield case("SELECT_V2", Y > 0, X, Y, types="float32")
    for x, dtype in (
        (X, "int32"),
        (TIES, "bool"),
        (I, "float32"),
        (MASK, "int64"),
        (I * 30, "uint8"),
    ):
        yield case("CAST", x, types=dtype)
    yield from (case("BITCAST", X, types="int32"), case("BITCAST", I, types="uint8"))
    yield case(
        "BUCKETIZE", TIES, options="BucketizeOptions", boundaries=[-1.0, 0.5, 2.2], types="int32"
    )


def _reductions():
    for op in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"):
        yield case(op, X, axes(-1, 0), options="ReducerOptions", keepDims=True)
        yield case(op, I // 5, one(1), options="ReducerOptions")
    yield case("SUM", X, axes(), options="ReducerOptions")
    yield from (
        case(op, MASK, axes(0), options="ReducerOptions") for op in ("REDUCE_ALL", "REDUCE_ANY")
    )
    yield case(
        "ARG_MAX", X.round(), axes(-1), options="ArgMaxOptions", outputType=INT32, types="int32"
    )
    yield case(
        "ARG_MIN", X.round(), one(1), options="ArgMinOptions", outputType=INT64, types="int64"
    )
    for flag in (False, True):
        yield case("CUMSUM", X, one(-2), options="CumsumOptions", exclusive=flag, reverse=flag)
        flags = {"options": "BatchMatMulOptions", "adjX": flag, "adjY": not flag}
        yield case("BATCH_MATMUL", X, normal(1, 3, 3) if flag else normal(4, 5), **flags)
    yield case("TOPK_V2", X.round(), one(3), types=("float32", "int32"))
    yield case("L2_NORMALIZATION", X * MASK[..., :1], options="L2NormOptions")
    settings = {"radius": 1, "bias": 1.5, "alpha": 0.3, "beta": 0.6}
    yield case(
        "LOCAL_RESPONSE_NORMALIZATION",
        IMAGE,
        options="LocalResponseNormalizationOptions",
        **settings,
    )
    yield case("FULLY_CONNECTED", X, weights(4, 5), weights(4), options="FullyConnectedOptions")


def _windows():
    yield from (case(op, IMAGE, **POOL) for op in ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"))
    yield case(
        "CONV_2D",
        IMAGE,
        weights(6, 3, 2, 2),
        weights(6),
        options="Conv2DOptions",
        dilationHFactor=2,
        **SLIDE,
    )
    yield case(
        "DEPTHWISE_CONV_2D",
        IMAGE,
        weights(1, 3, 2, 8),
        weights(8),
        options="DepthwiseConv2DOptions",
        **SLIDE,
    )
    transposed = axes(2, 12, 24, 3), weights(3, 3, 3, 4), IMAGE
    yield case(
        "TRANSPOSE_CONV", *transposed, options="TransposeConvOptions", types="float32", **SLIDE
    )
    for padding, size in ((SAME, (8, 10, 18)), (VALID, (8, 11, 18))):
        steps = {**SLIDE, "padding": padding, "strideD": 2, "options": "Conv3DOptions"}
        yield case("CONV_3D", VOLUME, weights(2, 3, 2, 3, 4), weights(4), **steps)
        operands = axes(1, *size, 4), weights(2, 3, 3, 4, 3), VOLUME, weights(4)
        yield case("CONV_3D_TRANSPOSE", *operands, types="float32", **steps)
    yield case("RESIZE_BILINEAR", IMAGE, axes(12, 16), options="ResizeBilinearOptions")
    yield case("RESIZE_NEAREST_NEIGHBOR", IMAGE, axes(9, 5), options="ResizeNearestNeighborOptions")


def _movement():
    widths = axes([0, 1], [2, 0], [1, 2])
    yield from (case("PAD", X, widths), case("PADV2", X, widths, one(1.5, "f")))
    yield case("PADV2", X, widths, np.array(1.5, "f"))
    yield from (
        case("MIRROR_PAD", X, widths, options="MirrorPadOptions", mode=mode) for mode in (0, 1)
    )
    margins = {
        "edgePaddingLow": [0, 1, 2],
        "edgePaddingHigh": [1, 0, 1],
        "interiorPadding": [0, 0, 0],
    }
    yield case("STABLEHLO_PAD", X, one(1.5, "f"), options="StablehloPadOptions", **margins)
    yield case("DILATE", X, axes(1, 2, 3), one(1.5, "f"))
    yield case("CONCATENATION", X, Fixed(-X), options="ConcatenationOptions", axis=-2)
    yield case("PACK", X, -X, options="PackOptions", valuesCount=2, axis=-2)
    yield case("UNPACK", X, options="UnpackOptions", num=3, axis=-2, types=("float32",) * 3)
    yield case("SPLIT", one(-1), IMAGE, options="SplitOptions", numSplits=2, types=("float32",) * 2)
    yield case(
        "SPLIT_V",
        X,
        axes(1, -1, 2),
        one(2),
        options="SplitVOptions",
        numSplits=3,
        types=("float32",) * 3,
    )
    yield from (case("RESHAPE", X, axes(5, -1)), case("EXPAND_DIMS", X, one(-2)))
    yield case("SQUEEZE", normal(1, 3, 1, 2), options="SqueezeOptions", squeezeDims=[-2])
    yield case("SQUEEZE", normal(1, 3, 1, 2), options="SqueezeOptions")
    yield from (case("TRANSPOSE", X, axes(2, 0, 1)), case("TILE", X, axes(2, 1, 3)))
    yield from (case("REVERSE_V2", X, axes(-1)), case("REVERSE_V2", X, axes(1, 2)))
    yield case("BROADCAST_TO", Y, axes(2, 3, 4))
    yield case("BROADCAST_ARGS", ints(3, 1), ints(2, 1, 4))
    yield case("SLICE", X, axes(1, 0, 2), axes(1, -1, 2))
    bounds, strided = (
        (axes(1, -1, 0), axes(2, 0, 9), axes(1, -1, 2)),
        {"options": "StridedSliceOptions"},
    )
    for masks in (
        {},
        {"beginMask": 1, "endMask": 2},
        {"shrinkAxisMask": 1},
        {"newAxisMask": 1},
        {"ellipsisMask": 2},
    ):
        yield case("STRIDED_SLICE", X, *bounds, **strided, **masks)
    yield case(
        "STRIDED_SLICE",
        X,
        axes(0, -1, 0),
        axes(0, 0, 0),
        axes(1, 1, 1),
        beginMask=5,
        endMask=5,
        shrinkAxisMask=2,
        **strided,
    )
    yield case(
        "STRIDED_SLICE", X, axes(1, 1, 1), axes(1, 2, 3), axes(1, 1, 1), offset=True, **strided
    )
    yield case("DEPTH_TO_SPACE", normal(1, 2, 3, 8), options="DepthToSpaceOptions", blockSize=2)
    yield case("SPACE_TO_DEPTH", IMAGE, options="SpaceToDepthOptions", blockSize=2)
    yield case("SPACE_TO_BATCH_ND", IMAGE, axes(2, 3), axes([2, 0], [0, 1]))
    yield case("BATCH_TO_SPACE_ND", normal(12, 2, 3, 2), axes(2, 3), axes([1, 0], [0, 2]))
    yield case("SHAPE", X, options="ShapeOptions", outType=INT64, types="int64")
    yield case("RANK", X, types="int32")
    yield case("FILL", axes(2, 3), np.array(1.5, "f"), types="float32")
    yield from (
        case("RANGE", one(7), one(-2), one(-3)),
        case("RANGE", *(one(n, "f") for n in (0.5, 2, 0.4))),
    )
    yield from (case("MATRIX_DIAG", X), case("MATRIX_SET_DIAG", X, normal(2, 3)))


def _indexing():
    yield case("GATHER", X, ints([4, 0], [1, 1]), options="GatherOptions", axis=-1)
    yield case("GATHER", X, ints([4, 0], [1, 1]), options="GatherOptions", axis=2, batchDims=1)
    yield case("GATHER", X, one(1), options="GatherOptions")
    yield from (
        case("GATHER_ND", X, ints([[1, 2], [0, 1], [1, 0]])),
        case("GATHER_ND", X, axes([1, 2, 4])),
    )
    yield case("EMBEDDING_LOOKUP", ints(2, 0, 2), weights(3, 4), types="float32")
    yield case("SCATTER_ND", ints([1], [3], [1]), normal(3, 2), axes(4, 2), types="float32")
    yield case(
        "ONE_HOT",
        ints(0, -1, 2, 9),
        one(3),
        one(2, "f"),
        one(-1, "f"),
        options="OneHotOptions",
        axis=0,
        types="float32",
    )
    yield case("REVERSE_SEQUENCE", X, ints(4, 2), options="ReverseSequenceOptions", seqDim=2)
    yield case(
        "SPARSE_TO_DENSE",
        ints([0, 1], [2, 0]),
        axes(3, 2),
        normal(2),
        one(7, "f"),
        options="SparseToDenseOptions",
        types="float32",
    )
    yield case("SEGMENT_SUM", TIES, axes(0, 0, 1))
    for kind in ("SUM", "PROD", "MAX", "MIN"):
        yield case(f"UNSORTED_SEGMENT_{kind}", normal(5, 2), ints(2, 0, -1, 2, 0), one(4))
    yield case("WHERE", MASK, types="int64")
    yield case(
        "UNIQUE",
        I.ravel() // 6,
        options="UniqueOptions",
        idxOutType=INT32,
        types=("int32", "int32"),
    )
    for most in (5, 60):
        settings = BOXES, SCORES, one(most), one(0.3, "f"), one(-0.5, "f")
        yield case("NON_MAX_SUPPRESSION_V4", *settings, types=("int32", "int32"))
        yield case(
            "NON_MAX_SUPPRESSION_V5", *settings, one(0, "f"), types=("int32", "float32", "int32")
        )
    yield from (_detection(False, 6), _detection(True, 6), _detection(True, 20))


CASES = [*_elementwise(), *_reductions(), *_windows(), *_movement(), *_indexing(), *_recurrent()]
