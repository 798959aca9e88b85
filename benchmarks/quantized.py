"""Times quantized models, untuned, beside ONNX Runtime and OpenVINO, or beside LiteRT.

    python benchmarks/quantized.py prepare FOLDER    # quantizes, compiles and checks
    python benchmarks/quantized.py time FOLDER
    python benchmarks/quantized.py compile FOLDER    # beside the float forms, with no cache

The TFLite MobileNet needs TensorFlow, MiniLM the Hugging Face hub, and the other TFLite models the
folder in TVM_EXT_TEST_MODELS. A peer that is not installed is left out.
"""

# ruff: noqa: E402

import functools
import os
import shutil
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from tvm_ext.support import tvm_import

# Otherwise every contestant's process would import PyTorch too.
tvm_import.without_torch()

import numpy as np
import quantized_models
import staged
import turns

import tvm_ext
from tvm_ext import targets
from tvm_ext.bench.contest import Contest
from tvm_ext.bench.contestants import CONTESTANTS, Job
from tvm_ext.runtime import arrays
from tvm_ext.support import workers
from tvm_ext.support.tables import aligned

TOKENS = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))
CNNS = ("resnet18", "resnet50", "mobilenetv2")


def _minilm(path: Path, file: str = "model_quantized.onnx") -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), path)


def _shared(path: Path) -> None:
    shutil.copyfile(Path(os.environ["TVM_EXT_TEST_MODELS"], path.name), path)


MAKERS: dict[str, Callable[[Path], None]] = {
    **{
        f"{name}_{bits}bit.onnx": functools.partial(
            quantized_models.qdq, name, reduce_range=bits < 8
        )
        for name in CNNS
        for bits in (8, 7)
    },
    "tiny_resnet8_int8.tflite": _shared,
    "deeplabv3_dm05_uint8.tflite": _shared,
    "mobilenetv2_int8.tflite": quantized_models.tflite_mobilenet,
    "minilm.onnx": _minilm,
}


def shapes_of(path: Path) -> dict[str, tuple[int, ...]] | None:
    return TOKENS if path.stem.startswith("minilm") else None


def apart(job: Callable[[], object]) -> object:
    if isinstance(result := workers.Worker(fresh=True).call(job), workers.Died):
        sys.exit(result.reason)
    return result


def prepare(path: Path) -> None:
    if not path.exists():
        MAKERS[path.name](path)
    if not (report := tvm_ext.check(path, shapes=shapes_of(path))).ok:
        sys.exit(str(report))
    tvm_ext.compile(path, shapes=shapes_of(path)).save(saved := path.with_suffix(".so"))
    sizes = (f"{each.stat().st_size / 1e3:.0f} KB" for each in (path, saved))
    print(path.name, "agrees;", " -> ".join(sizes), flush=True)


def _contestant(name: str, path: Path, threads: int) -> turns.Ready:
    model = tvm_ext.load(path.with_suffix(".so"))
    inputs = arrays.random_inputs(model.signature)
    if name == "tvm_ext":
        return turns.Ready(lambda: model.run(*inputs))
    job = Job(Contest(str(path), shapes_of(path)), path, model.signature, threads, path.parent)
    return turns.Ready(functools.partial(CONTESTANTS[name].load(job), inputs))


def timed(path: Path, threads: int, rounds: int) -> tuple[float, tuple[str, ...]]:
    """Our speed beside the faster peer's, and a row of the table."""
    peers = ["litert"] if path.suffix == ".tflite" else ["onnxruntime", "openvino"]
    names = ["tvm_ext", *(each for each in peers if CONTESTANTS[each].version())]
    with turns.field(
        {it: functools.partial(_contestant, it, path, threads) for it in names}
    ) as field:
        ours, *others = (times := field.rounds(names, rounds)).values()
    speed = min(statistics.median(np.divide(each, ours)) for each in others)
    cells = ", ".join(f"{name} {statistics.median(each) * 1e3:.3f}" for name, each in times.items())
    return speed, (path.stem, f"{speed:.2f}", cells)


def compile_seconds(source: str, shapes: dict[str, tuple[int, ...]] | None) -> float:
    os.environ["TVM_EXT_KERNEL_CACHE_MB"] = "0"
    warnings.simplefilter("ignore", tvm_ext.Notice)
    tvm_ext.import_model("espcn")  # Loads the modules.
    start = time.perf_counter()
    tvm_ext.compile(source, shapes=shapes)
    return time.perf_counter() - start


def float_form(path: Path) -> Path | None:
    name, twin = path.stem.partition("_")[0], path.with_name(f"float_{path.stem}.onnx")
    if name == "tiny":
        return Path(os.environ["TVM_EXT_TEST_MODELS"], "tiny_resnet8_f32.tflite")
    if name == "minilm":
        _minilm(twin := path.with_name("minilm_float.onnx"), "model.onnx")
    elif name in CNNS:
        quantized_models.folded(name, twin)
    return twin if twin.exists() else None


def main() -> None:
    args = staged.arguments(__doc__, "compile")
    paths = [args.folder / name for name in MAKERS if any(part in name for part in args.only)]
    rows, speeds = [("", "speed", "ms")], {}
    for path in paths:
        if args.action == "prepare":
            prepare(path)
        elif args.action == "time":
            speeds[path], row = timed(path, args.threads, args.rounds)
            rows.append(row)
            print(*row, file=sys.stderr, flush=True)
        elif twin := float_form(path):
            jobs = (
                functools.partial(compile_seconds, str(it), shapes_of(it)) for it in (path, twin)
            )
            ours, floats = map(apart, jobs)
            print(f"{path.stem}: {ours:.1f} s, {ours / floats:.2f} of its float form's", flush=True)
    if speeds:
        print("\n".join(aligned(rows)))
        print("extensions:", *targets.cpu(tvm_ext.target("host")).features)
        if cnns := [speed for path, speed in speeds.items() if path.stem.endswith("bit")]:
            print(f"geometric mean of the QDQ models: {statistics.geometric_mean(cnns):.2f}")


if __name__ == "__main__":
    main()
