"""Times Keras's MobileNetV2 and EfficientNetB0, untuned, beside TensorFlow with and without XLA.

    python benchmarks/keras_models.py prepare FOLDER    # saves, checks and compiles
    python benchmarks/keras_models.py time FOLDER

It needs the `tensorflow` extra.
"""

import functools
import os
import statistics
import sys
from pathlib import Path

import numpy as np
import staged
import turns

import tvm_ext
from tvm_ext.support.tables import aligned

SHAPE = (1, 224, 224, 3)
CONTESTANTS = ("tvm_ext", "XLA", "TensorFlow")


def images(count: int) -> np.ndarray:
    return np.random.default_rng(0).random((count, *SHAPE[1:]), "float32") * 255


def prepare(path: Path) -> None:
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, path.stem)(weights=None)
    # With their initial statistics, the activations fade until they are denormal.
    for layer in model.layers:
        layer.momentum = 0
    model(images(4), training=True)
    model.save(path)
    if not (report := tvm_ext.check(path, inputs=images(1))).ok:
        sys.exit(str(report))
    tvm_ext.compile(path).save(path.with_suffix(".so"))
    print(path.name, "agrees", flush=True)


def contestant(name: str, path: Path, threads: int) -> turns.Ready:
    x = images(1)
    if name == "tvm_ext":
        return turns.Ready(functools.partial(tvm_ext.load(path.with_suffix(".so")).run, x))
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(threads)
    model = keras.saving.load_model(path)
    call = tf.function(lambda given: model(given, training=False), jit_compile=name == "XLA")
    turns.check(name, call(x).numpy(), tvm_ext.load(path.with_suffix(".so")).run(x)[0], 5e-4)
    return turns.Ready(lambda: call(x).numpy())


def main() -> None:
    args, rows = staged.arguments(__doc__), [("", "ms", *CONTESTANTS[1:])]
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for name in ("MobileNetV2", "EfficientNetB0"):
        path = args.folder / f"{name}.keras"
        if not any(part in name for part in args.only):
            continue
        if args.action == "prepare":
            prepare(path)
            continue
        entries = {it: functools.partial(contestant, it, path, args.threads) for it in CONTESTANTS}
        with turns.field(entries) as field:
            ours, *others = field.rounds(CONTESTANTS, args.rounds).values()
        speeds = (f"{statistics.median(np.divide(each, ours)):.2f}" for each in others)
        rows.append((name, f"{statistics.median(ours) * 1e3:.2f}", *speeds))
    print("\n".join(aligned(rows)) if rows[1:] else "Ready.")


if __name__ == "__main__":
    main()
