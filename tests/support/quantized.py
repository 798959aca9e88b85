"""Seeded 8-bit workloads with odd sizes, and their results in int64, which share no code."""

import itertools
import random
from unittest import mock

import numpy as np
import tvm

from support import kernels, sweep
from tvm_ext import targets, workloads
from tvm_ext.kernels import layouts, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.schedules.int8 import chain
from tvm_ext.workloads import Chain, Conv2D, Dense, Matmul, Pool2D, Resize, Softmax, Step
from tvm_ext.workloads import quantized as q
from tvm_ext.workloads import reference as examples
from tvm_ext.workloads.extreme import Extreme
from tvm_ext.workloads.narrow_weights import NarrowConv2D, NarrowDense
from tvm_ext.workloads.quantized_products import Product, QConv2D, QDense, QMatmul
from tvm_ext.workloads.views import View


def _types(rng):
    out_dtype = rng.choice(q.BYTES)
    low = np.iinfo(out_dtype).min
    limits = rng.choice([(), (), (low + 20, low + 240)])
    return {"dtype": rng.choice(q.BYTES), "out_dtype": out_dtype, "limits": limits}


def _product(rng, layer):
    """Half of them give their bare sums, which must be exact."""
    fields = _types(rng) | {"weight_bound": rng.choice([64, 64, 127, 128, 255])}
    if rng.random() < 0.5:
        fields |= {"out_dtype": "int32", "limits": (), "dynamic": rng.random() < 0.3}
    return (QDense if isinstance(layer, Dense) else QConv2D)(layer, **fields)


def _conv(rng, channels, out_channels, **fields):
    return _product(rng, sweep._conv(rng, channels, out_channels, **fields))


def direct(rng):
    return _conv(rng, rng.choice([1, 3, 5, 16, 37]), rng.choice([1, 7, 16, 21, 70]))


def pointwise(rng):
    fields = {"kernel": (1, 1), "strides": rng.choice([(1, 1), (2, 2)]), "padding": (0,) * 4}
    return _conv(rng, rng.choice([3, 16, 24, 67]), rng.choice([5, 24, 83]), **fields)


def rectified(rng):
    """Random bytes are not small, so most steps have an excess."""
    groups = rng.choice([1, 1, 2])
    conv = sweep._conv(
        rng, groups * rng.choice([4, 24, 68]), 2 * rng.choice([5, 24]), groups=groups
    )
    return QConv2D(conv, rectified=True, dtype=rng.choice(q.BYTES), out_dtype="int32")


def grouped(rng):
    groups = rng.randint(2, 4)
    return _conv(rng, groups * rng.choice([1, 3, 8]), groups * rng.choice([2, 9]), groups=groups)


def depthwise(rng):
    channels = rng.choice([2, 7, 16, 43, 72])
    return _conv(rng, channels, channels, groups=channels)


def transposed(rng):
    groups = rng.choice([1, 1, 2])
    sizes = groups * rng.choice([3, 8]), groups * rng.choice([1, 11])
    return _conv(rng, *sizes, groups=groups, transposed=True)


def winograd(rng):
    fields = {"kernel": (3, 3), "strides": (1, 1), "dilation": (1, 1)}
    return _conv(rng, rng.choice([1, 7, 32, 150]), rng.choice([3, 16, 37]), **fields)


def row(rng):
    conv = Conv2D((2, 5, 1, rng.randint(20, 90)), 9, (1, 3), (1, 2), (0, 2, 0, 1), (1, 2))
    return _product(rng, conv)


def dense(rng):
    shape = (*rng.choice([(1,), (2, 7), (29,)]), rng.choice([1, 13, 64, 301]))
    return _product(rng, Dense(shape, rng.choice([1, 10, 100])))


def dense_to_floats(rng):
    steps = (Step("scale"), Step("bias"), Step("gelu"), Step("residual"))
    layer = Dense((rng.randint(1, 20), 50), rng.choice([5, 40]))
    return QDense(layer, dynamic=True, epilogue=steps, dtype="uint8", out_dtype="float32")


def residual(rng):
    channels = rng.choice([6, 35])
    conv = Conv2D((1, channels, 9, 7), channels, (3, 3), padding=(1,) * 4)
    first = QConv2D(conv, **_types(rng))
    types = _types(rng) | {"dtype": first.out_dtype}
    kind, shape = rng.choice(["add", "multiply"]), conv.out_shape
    second = q.QBinary(kind, shape, shape, rng.choice(q.BYTES), True, **types)
    return Chain((first, second), dtype=first.dtype)


def block(rng):
    form, links, dtype = rng.choice(["edp", "ed", "dp", "dpb"]), [], rng.choice(q.BYTES)
    shape = (rng.randint(1, 2), 5 if "e" in form else 51, rng.randint(5, 30), rng.randint(3, 14))
    stride = rng.randint(1, 2)
    for letter in form:
        types = _types(rng) | {"dtype": links[-1].out_dtype if links else dtype}
        conv = Conv2D(shape, 51 if letter == "e" else 11, (1, 1))
        if letter == "d":
            conv = Conv2D(shape, 51, (3, 3), (stride, stride), (1, 1, 1, 0), groups=51)
        binary = q.QBinary("add", shape, shape, dtype, True, **types)
        links.append(binary if letter == "b" else QConv2D(conv, **types))
        shape = conv.out_shape
    return Chain(tuple(links), dtype=dtype)


def matmul(rng):
    batch, rows, depth, columns = (rng.randint(1, most) for most in (3, 20, 41, 37))
    turned = View(batch * depth * columns, 0, ((batch, depth * columns),), 1, depth)
    layer = Matmul((batch, rows, columns), depth, (), rng.choice([(), tuple(turned)]))
    types = rng.choice([_types(rng), {"dtype": "uint8", "out_dtype": "int32"}])
    return QMatmul(layer, rng.choice(q.BYTES), **types)


def _shape(rng):
    return rng.randint(1, 2), rng.choice([1, 3, 21, 70]), rng.randint(3, 12), rng.randint(3, 12)


def binary(rng):
    shape = _shape(rng)
    other = tuple(rng.choice([1, size, size]) for size in shape)
    kind, dtype = rng.choice(["add", "multiply", "affine"]), rng.choice([*q.BYTES, "float32"])
    return q.QBinary(kind, shape, other, dtype, rng.random() < 0.5, **_types(rng))


def rescale(rng):
    return q.QRescale(_shape(rng), rng.random() < 0.5, **_types(rng))


def table(rng):
    return q.QTable(_shape(rng), rng.choice(q.BYTES), True, dtype=rng.choice(q.BYTES))


def concat(rng):
    shape, axis = _shape(rng), rng.randrange(4)
    shapes = tuple((*shape[:axis], rng.randint(1, 40), *shape[axis + 1 :]) for _ in range(3))
    return q.QConcat(shapes, axis, rng.random() < 0.5, dtype=rng.choice(q.BYTES))


def _mixing(rng, kind, layer):
    found = kind(layer, **_types(rng))
    return kind(layer, dtype=found.dtype, out_dtype=found.dtype) if found.picks else found


def _pool(rng, kind):
    shape, stride = _shape(rng), rng.randint(1, 3)
    size = tuple(-(-(each - 2) // stride) + 1 for each in shape[2:])
    counted = kind == "avg" and rng.random() < 0.5
    return Pool2D(shape, kind, (3, 3), size, (stride,) * 2, (1, 1, 0, 0), count_padding=counted)


def max_pool(rng):
    return _mixing(rng, q.QPool2D, _pool(rng, "max"))


def average_pool(rng):
    return _mixing(rng, q.QPool2D, _pool(rng, "avg"))


def _resize(rng, mode):
    shape = _shape(rng)
    out_shape = (*shape[:2], rng.randint(1, 25), rng.randint(1, 25))
    scales = tuple(new / old for new, old in zip(out_shape, shape, strict=True))
    return _mixing(rng, q.QResize, Resize(shape, out_shape, scales, mode))


def nearest(rng):
    return _resize(rng, "nearest")


def blend(rng):
    return _resize(rng, rng.choice(["linear", "linear", "cubic"]))


def softmax(rng):
    return q.QSoftmax((3, rng.choice([1, 10, 77])), rng.random() < 0.3, **_types(rng))


def narrow_dense(rng):
    block, steps = rng.choice([9, 16]), rng.choice([(), (Step("bias"), Step("relu"))])
    layer = Dense((rng.choice([1, 5, 40]), block * rng.choice([1, 3])), rng.choice([5, 50]))
    return NarrowDense(layer, rng.choice([4, 8]), block, rng.random() < 0.5, steps)


def narrow_conv(rng):
    groups = rng.choice([1, 1, 12])
    conv = sweep._conv(rng, 12, 12, groups=groups, strides=(2, 1), epilogue=())
    return NarrowConv2D(conv, (Step("scale"), Step("bias")))


def extreme(rng):
    return Extreme(rng.choice(["min", "max"]), _shape(rng))


PRODUCTS = [direct, pointwise, rectified, grouped, depthwise, transposed, winograd, row, dense]
KINDS = [*PRODUCTS, dense_to_floats, residual, block, matmul, binary, rescale, table, concat]
KINDS += [max_pool, average_pool, nearest, blend, softmax, narrow_dense, narrow_conv, extreme]


def draw(kind, seed):
    return kind(random.Random(f"{kind.__name__} {seed}"))


def _sums(layer, x, weight):
    if isinstance(layer, Dense):
        return x @ weight.T
    convolve = kernels._transposed_conv if layer.transposed else kernels._conv
    return convolve(layer, x, weight).astype("int64")


def _unrounded(layer, given):
    is_centred = "zero" in given and not isinstance(layer, NarrowDense)
    x = given["data"] - given["zero"] if is_centred else given.get("data")
    match layer:
        case NarrowDense():
            weight = given["weight"].reshape(*given["scale"].shape, -1).T
            weight = (weight - given.get("zero", np.zeros(1)).T) * given["scale"].T
            return given["data"] @ weight.T.reshape(given["weight"].shape).T
        case NarrowConv2D():
            return kernels._conv(layer.layer, x, given["weight"])
        case Extreme():
            return np.sort(x, None)[[0 if layer.kind == "min" else -1]]
        case Product():
            along = (-1,) if isinstance(layer.layer, Dense) else (-1, 1, 1)
            weight = (given["weight"].T - given.get("weight_zero", 0)).T
            sums = _sums(layer.layer, x, weight) + given["bias"].reshape(along)
            return sums * given["scale"].reshape(along) if "scale" in given else sums
        case QMatmul(layer=matmul):
            count, rows, columns = matmul.sizes
            y = given["other"] - given["other_zero"]
            y = y.reshape(count, columns, -1).swapaxes(1, 2) if matmul.right_view else y
            sums = x.reshape(count, rows, -1) @ y.reshape(count, -1, columns)
            return sums * given.get("factors", 1)
        case q.QBinary():
            x, y = x * given["factors"][0], given["other"] - given["other_zero"]
            is_sum = layer.kind == "add"
            return x + y * given["factors"][1] if is_sum else x * y + given.get("shift", 0)
        case q.QRescale():
            return x * given["factors"]
        case q.QTable():
            return given["table"][x.astype("uint8")]
        case q.QConcat():
            return np.concatenate(list(given.values()), layer.axis)
        case q.QSoftmax():
            plain, (scale, gain) = Softmax(layer.shape, -1, layer.log), given["factors"]
            return kernels.reference(plain, [x * scale]) * gain
    return kernels.reference(layer.layer, [x]) * given.get("factors", 1)


def expected(workload, arrays):
    """The least and the most of each result. They differ where it is all but a tie."""
    wide = (each.astype("float64" if each.dtype.kind == "f" else "int64") for each in arrays)
    ends, links = [next(wide)] * 2, getattr(workload, "links", [workload])
    for link, after in zip(links, [*links[1:], None], strict=True):
        first, *names = (each.name for each in link.inputs)
        given = dict(zip(names, wide, strict=False))
        both = [_unrounded(link, {first: each} | given) for each in ends]
        ends = [np.minimum(*both), np.maximum(*both)]
        if "out_zero" in given:
            limits = link.limits or (np.iinfo(link.out_dtype).min, np.iinfo(link.out_dtype).max)
            # Bounds would not hold through another product, so that gets float32's own rounding.
            slack = 0 if isinstance(after, Product) else 1e-3
            rounded = (
                np.rint(ends[0].astype("float32") - slack),
                np.rint(ends[1].astype("float32") + slack),
            )
            ends = [np.clip(each + given["out_zero"], *limits) for each in rounded]
        elif hasattr(link, "epilogue") and workloads.results(link)[0].dtype == "float32":
            along = (-1,) if isinstance(link.layer, Dense) else (-1, 1, 1)
            out = kernels._epilogue(link, ends[0], wide, along)
            ends = [out + sign * 1e-5 * np.abs(out).max() for sign in (-1, 1)]
    return ends


def extremes(product, arrays):
    """The bytes and the weights of the largest magnitude, with a zero point at the other end."""
    given = dict(zip((each.name for each in product.inputs), arrays, strict=True))
    info, most = np.iinfo(product.dtype), min(product.weight_bound, 128)
    given["data"][...] = info.max if product.dtype == "uint8" else info.min
    given["zero"][...] = info.min if product.dtype == "uint8" else info.max
    given["weight"][0::2], given["weight"][1::2] = -most, min(most, 127)
    if "weight_zero" in given:
        given["weight_zero"][0::2], given["weight_zero"][1::2] = 127, -128
    return arrays


def implementations(workload, target):
    """A chain's template must be right whether or not it pays."""
    with mock.patch.object(chain, "saving", lambda _, it: bool(chain.Block.of(it))):
        return registry.implementations(workload, target)


def ways(workload, target, rng=None):
    """Each implementation with each microkernel: at its best plan, or at one that `rng` draws."""
    for implementation in implementations(workload, target):
        kernel = Kernel(implementation, workload, Config(targets.cpu(target)))
        kernel.numpy_arguments(examples.inputs(workload))
        plans = kernel.cfg.knobs["plan"].candidates if "plan" in kernel.cfg.knobs else ()
        if not plans:
            drawn = kernel.cfg.knobs.items() if rng else ()
            yield implementation, {name: rng.choice(knob.candidates) for name, knob in drawn}
        by_name = sorted(plans, key=lambda plan: plan.instruction)
        for _, group in itertools.groupby(by_name, lambda plan: plan.instruction):
            own = list(group)
            yield implementation, {"plan": rng.choice(own) if rng else own[0]}


class Case:
    """An implementation built for a target, with its arguments and the bounds of its result."""

    def __init__(self, implementation, workload, target, knobs=None, extreme=False):
        self.workload, self.target = workload, target
        self.kernel = Kernel(implementation, workload, Config(targets.cpu(target), knobs))
        self.plain = examples.inputs(workload)
        if extreme:
            extremes(workload, self.plain)
        self.arguments = self.kernel.numpy_arguments(self.plain)
        self.func = self.kernel.define(self.arguments).lowered()
        (self.result,) = workloads.results(workload)
        self.out = np.full(self.kernel.out_shape, 77, self.result.dtype)

    def build(self, name="main"):
        return tvm.tirx.build(self.func.with_attr("global_symbol", name), self.target)

    def run(self):
        tensors = list(map(tvm.runtime.tensor, [*self.arguments, self.out]))
        self.build()["main"](*tensors)
        return tensors[-1].numpy()

    def check(self, out):
        out = layouts.restore(
            out.reshape(self.out.shape), self.kernel.out_layout, self.result.shape
        )
        least, most = (each.reshape(out.shape) for each in expected(self.workload, self.plain))
        wrong = (out < least) | (out > most)
        about = f"{self.kernel.implementation.name}, {self.workload!r}, {self.kernel.cfg.values()}"
        assert not wrong.any(), f"{wrong.mean():.1%} wrong: {about}: {out[wrong]} {least[wrong]}"
