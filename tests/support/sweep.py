"""Seeded workloads with odd sizes and tails: at least one kind for every built-in template."""

import itertools
import random
from dataclasses import replace

import tvm_ext
from tvm_ext import targets
from tvm_ext.hardware.cpus import PRESETS
from tvm_ext.kernels import registry
from tvm_ext.workloads import (
    Attention,
    Chain,
    Conv2D,
    Dense,
    GatedConv2D,
    Matmul,
    Norm,
    Pool2D,
    Recurrent,
    Relu,
    Resize,
    Softmax,
    Step,
)
from tvm_ext.workloads.views import View

EPILOGUES = [
    (),
    (Step("bias"), Step("relu")),
    (Step("bias"), Step("residual"), Step("relu")),
    (Step("bias"), Step("clip", (0.0, 1.5))),
    (Step("bias"), Step("silu"), Step("residual")),
    (Step("leaky_relu", (0.1,)), Step("scale"), Step("bias")),
    (Step("bias"), Step("prelu")),
    (Step("hard_swish"),),
    (Step("bias"), Step("sigmoid")),
]
#: The other steps, each where it is defined. No rounding error in a sum can move a floor.
MORE_EPILOGUES = [
    (Step("bias"), Step("gelu")),
    (Step("gelu_tanh"),),
    (Step("erf"),),
    (Step("bias"), Step("tanh"), Step("multiply")),
    (Step("multiply"), Step("square"), Step("negative"), Step("exp"), Step("residual")),
    (Step("bias"), Step("clip", (1.0, 5.0)), Step("sqrt"), Step("log")),
    (Step("abs"), Step("clip", (0.5, 9.0)), Step("rsqrt"), Step("multiply")),
    (Step("clip", (1.25, 1.75)), Step("floor"), Step("residual"), Step("abs"), Step("ceil")),
    (Step("clip", (1.3, 1.7)), Step("requantize", (0.5, -4.0, 7.0)), Step("multiply")),
]


def _pair(rng, *choices):
    return rng.choice(choices), rng.choice(choices)


def _conv(rng, channels, out_channels, **fields):
    """A convolution with random geometry wherever `fields` leaves it open."""
    while True:
        drawn = {
            "shape": (rng.choice([1, 1, 2, 3]), channels, rng.randint(1, 19), rng.randint(1, 35)),
            "kernel": _pair(rng, 1, 2, 3, 3, 4, 5),
            "strides": _pair(rng, 1, 1, 2, 3),
            "padding": tuple(rng.randint(0, 3) for _ in range(4)),
            "dilation": _pair(rng, 1, 1, 1, 2),
            "epilogue": rng.choice(EPILOGUES),
        }
        conv = Conv2D(out_channels=out_channels, **drawn | fields)
        if min(conv.out_shape) > 0:
            return conv


def _channels(rng, lanes):
    """Below, at, above and a multiple of the vector."""
    return rng.choice([lanes - 1, lanes, lanes + 1, 2 * lanes, lanes * 3 // 2, rng.randint(5, 90)])


def general(rng, lanes):
    return _conv(rng, _channels(rng, lanes), _channels(rng, lanes))


def first_layer(rng, lanes):
    return _conv(rng, rng.randint(1, 4), _channels(rng, lanes))


def pointwise(rng, lanes):
    fields = {"kernel": (1, 1), "strides": (1, 1), "padding": (0, 0, 0, 0)}
    return _conv(rng, _channels(rng, lanes), _channels(rng, lanes), **fields)


def strided_pointwise(rng, lanes):
    fields = {"kernel": (1, 1), "strides": (rng.randint(2, 3), rng.randint(1, 3))}
    channels = rng.choice([_channels(rng, lanes), 9 * lanes])
    return _conv(rng, channels, _channels(rng, lanes), padding=(0, 0, 0, 0), **fields)


def plain_product(rng, lanes):
    """Dense or 1x1, on an odd or an even number of vectors."""
    depth, outputs = lanes * rng.choice([1, 2, 5, 33, 70]), _channels(rng, lanes)
    if rng.random() < 0.4:
        shape = (*rng.choice([(), (7,), (2, 13), (300,)]), depth)
        return Dense(shape, -(-outputs // lanes) * lanes, True, rng.choice(EPILOGUES))
    fields = {"kernel": (1, 1), "strides": _pair(rng, 1, 1, 1, 2), "padding": (0, 0, 0, 0)}
    return _conv(rng, depth + rng.choice([0, 0, 1, lanes - 2]), outputs, **fields)


def deep(rng, lanes):
    """So many channels that the direct template cuts its reduction into slabs."""
    shape = (rng.randint(1, 2), 2048, rng.randint(3, 7), rng.randint(5, 15))
    fields = {"shape": shape, "kernel": (3, rng.randint(3, 4)), "dilation": (1, 1)}
    # The bound is a share of the largest output. A clip lowers that, but not the sum's rounding.
    fields["epilogue"] = rng.choice([e for e in EPILOGUES if "clip" not in (s.kind for s in e)])
    return _conv(rng, 2048, lanes * rng.randint(2, 5) - rng.randint(0, 1), **fields)


def _dense_square(rng, lanes, side):
    fields = {"kernel": (side, side), "strides": (1, 1), "dilation": (1, 1)}
    return _conv(rng, _channels(rng, lanes) + 2, _channels(rng, lanes), **fields)


def three_by_three(rng, lanes):
    return _dense_square(rng, lanes, 3)


def five_by_five(rng, lanes):
    return _dense_square(rng, lanes, 5)


def lopsided(rng, lanes):
    """One row or one column of taps."""
    kernel = (1, 7)[:: rng.choice([1, -1])]
    fields = {"kernel": kernel, "strides": (1, 1), "dilation": (1, 1)}
    return _conv(rng, _channels(rng, lanes), _channels(rng, lanes), **fields)


def halving(rng, lanes):
    kernel, strides = rng.choice([*[((3, 3), (2, 2))] * 3, ((1, 3), (1, 2))])
    fields = {"kernel": kernel, "strides": strides, "dilation": (1, 1)}
    return _conv(rng, _channels(rng, lanes), _channels(rng, lanes), **fields)


def dilated(rng, lanes):
    down, across = rng.choice([(1, 1), (1, 1), (2, 2), (1, 3)])
    dilation = down * rng.choice([1, 2, 4]), across * rng.randint(2 - across // 2, 5 // across + 1)
    fields = {"kernel": (3, 3), "strides": (down, across), "dilation": dilation}
    return _conv(rng, _channels(rng, lanes), _channels(rng, lanes), **fields)


def mostly_border(rng, lanes):
    """A window that spans the image, as in DeepLab's head."""
    dilation, kernel = _pair(rng, 1, 3, 7, 12), _pair(rng, 1, 3, 3, 3, 3, 5)
    sides = [taps // 2 * step for taps, step in zip(kernel, dilation, strict=True)] * 2
    sides[rng.randrange(4)] += rng.choice([0, 0, 1, 5])
    fields = {"kernel": kernel, "dilation": dilation, "padding": tuple(sides)}
    fields["strides"] = rng.choice([(1, 1), (1, 1), (2, 1), (1, 2), (3, 3)])
    return _conv(rng, rng.choice([3, _channels(rng, lanes)]), _channels(rng, lanes), **fields)


def whole_groups(rng, lanes):
    groups, (inputs, outputs) = rng.randint(2, 5), _pair(rng, lanes, 2 * lanes, 3 * lanes)
    fields = {"kernel": (3, 3), "strides": rng.choice([(1, 1), (1, 1), (2, 2)]), "dilation": (1, 1)}
    return _conv(rng, groups * inputs, groups * outputs, groups=groups, **fields)


def stem(rng, lanes, taps=4):
    """A first layer whose stride leaves it so many taps in each phase."""
    strides = _pair(rng, 2, 2, 3, 4)
    kernel = tuple(taps * step - rng.randrange(step) for step in strides)
    shape = (rng.randint(1, 2), rng.randint(1, 3), rng.randint(12, 45), rng.randint(12, 70))
    fields = {"shape": shape, "kernel": kernel, "strides": strides, "dilation": (1, 1)}
    return _conv(rng, shape[1], _channels(rng, lanes), **fields)


def short_stem(rng, lanes):
    return stem(rng, lanes, 3)


def depthwise(rng, lanes):
    channels = _channels(rng, lanes)
    return _conv(rng, channels, channels, groups=channels)


def grouped(rng, lanes, **fields):
    groups, inputs = rng.randint(2, 5), rng.choice([1, 3, 4, lanes])
    outputs = rng.choice([2, 3, lanes, 3 * lanes])
    return _conv(rng, groups * inputs, groups * outputs, groups=groups, **fields)


def ragged_groups(rng, lanes):
    """Groups that end within a vector: below, above and several times its width."""
    outputs = rng.choice([1, lanes // 2, lanes - 1, lanes + 1, lanes * 3 // 2, lanes * 7 // 2])
    groups, inputs = rng.randint(2, 7), rng.choice([outputs + 1, max(outputs, 2), 2 * lanes])
    one_tap = {"kernel": (1, 1), "strides": _pair(rng, 1, 1, 1, 2), "padding": (0, 0, 0, 0)}
    fields = rng.choice([{}, one_tap])
    return _conv(rng, groups * inputs, groups * outputs, groups=groups, **fields)


def _crop(rng):
    return (*_pair(rng, 0, 1, 2), *_pair(rng, -1, 0, 1, 2))


def transposed(rng, lanes):
    fields = {"transposed": True, "padding": _crop(rng), "dilation": (1, 1)}
    return _conv(rng, _channels(rng, lanes), _channels(rng, lanes), **fields)


def transposed_grouped(rng, lanes):
    return grouped(rng, lanes, transposed=True, padding=_crop(rng))


def dense(rng, lanes):
    shape = (*rng.choice([(), (1,), (7,), (2, 13), (48,)]), rng.randint(1, 70))
    return Dense(shape, _channels(rng, lanes) * rng.choice([1, 5]), True, rng.choice(EPILOGUES))


def _shape(rng):
    return tuple(rng.choice([1, 2, 3, 7, 17, 33]) for _ in range(rng.randint(1, 4)))


def relu(rng, lanes):
    return Relu(_shape(rng))


def softmax(rng, lanes):
    shape = _shape(rng)
    return Softmax(shape, rng.randrange(len(shape)), log=rng.random() < 0.4)


def softmax_rows(rng, lanes):
    length = rng.choice([lanes, lanes + 1, 3 * lanes - 1, 1000, 9001])
    return Softmax((rng.randint(1, 9), length), 1, log=rng.random() < 0.4)


def pool(rng, lanes):
    while True:
        kernel, strides = _pair(rng, 1, 2, 3, 5), _pair(rng, 1, 2, 3)
        dilation = _pair(rng, 1, 1, 1, 2)
        padding = tuple(rng.randrange(kernel[side % 2]) for side in range(4))
        shape = (rng.randint(1, 2), _channels(rng, lanes), rng.randint(2, 15), rng.randint(2, 21))
        out_size = []
        for axis in (0, 1):
            room = shape[2 + axis] + padding[axis] + padding[2 + axis]
            room -= (kernel[axis] - 1) * dilation[axis] + 1
            last = -(-room // strides[axis]) if rng.random() < 0.5 else room // strides[axis]
            inside = room >= 0 and last * strides[axis] < shape[2 + axis] + padding[axis]
            out_size.append(last + 1 if inside else 0)
        if min(out_size) > 0:
            kind = rng.choice(["max", "avg"])
            counted = kind == "avg" and rng.random() < 0.5
            return Pool2D(shape, kind, kernel, tuple(out_size), strides, padding, dilation, counted)


def large_pool(rng, lanes):
    size = rng.randint(3, 30), rng.randint(4, 30)
    shape = (rng.randint(1, 3), _channels(rng, lanes), *size)
    return Pool2D(shape, rng.choice(["max", "avg"]), size, (1, 1))


def resize(rng, lanes):
    shape = (rng.randint(1, 2), _channels(rng, lanes), rng.randint(2, 12), rng.randint(2, 21))
    scales = (1.0, rng.choice([1.0, 1.0, 1.0, 1.5]), *_pair(rng, 0.6, 1.0, 1.7, 2.0, 2.0, 4.0))
    out_shape = tuple(int(size * scale) for size, scale in zip(shape, scales, strict=True))
    mode = rng.choice(["nearest", "linear", "linear", "cubic"])
    coordinates = rng.choice(["half_pixel", "asymmetric", "align_corners"])
    return Resize(shape, out_shape, scales, mode, coordinates)


def _chaining(lanes):
    return tvm_ext.target(replace(PRESETS["avx2"], lanes=lanes, cores=3))


def _chain(rng, lanes, expands, projects):
    """The strategy declines chains that would not pay, so this draws until one does."""
    inner = [steps for steps in EPILOGUES if Step("residual") not in steps]
    target = _chaining(lanes)
    while True:
        wide = _channels(rng, lanes)
        last = {} if not projects else {"epilogue": rng.choice(inner)}
        links = [_conv(rng, wide, wide, groups=wide, **last)]
        if expands:
            shape = (links[0].shape[0], _channels(rng, lanes), *links[0].shape[2:])
            links.insert(0, Conv2D(shape, wide, (1, 1), epilogue=rng.choice(inner)))
        if projects:
            shape, steps = links[-1].out_shape, rng.choice(EPILOGUES)
            links.append(Conv2D(shape, _channels(rng, lanes), (1, 1), epilogue=steps))
        if registry.implementations(Chain(tuple(links)), target):
            return Chain(tuple(links))


def expand_depthwise(rng, lanes):
    return _chain(rng, lanes, expands=True, projects=False)


def depthwise_project(rng, lanes):
    return _chain(rng, lanes, expands=False, projects=True)


def inverted_residual(rng, lanes):
    return _chain(rng, lanes, expands=True, projects=True)


def matmul(rng, lanes):
    rows, columns = (rng.choice([1, 2, 5, 13, 3 * lanes, 50]) for _ in range(2))
    depth = rng.choice([1, 3, lanes, 37])
    steps = rng.choice([(), (Step("residual"), Step("relu")), (Step("gelu"),)])
    return Matmul((rng.randint(1, 3), rows, columns), depth, scale=0.5, epilogue=steps)


def transposed_matmul(rng, lanes):
    plain = replace(matmul(rng, lanes), depth=rng.choice([lanes, 3 * lanes + 1]))
    right = View.plain(plain.shape[0], plain.shape[2], plain.depth)
    return replace(plain, right_view=right._replace(row=1, column=plain.depth))


def attention(rng, lanes):
    queries, keys = rng.choice([lanes, lanes + 1, 41]), rng.choice([1, 7, 50, 301])
    depth, value_depth = _pair(rng, 1, 5, 16, 19)
    mask, zeroed = rng.choice(["", "add", "keep", "hide"]), rng.choice(["empty", "nan", "given"])
    options = (depth**-0.5, mask, -1e4, rng.choice([None, 0, 9]), rng.choice(["", zeroed]))
    return Attention(rng.randint(1, 3), queries, keys, depth, value_depth, *options)


def norm(rng, lanes):
    shape = (rng.randint(1, 9), rng.choice([2, lanes - 1, lanes, 17 * lanes + 3, 9001]))
    fields = {"centred": rng.random() < 0.7, "epilogue": rng.choice(EPILOGUES)}
    return Norm(shape, summed=rng.random() < 0.5, **fields)


def channel_norm(rng, lanes):
    shape = (rng.randint(1, 2), _channels(rng, lanes), rng.randint(1, 5), rng.randint(1, 7))
    return Norm(shape, channels=True, epilogue=rng.choice(EPILOGUES), summed=rng.random() < 0.5)


def gated(rng, lanes):
    return GatedConv2D(**vars(rng.choice([pointwise, strided_pointwise])(rng, lanes)))


def recurrent(rng, lanes):
    sizes = rng.randint(1, 6), rng.choice([1, 2, 7]), _channels(rng, lanes)
    return Recurrent(
        *sizes, rng.choice(["lstm", "lstm", "gru", "tanh", "relu"]), rng.random() < 0.5
    )


SEQUENCES = [matmul, transposed_matmul, attention, norm, channel_norm, recurrent, gated]
CHAINS = [expand_depthwise, depthwise_project, inverted_residual]
KINDS = [
    *(general, first_layer, pointwise, three_by_three, five_by_five, depthwise, grouped),
    *(transposed, transposed_grouped, dense, relu, softmax, softmax_rows, pool, resize),
]
CPU_KINDS = [*KINDS, strided_pointwise, deep, *CHAINS, ragged_groups]
CPU_KINDS += [
    lopsided,
    halving,
    stem,
    short_stem,
    whole_groups,
    dilated,
    mostly_border,
    plain_product,
]


def draw(kind, lanes, seed):
    return kind(random.Random(f"{kind.__name__} {lanes} {seed}"), lanes)


def with_more_steps(lanes, kinds):
    """A workload of each kind that has an epilogue, with one of `MORE_EPILOGUES` in turn."""
    endings = itertools.cycle(MORE_EPILOGUES)
    for workload in (draw(kind, lanes, 0) for kind in kinds):
        if hasattr(workload, "epilogue"):
            yield replace(workload, epilogue=next(endings))
        elif isinstance(workload, Chain):
            *rest, last = workload.links
            yield Chain((*rest, replace(last, epilogue=next(endings))))


def variants(workload, target):
    """Each implementation that applies, with each layout in which its input may arrive."""
    if isinstance(workload, Chain) and workload.dtype == "float32":
        # The template must be right on every CPU, whether or not it pays there.
        target = _chaining(targets.hardware(target).lanes)
    for implementation in registry.implementations(workload, target):
        yield implementation, "NCHW"
        if implementation.layout == "any" and len(workload.shape) == 4:
            yield implementation, "NCHWc"
