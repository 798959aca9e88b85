"""Rates the main loop of each NEON convolution with llvm-mca, which models no cache."""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tvm

import tvm_ext
from tvm_ext import targets
from tvm_ext.kernels import lowering, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.support.tables import aligned
from tvm_ext.workloads import Conv2D

#: 128-bit fmla instructions in one cycle, at best.
PEAKS = {"cortex-a72": 1, "neoverse-n1": 2}
SAME = (1, 1, 1, 1)
LAYERS = {
    "pointwise": Conv2D((1, 128, 28, 28), 128, (1, 1)),
    "direct": Conv2D((1, 128, 28, 28), 256, (3, 3), (2, 2), SAME),
    "winograd": Conv2D((1, 128, 28, 28), 128, (3, 3), padding=SAME),
    "first layer": Conv2D((1, 3, 224, 224), 64, (7, 7), (2, 2), (3, 3, 3, 3)),
    "transposed": Conv2D((1, 64, 28, 28), 32, (4, 4), (2, 2), SAME, transposed=True),
    "depthwise": Conv2D((1, 128, 28, 28), 128, (3, 3), padding=SAME, groups=128),
    "grouped": Conv2D((1, 128, 28, 28), 128, (3, 3), padding=SAME, groups=8),
}


@dataclass(frozen=True)
class Rating:
    """A main loop: its fmla instructions, those that index a lane, and its share of the peak."""

    instructions: int
    fmla: int
    by_lane: int
    spills: int
    of_peak: float


def assembly(conv: Conv2D, cpu: str) -> str:
    """The code of the implementation that `conv` gets by default."""
    target = tvm_ext.target(cpu)
    implementation = registry.implementations(conv, target)[0]
    kernel = Kernel(implementation, conv, Config(targets.hardware(target)))
    plain = [np.zeros(shape, "float32") for shape in (conv.shape, conv.weight_shape)]
    definition = kernel.define(kernel.numpy_arguments(plain))
    func = lowering.lower(definition.scheduled(), definition.shapes)
    return tvm.tirx.build(func.with_attr("global_symbol", "main"), target).inspect_source("asm")


def innermost_loops(code: str) -> Iterator[list[str]]:
    """The instructions from a label to a branch back to it, where no other loop lies between."""
    starts: dict[str, int] = {}
    instructions: list[str] = []
    for line in (each.split("//")[0].strip() for each in code.splitlines()):
        if line.startswith(".LBB"):
            starts[line.rstrip(":")] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(line)
            if (label := line.split()[-1]) in starts:
                yield instructions[starts[label] :]
                starts.clear()


def rate(conv: Conv2D, cpu: str) -> Rating:
    """The rating of the loop that has the highest share of fmla."""

    def fmla(loop: list[str]) -> list[str]:
        return [line for line in loop if line.startswith("fmla")]

    loop = max(innermost_loops(assembly(conv, cpu)), key=lambda each: len(fmla(each)) / len(each))
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=200"]
    report = subprocess.run(
        command, input="\n".join(loop), capture_output=True, text=True, check=True
    ).stdout
    cycles = int(re.findall(r"Total Cycles:\s*(\d+)", report)[0]) / 200
    # x29 is the frame pointer, unless the loop moves it like any other register.
    frame = "sp" if any(re.match(r"add\s+x29,", line) for line in loop) else "sp|x29"
    return Rating(
        instructions=len(loop),
        fmla=len(fmla(loop)),
        by_lane=sum(line.endswith("]") for line in fmla(loop)),
        spills=sum(bool(re.search(rf"\b[qds]\d+, \[({frame})\b", line)) for line in loop),
        of_peak=len(fmla(loop)) / cycles / PEAKS[cpu],
    )


def main() -> None:
    """Print a row for each layer and CPU."""
    rows = [("", "CPU", "instructions", "fmla", "by lane", "spills", "of peak")]
    for name, conv in LAYERS.items():
        for cpu in PEAKS:
            *counts, share = vars(rate(conv, cpu)).values()
            rows.append((name, cpu, *map(str, counts), f"{share:.0%}"))
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
