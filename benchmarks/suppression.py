"""Times SSD's post-processing and ONNX's NonMaxSuppression, beside LiteRT and ONNX Runtime."""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from tvm_ext.bench import local
from tvm_ext.bench.contest import Contest
from tvm_ext.support.tables import aligned

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import detectors


def onnx_file(folder: Path) -> tuple[Path, list[np.ndarray]]:
    model, inputs = detectors.onnx_nms(100, 0.998)
    onnx.save(model, folder / "nms.onnx")
    return folder / "nms.onnx", inputs


CASES = {
    "SSD, fast form": functools.partial(detectors.ssd, regular=False, floor=1e-8),
    "SSD, by class": functools.partial(detectors.ssd, regular=True, floor=1e-8),
    "NonMaxSuppression": onnx_file,
}

if __name__ == "__main__":
    rows = [("", "ms", "its own runtime's")]
    for name, write in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            path, inputs = write(Path(folder))
            np.savez(given := Path(folder, "inputs.npz"), *inputs)
            peer = "onnxruntime" if path.suffix == ".onnx" else "litert"
            outcome = local.run(Contest(str(path)), [peer], given, rounds=3)
        rows.append((name, *(f"{each.median * 1e3:.2f}" for each in outcome.entries)))
    print("\n".join(aligned(rows)))
