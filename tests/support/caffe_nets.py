"""Small Caffe nets, written as their two files, and seeded random ones over every kind of layer."""

import math
import random
import struct

import numpy as np


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    if isinstance(content, int):
        return _varint(number << 3) + _varint(content)
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _blob(array, old):
    data = _field(5, struct.pack(f"<{array.size}f", *array.ravel()))
    if old and array.ndim <= 4:
        sizes = (1,) * (4 - array.ndim) + array.shape
        return b"".join(_field(at, size) for at, size in enumerate(sizes, 1)) + data
    return _field(7, _field(1, b"".join(map(_varint, array.shape)))) + data


class Net:
    """With `old`, in the syntax of `layers`."""

    def __init__(self, header="", old=False, seed=0):
        self.text, self.old, self.stored = header + "\n", old, b""
        self.values, self.count = np.random.default_rng(seed), 0

    def weight(self, *shape):
        return np.float32(self.values.standard_normal(shape) / math.prod(shape[1:]) ** 0.5)

    def add(self, kind, bottoms, fields="", *weights, tops=1):
        """Returns the name of its top, or a list of several. `tops` may also name them."""
        name, self.count = f"{kind.lower()}{self.count}", self.count + 1
        if isinstance(tops, int):
            tops = [name] if tops == 1 else [f"{name}_{at}" for at in range(tops)]
        bottoms = [bottoms] if isinstance(bottoms, str) else bottoms
        ends = [f'bottom: "{x}"' for x in bottoms] + [f'top: "{x}"' for x in tops]
        typed = OLD_TYPES[kind][0] if self.old else f'"{kind}"'
        lines = "\n  ".join([f'name: "{name}"', f"type: {typed}", *ends, fields])
        self.text += f"layer{'s' * self.old} {{\n  {lines}\n}}\n"
        blobs = b"".join(_field(6 if self.old else 7, _blob(x, self.old)) for x in weights)
        if self.old:
            self.stored += _field(
                2, _field(4, name.encode()) + _field(5, OLD_TYPES[kind][1]) + blobs
            )
        else:
            self.stored += _field(100, _field(1, name.encode()) + _field(2, kind.encode()) + blobs)
        return tops[0] if len(tops) == 1 else tops

    def save(self, folder, name="net"):
        (folder / f"{name}.prototxt").write_text(self.text)
        (folder / f"{name}.caffemodel").write_bytes(self.stored)
        return folder / f"{name}.caffemodel"


OLD_TYPES = {
    **{"Concat": ("CONCAT", 3), "Convolution": ("CONVOLUTION", 4), "Dropout": ("DROPOUT", 6)},
    **{"Deconvolution": ("DECONVOLUTION", 39), "Eltwise": ("ELTWISE", 25), "LRN": ("LRN", 15)},
    **{"Flatten": ("FLATTEN", 8), "InnerProduct": ("INNER_PRODUCT", 14), "ReLU": ("RELU", 18)},
    **{"Pooling": ("POOLING", 17), "Power": ("POWER", 26), "Sigmoid": ("SIGMOID", 19)},
    **{"Softmax": ("SOFTMAX", 20), "Split": ("SPLIT", 22), "Slice": ("SLICE", 33)},
    "TanH": ("TANH", 23),
}


class Random(Net):
    """Each kind of layer once, in a random order. `x` is the latest blob, and `shape` its shape."""

    def __init__(self, seed, for_opencv=False):
        self.for_opencv = for_opencv
        self.rng = rng = random.Random(seed)
        self.x, self.shape = (
            "data",
            (rng.randint(1, 2), 6, rng.randint(13, 20), rng.randint(13, 20)),
        )
        self.input_shape, old = self.shape, seed % 3 == 0
        dims = " ".join(f"dim: {size}" for size in self.shape)
        header = f'input: "data" input_shape {{ {dims} }}' if seed % 3 == 1 else ""
        super().__init__(
            f'input: "data" {dims.replace("dim", "input_dim")}' if old else header, old, seed
        )
        if seed % 3 == 2:
            self.add("Input", [], f"input_param {{ shape {{ {dims} }} }}", tops=["data"])
        self.convolution()
        steps = [self.convolution, self.deconvolution, self.pooling, self.pooling, self.lrn]
        steps += [self.relu, self.power, self.eltwise, self.slice_and_concat, self.curves]
        steps += [] if old else [self.batch_norm, self.scale_and_bias, self.crop, self.reshapes]
        for step in rng.sample(steps, len(steps)):
            step()
        self.head()

    def next(self, kind, fields="", *weights, in_place=False):
        tops = [self.x] if in_place and self.rng.random() < 0.5 else 1
        self.x = self.add(kind, self.x, fields, *weights, tops=tops)

    def _convolve(self, kind, sizes):
        rng, (batch, channels, *image) = self.rng, self.shape
        kernel = [rng.randint(1, min(3, size)) for size in image]
        groups = rng.choice([1, 2]) if kind == "Convolution" else 1
        outputs, bias, stride = rng.choice([4, 6, 10]), rng.random() < 0.7, rng.choice([1, 1, 2])
        pad = rng.randrange(min(kernel))
        fields = f"num_output: {outputs} kernel_h: {kernel[0]} kernel_w: {kernel[1]} pad: {pad} "
        fields += f"stride: {stride} group: {groups} bias_term: {str(bias).lower()} "
        fields += 'weight_filler { type: "xavier" }'
        first, second = (outputs, channels) if kind == "Convolution" else (channels, outputs)
        weights = [self.weight(first, second // groups, *kernel), *[self.weight(outputs)] * bias]
        self.next(kind, f"convolution_param {{ {fields} }}", *weights)
        self.shape = (
            batch,
            outputs,
            *(sizes(n, k, stride, pad) for n, k in zip(image, kernel, strict=True)),
        )

    def convolution(self):
        self._convolve("Convolution", lambda n, k, stride, pad: (n + 2 * pad - k) // stride + 1)

    def deconvolution(self):
        self._convolve("Deconvolution", lambda n, k, stride, pad: (n - 1) * stride + k - 2 * pad)

    def pooling(self):
        rng, kernel = self.rng, min(self.rng.choice([2, 3]), *self.shape[2:])
        stride, pad, sizes = rng.randint(1, min(kernel, 2)), rng.randrange(min(kernel, 2)), []
        fields = f"pool: {rng.choice(['MAX', 'AVE'])} kernel_size: {kernel} stride: {stride}"
        self.next("Pooling", f"pooling_param {{ {fields} pad: {pad} }}")
        for size in self.shape[2:]:
            count = math.ceil((size + 2 * pad - kernel) / stride) + 1
            sizes.append(count - (pad > 0 and (count - 1) * stride >= size + pad))
        self.shape = (*self.shape[:2], *sizes)

    def lrn(self):
        region = self.rng.choice(["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
        self.next(
            "LRN", f"lrn_param {{ local_size: 3 alpha: 0.4 beta: 0.6 norm_region: {region} }}"
        )

    def relu(self):
        slope = self.rng.choice(["", "relu_param { negative_slope: 0.2 }"])
        self.next("ReLU", slope, in_place=True)
        self.next("Dropout", "dropout_param { dropout_ratio: 0.3 }", in_place=True)
        if not self.old:
            self.next("PReLU", "", self.weight(self.shape[1]), in_place=True)

    def power(self):
        power = self.rng.choice([1, 2])
        self.next("Power", f"power_param {{ power: {power} scale: -0.5 shift: 0.25 }}")

    def curves(self):
        self.next("TanH", in_place=True)
        if not self.old:
            self.next("ELU", in_place=True)

    def eltwise(self):
        one, other = self.add("Split", self.x, tops=2)
        fields = self.rng.choice(["operation: PROD", "operation: MAX", "coeff: 1 coeff: -0.5", ""])
        self.x = self.add(
            "Eltwise", [one, self.add("Sigmoid", other)], f"eltwise_param {{ {fields} }}"
        )

    def slice_and_concat(self):
        fields = self.rng.choice(["", "slice_param { slice_point: 1 }"])
        self.x = self.add("Concat", self.add("Slice", self.x, fields, tops=2)[::-1])

    def batch_norm(self):
        mean, variance = self.weight(self.shape[1]), abs(self.weight(self.shape[1])) + 2
        self.next("BatchNorm", "", mean, variance, np.float32([2.5]), in_place=True)

    def scale_and_bias(self):
        weights = [self.weight(self.shape[1]) + 2 for _ in range(3)]
        self.next("Scale", "scale_param { bias_term: true }", *weights[:2], in_place=True)
        if self.for_opencv:  # It has no Bias layer.
            self.next("Scale", "scale_param { bias_term: true }", weights[2] * 0 + 1, weights[2])
        else:
            self.next("Bias", "", weights[2])

    def crop(self):
        if min(self.shape[2:]) > 3:
            like = self.add("Pooling", self.x, "pooling_param { kernel_size: 3 }")
            self.x = self.add("Crop", [self.x, like], "crop_param { offset: 2 offset: 1 }")
            self.shape = (*self.shape[:2], self.shape[2] - 2, self.shape[3] - 2)

    def reshapes(self):
        self.next("Permute", "permute_param { order: 0 order: 1 order: 3 order: 2 }")
        self.next(
            "Reshape",
            f"reshape_param {{ axis: 1 shape {{ dim: 0 dim: -1 dim: {self.shape[3]} }} }}",
        )

    def head(self):
        """Three outputs."""
        image, depth = self.x, math.prod(self.shape[1:])
        self.outputs = [
            self.add("Softmax", image),
            self.add("Pooling", image, "pooling_param { pool: AVE global_pooling: true }"),
        ]
        self.next("Flatten")
        self.next(
            "InnerProduct",
            "inner_product_param { num_output: 7 }",
            self.weight(7, depth),
            self.weight(7),
        )
        self.outputs.append(self.x)
