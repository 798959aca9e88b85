"""Caffe's layers as ONNX nodes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tvm_ext.frontends import refusals
from tvm_ext.frontends.caffe import lstm
from tvm_ext.frontends.caffe.graph import Blob, Layer
from tvm_ext.frontends.caffe.prototxt import Message
from tvm_ext.support.errors import Error


def _per_axis(params: Message, name: str, default: int, rank: int, stem: str = "") -> list[int]:
    """A size that is given once, for each axis, or as NAME_h and NAME_w."""
    given, sides = params.all(name, int), [f"{stem or name}_{side}" for side in "hw"]
    if any(side in params for side in sides):
        given = [params.one(side, default) for side in sides]
    sizes = (given or [default]) * (rank if len(given) < 2 else 1)
    if len(sizes) != rank or min(sizes, default=0) < (name != "pad") or not rank:
        raise Error(f"its {name} is {given or 'missing'}, for {rank} spatial axes.")
    return sizes


def _outputs(params: Message) -> int:
    if (count := params.one("num_output", 0)) < 1:
        raise Error("its num_output is missing.")
    return count


def convolution(op: str, layer: Layer) -> list[Blob]:
    """All its inputs share the weights."""
    params, shape = layer.params("convolution"), layer.inputs[0].shape
    rank, outputs, groups = len(shape) - 2, _outputs(params), params.one("group", 1)
    if params.one("axis", 1) != 1:
        raise Error("its channels must be axis 1.")
    kernel = _per_axis(params, "kernel_size", 0, rank, "kernel")
    if groups < 1 or shape[1] % groups or outputs % groups:
        raise Error(f"{groups} groups do not divide its {shape[1]} and {outputs} channels.")
    first, second = (outputs, shape[1]) if op == "Conv" else (shape[1], outputs)
    weights = [layer.constant(first, second // groups, *kernel)]
    weights += [layer.constant(outputs)] if params.one("bias_term", True) else []
    window = {
        "strides": _per_axis(params, "stride", 1, rank),
        "pads": _per_axis(params, "pad", 0, rank) * 2,
        "dilations": _per_axis(params, "dilation", 1, rank),
    }
    return [layer.graph.add(op, x, *weights, group=groups, **window) for x in layer.inputs]


def pooling(layer: Layer) -> Blob:
    """It rounds up. An average counts the padding, but not what rounding adds to that."""
    params, x = layer.params("pooling"), layer.x
    method, rank = params.one("pool", "MAX"), len(x.shape) - 2
    if method not in ("MAX", "AVE", "0", "1"):
        raise Error(f"its method {method} is not supported.")
    op = "MaxPool" if method in ("MAX", "0") else "AveragePool"
    strides, pads = _per_axis(params, "stride", 1, rank), _per_axis(params, "pad", 0, rank)
    ceil = params.one("ceil_mode", True) & (params.one("round_mode", "CEIL") in ("CEIL", "0"))
    if params.one("global_pooling", False):
        return layer.graph.add(f"Global{op}", x)
    kernel, after = _per_axis(params, "kernel_size", 0, rank, "kernel"), []
    for size, window, stride, pad in zip(x.shape[2:], kernel, strides, pads, strict=True):
        last = (size + 2 * pad - window + ceil * (stride - 1)) // stride * stride
        if pad >= window or (last >= size and not any(pads)):
            raise Error(
                f"one of its windows lies wholly outside its input of shape {list(x.shape)}."
            )
        after.append(last - stride * (last >= size + pad) + window - size - pad)
    attrs = {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}
    if op == "MaxPool" or not any(pads):
        ends = [max(each, 0) for each in after]
        result = layer.graph.add(op, x, **attrs | {"pads": pads + ends})
    else:
        overhangs = int(any(end > pad for end, pad in zip(after, pads, strict=True)))
        result = layer.graph.add(op, x, ceil_mode=overhangs, count_include_pad=1, **attrs)
    counting = {"count_include_pad": int(any(pads))} if op == "AveragePool" else {}
    layer.graph.restate(ceil_mode=int(ceil), **counting, **attrs)
    return result


def inner_product(layer: Layer) -> Blob:
    params, x, graph = layer.params("inner_product"), layer.x, layer.graph
    axis, outputs = x.axis(params.one("axis", 1)), _outputs(params)
    depth = math.prod(x.shape[axis:])
    turned = params.one("transpose", False)
    weight = layer.weight(depth, outputs) if turned else layer.weight(outputs, depth).T
    result = graph.add(
        "MatMul", graph.reshaped(x, axis, [depth], len(x.shape)), graph.constant(weight)
    )
    return (
        graph.add("Add", result, layer.constant(outputs))
        if params.one("bias_term", True)
        else result
    )


def batch_norm(layer: Layer) -> Blob:
    """Its statistics are sums, of as many terms as its third weight says."""
    params, channels = layer.params("batch_norm"), layer.x.shape[layer.x.axis(1)]
    if not params.one("use_global_stats", True):
        raise Error(refusals.training_mode().cause, "Remove its use_global_stats: false.")
    mean, variance, (count,) = layer.weight(channels), layer.weight(channels), layer.weight(1)
    factor = 1 / count if count else 0
    values = (np.ones(channels), np.zeros(channels), mean * factor, variance * factor)
    constants = map(layer.graph.constant, values)
    return layer.graph.add(
        "BatchNormalization", layer.x, *constants, epsilon=params.one("eps", 1e-5)
    )


def scale_or_bias(kind: str, layer: Layer) -> Blob:
    """The operand is a weight or a second input, and spans the axes from `axis` on."""
    params, (x, *given), graph = layer.params(kind), layer.inputs, layer.graph
    axis, count = params.one("axis", 1), params.one("num_axes", 1)
    count = len(given[0].shape) if given else count
    axis = x.axis(axis) if count else 0
    shape = x.shape[axis:] if count < 0 else x.shape[axis : axis + count]
    if given and (given[0].shape != shape or given[1:]):
        raise Error(f"its second input has shape {list(given[0].shape)}, not {list(shape)}.")
    spread = (*shape, *[1] * (len(x.shape) - axis - len(shape)))
    operand = (
        graph.reshaped(given[0], len(shape), spread[len(shape) :], len(shape))
        if given
        else layer.constant(*spread)
    )
    result = graph.add("Mul" if kind == "scale" else "Add", x, operand)
    return (
        graph.add("Add", result, layer.constant(*spread))
        if params.one("bias_term", False)
        else result
    )


def local_response_norm(layer: Layer) -> Blob:
    params, x, add = layer.params("lrn"), layer.x, layer.graph.add
    size, alpha, beta = (
        params.one("local_size", 5),
        params.one("alpha", 1.0),
        params.one("beta", 0.75),
    )
    shift = params.one("k", 1.0)
    if size < 1 or size % 2 == 0:
        raise Error(f"its local_size {size} is not odd.")
    if params.one("norm_region", "ACROSS_CHANNELS") not in ("WITHIN_CHANNEL", "1"):
        return add("LRN", x, size=size, alpha=alpha, beta=beta, bias=shift)
    window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "count_include_pad": 1}
    means = add("AveragePool", add("Mul", x, x), **window)
    # Within a channel, Caffe adds 1 whatever k is.
    return add("Mul", x, add("Pow", add("Add", add("Mul", means, alpha), 1.0), -beta))


def relu(layer: Layer) -> Blob:
    slope, add = layer.params("relu").one("negative_slope", 0.0), layer.graph.add
    return add("LeakyRelu", layer.x, alpha=slope) if slope else add("Relu", layer.x)


def prelu(layer: Layer) -> Blob:
    x, shared = layer.x, layer.params("prelu").one("channel_shared", False)
    shape = (1 if shared else x.shape[x.axis(1)], *[1] * (len(x.shape) - 2))
    return layer.graph.add("PRelu", x, layer.constant(*shape))


def power(layer: Layer) -> Blob:
    x, params = layer.x, layer.params("power")
    for op, name, neutral in (("Mul", "scale", 1.0), ("Add", "shift", 0.0), ("Pow", "power", 1.0)):
        if (number := params.one(name, neutral)) != neutral:
            x = layer.graph.add(op, x, number)
    return x


def dropout(layer: Layer) -> Blob:
    """Faster R-CNN's Caffe may leave the scaling to inference."""
    params = layer.params("dropout")
    kept = 1 - params.one("dropout_ratio", 0.5)
    return layer.x if params.one("scale_train", True) else layer.graph.add("Mul", layer.x, kept)


def eltwise(layer: Layer) -> Blob:
    params, add = layer.params("eltwise"), layer.graph.add
    name, ops = params.one("operation", "SUM"), {"PROD": "Mul", "SUM": "Add", "MAX": "Max"}
    if not (op := (ops | dict(zip("012", ops.values(), strict=True))).get(name)):
        raise Error(f"its operation {name} is unknown.")
    factors = params.all("coeff", float) or [1.0] * len(layer.inputs)
    if len(factors) != len(layer.inputs) or (op != "Add" and set(factors) != {1}):
        raise Error("only a sum takes coefficients, and then one for each input.")
    if len({x.shape for x in layer.inputs}) > 1:
        raise Error(f"its inputs have the shapes {[list(x.shape) for x in layer.inputs]}.")
    result, *rest = (
        x if by == 1 else add("Mul", x, by) for x, by in zip(layer.inputs, factors, strict=True)
    )
    for each in rest:
        result = add(op, result, each)
    return result


def concat(layer: Layer) -> Blob:
    params = layer.params("concat")
    axis = layer.inputs[0].axis(params.one("axis", params.one("concat_dim", 1)))
    return layer.graph.add("Concat", *layer.inputs, axis=axis)


def slice_(layer: Layer) -> list[Blob]:
    params, x = layer.params("slice"), layer.x
    axis = x.axis(params.one("axis", params.one("slice_dim", 1)))
    size, points = x.shape[axis], params.all("slice_point", int)
    if not points and size % layer.outputs:
        raise Error(f"it cannot cut an axis of {size} into {layer.outputs} equal parts.")
    ends = [0, *points, size] if points else range(0, size + 1, size // layer.outputs)
    graph = layer.graph

    def cut(number: int) -> str:
        if points and number < len(ends) - 1:
            return graph.constant([ends[number]], "int64").name
        share = graph.integers(
            "Div", graph.shape(x, axis, axis + 1), [1 if points else layer.outputs]
        )
        return graph.integers("Mul", share, [1 if points else number])

    def part(number: int) -> Blob:
        result = graph.add("Slice", x, [ends[number]], [ends[number + 1]], [axis])
        return graph.follow(result, lambda: {1: cut(number), 2: cut(number + 1)})

    return list(map(part, range(len(ends) - 1)))


def crop(layer: Layer) -> Blob:
    params, (x, like) = layer.params("crop"), layer.inputs
    axes = list(range(x.axis(params.one("axis", 2)), len(x.shape)))
    starts = params.all("offset", int) or [0]
    starts *= len(axes) if len(starts) == 1 else 1
    ends = [start + size for start, size in zip(starts, like.shape[axes[0] :], strict=False)]
    result = layer.graph.add("Slice", x, starts, ends, axes)
    if result.shape[axes[0] :] != like.shape[axes[0] :] or min(starts) < 0:
        raise Error(f"it cannot cut {list(like.shape)} out of {list(x.shape)} at {starts}.")
    graph, first = layer.graph, axes[0]
    graph.follow(result, lambda: {2: graph.integers("Add", graph.shape(like, first), starts)})
    if not graph.is_open:
        return result

    def wanted() -> dict[int, str]:
        return {
            1: graph.integers("Concat", graph.shape(x, 0, first), graph.shape(like, first), axis=0)
        }

    # A slice would stop at the end without a word. This makes it a rule.
    return graph.follow(graph.add("Reshape", result, result.shape), wanted)


def flatten(layer: Layer) -> Blob:
    params, x = layer.params("flatten"), layer.x
    first, last = x.axis(params.one("axis", 1)), x.axis(params.one("end_axis", -1))
    return layer.graph.reshaped(x, first, [-1], last + 1)


def reshape(layer: Layer) -> Blob:
    """The new sizes replace `num_axes` from `axis` on. A 0 keeps the size that was there."""
    params, x = layer.params("reshape"), layer.x
    axis, count = params.one("axis", 0), params.one("num_axes", -1)
    axis += (len(x.shape) + 1) * (axis < 0)
    resumed = axis + count if count >= 0 else len(x.shape)
    return layer.graph.reshaped(x, axis, params.within("shape").all("dim", int), resumed)


def permute(layer: Layer) -> Blob:
    order = layer.params("permute").all("order", int)
    rest = [axis for axis in range(len(layer.x.shape)) if axis not in order]
    return layer.graph.add("Transpose", layer.x, perm=order + rest)


CONVERTERS: dict[str, Callable[[Layer], Blob | Sequence[Blob]]] = {
    "BatchNorm": batch_norm,
    "Bias": lambda layer: scale_or_bias("bias", layer),
    "Concat": concat,
    "Convolution": lambda layer: convolution("Conv", layer),
    "Crop": crop,
    "Deconvolution": lambda layer: convolution("ConvTranspose", layer),
    "Dropout": dropout,
    "ELU": lambda it: it.graph.add("Elu", it.x, alpha=it.params("elu").one("alpha", 1.0)),
    "Eltwise": eltwise,
    "Flatten": flatten,
    "InnerProduct": inner_product,
    "LRN": local_response_norm,
    "LSTM": lstm.convert,
    "PReLU": prelu,
    "Permute": permute,
    "Pooling": pooling,
    "Power": power,
    "ReLU": relu,
    "Reshape": reshape,
    "Scale": lambda layer: scale_or_bias("scale", layer),
    "Sigmoid": lambda layer: layer.graph.add("Sigmoid", layer.x),
    "Slice": slice_,
    "Softmax": lambda it: it.graph.add("Softmax", it.x, axis=it.params("softmax").one("axis", 1)),
    "Split": lambda layer: [layer.x] * layer.outputs,
    "TanH": lambda layer: layer.graph.add("Tanh", layer.x),
}
