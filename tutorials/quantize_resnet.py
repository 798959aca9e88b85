"""Quantizes the pretrained ResNet-18 with ONNX Runtime, then compiles, checks and compares it.

    python tutorials/quantize_resnet.py [--output DIR]

It needs: pip install ".[bench,pretrained]" scikit-image
"""

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization
from skimage import data, transform

import tvm_ext
from tvm_ext import zoo

MEAN, SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def photo(name):
    image = (transform.resize(getattr(data, name)(), (224, 224)) - MEAN) / SPREAD
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None], "float32")


class Photos(quantization.CalibrationDataReader):
    """The quantizer runs these to find each tensor's range. Give it a few hundred of your own."""

    def __init__(self, photos):
        self.left = iter(photos)

    def get_next(self):
        return next(({"x": each} for each in self.left), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", default="5")
    parser.add_argument("--output", type=Path, default=Path())
    args = parser.parse_args()
    floats, quantized = args.output / "float32.onnx", args.output / "int8.onnx"
    photos = [photo(name) for name in ("astronaut", "chelsea", "coffee")]

    # 1. Quantize. The first step folds each batch norm into its convolution.
    onnx.save(zoo.build("resnet18:pretrained"), floats)
    quantization.quant_pre_process(floats, floats, skip_symbolic_shape=True)
    # Other runtimes want reduce_range=True on a CPU without VNNI. Our sums are exact without it.
    quantization.quantize_static(
        floats,
        quantized,
        Photos(photos),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )

    # 2. Compile, as any other model. The layers whose names begin with q run on bytes.
    models = {path: tvm_ext.compile(path) for path in (floats, quantized)}
    for name, count in Counter(each.implementation for each in models[quantized].layers).items():
        print(f"{count:3} {name}")
    for path, model in models.items():
        model.save(saved := path.with_suffix(".so"))
        classes = [int(model.run(each)[0].argmax()) for each in photos]
        print(f"{saved.name}: {saved.stat().st_size / 1e6:.1f} MB, classes {classes}")

    # 3. Check against ONNX Runtime. Rounding differences grow, so int8 has a bound of its own.
    print("agrees:", tvm_ext.check(quantized, inputs=photos[1]).ok, flush=True)

    # 4. Compare, as `tvm-ext bench int8.onnx` does in a shell.
    bench = ["bench", quantized, "--against", "onnxruntime", "--rounds", args.rounds]
    subprocess.run([sys.executable, "-m", "tvm_ext", *bench], check=True)


if __name__ == "__main__":
    main()
