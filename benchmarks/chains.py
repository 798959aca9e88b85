"""Seconds to compile runs of 10, 100 and 1,000 mixed elementwise operators."""

import sys
import time
from pathlib import Path

import tvm_ext

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import chains

tvm_ext.compile(chains.mixed(3))  # Imports the frontend.
for quantized in (False, True):
    for length in (10, 100, 1000):
        model, start = chains.mixed(length, quantized=quantized), time.perf_counter()
        tvm_ext.compile(model)
        seconds = time.perf_counter() - start
        kind = "quantized" if quantized else "float32"
        print(
            f"{kind:9} {length:5}  {seconds:6.1f} s  {seconds / length * 1e3:4.0f} ms each",
            flush=True,
        )
