"""Rates the main loop of each NEON convolution with llvm-mca, which models no cache.

Its in-order models lack the cost of a 128-bit load, so those cores are also rated by their rules.
"""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tvm

import tvm_ext
from tvm_ext import targets
from tvm_ext.codegen import objects
from tvm_ext.kernels import lowering, registry
from tvm_ext.kernels.config import Config
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.support.tables import aligned
from tvm_ext.workloads import Conv2D, Step, reference

#: 128-bit fmla instructions in one cycle, at best, in LLVM's models. A real A55 issues one.
MCA_PEAKS = {"cortex-a72": 1, "neoverse-n1": 2, "cortex-a53": 1, "cortex-a55": 2}
IN_ORDER = ("cortex-a53", "cortex-a55")
SAME = (1, 1, 1, 1)
DEPTHWISE = Conv2D((1, 128, 56, 56), 128, (3, 3), padding=SAME, groups=128)
LAYERS = {
    "pointwise": Conv2D((1, 128, 28, 28), 128, (1, 1)),
    "direct": Conv2D((1, 128, 28, 28), 256, (3, 3), (2, 2), SAME),
    "winograd": Conv2D((1, 128, 28, 28), 128, (3, 3), padding=SAME),
    "first layer": Conv2D((1, 3, 224, 224), 64, (7, 7), (2, 2), (3, 3, 3, 3)),
    "transposed": Conv2D((1, 64, 28, 28), 32, (4, 4), (2, 2), SAME, transposed=True),
    "depthwise": DEPTHWISE,
    "depthwise, ReLU6": replace(DEPTHWISE, epilogue=(Step("bias"), Step("clip", (0.0, 6.0)))),
    "grouped": Conv2D((1, 128, 28, 28), 128, (3, 3), padding=SAME, groups=8),
}


@dataclass(frozen=True)
class Rating:
    """A main loop: its fmla instructions, those that index a lane, and its share of the peak."""

    instructions: int
    fmla: int
    by_lane: int
    spills: int
    by_mca: float
    by_rules: float | None


def assembly(conv: Conv2D, cpu: str) -> str:
    """The code that `conv` gets by default. Only the layer of that name may take Winograd."""
    target = tvm_ext.target(cpu, winograd=conv == LAYERS["winograd"])
    implementation = registry.implementations(conv, target)[0]
    kernel = Kernel(implementation, conv, Config(targets.hardware(target)))
    definition = kernel.define(kernel.numpy_arguments(reference.inputs(conv)))
    func = lowering.lower(definition.scheduled(), definition.shapes)
    func = func.with_attr("global_symbol", "main")
    return tvm.tirx.build(func, target, objects.PIPELINE).inspect_source("asm")


def _products(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if line.startswith(("fmla", "fmul"))]


def main_loop(code: str, whole_tile: bool) -> list[str]:
    """An iteration of the innermost loop that has the highest share of fmla.

    For a `whole_tile`, one of the loop around it, in which it runs for three rows of taps.
    """
    labels: dict[str, int] = {}
    lines: list[str] = []
    for line in (each.split("//")[0].strip() for each in code.splitlines()):
        if line.startswith((".LBB", ".Ltmp")):
            labels[line.rstrip(":")] = len(lines)
        elif line and not line.startswith("."):
            lines.append(" ".join(line.split()))
    goals = {at: labels[x] for at, line in enumerate(lines) if (x := line.split()[-1]) in labels}
    loops = [(goal, at + 1) for at, goal in goals.items() if goal <= at]

    def within(outer: tuple[int, int]) -> list[tuple[int, int]]:
        return [x for x in loops if x != outer and outer[0] <= x[0] and x[1] <= outer[1]]

    alike = [each for each in loops if len(within(each)) == whole_tile]
    start, end = max(alike, key=lambda x: len(_products(lines[slice(*x)])) / (x[1] - x[0]))
    run, at, repeats = [], start, 2
    while at < end:
        run.append(lines[at])
        goes_back = repeats and goals.get(at, end) < at < end - 1
        repeats -= bool(goes_back)
        at = goals[at] if goes_back or (lines[at].startswith("b ") and at < goals[at]) else at + 1
    return run


def cycles_by_mca(loop: Sequence[str], cpu: str) -> float:
    command = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=200"]
    report = subprocess.run(
        command, input="\n".join(loop), capture_output=True, text=True, check=True
    ).stdout
    return int(re.findall(r"Total Cycles:\s*(\d+)", report)[0]) / 200


def cycles_in_order(loop: Sequence[str], cpu: str) -> float:
    """By the rules of issue that ncnn's developer guide gives for an A53 and an A55.

    Two instructions issue in a cycle, and one of them may access memory. Moving 128 bits takes two
    cycles with nothing beside it. A result takes three cycles, or four from the vector unit.
    """
    clock, issued, ready = 0, list[str](), dict[str, int]()
    apart = [{"vector"}, {"memory"}, {"half"}, {"insert"}, {"half", "memory"}]
    apart += [{"vector", "half"}, {"vector", "insert"}] * (cpu == "cortex-a53")
    for line in [*loop] * 20:
        names = [
            f"{'x' if k in 'xw' else 'v'}{n}" for k, n in re.findall(r"\b([xwvqds])(\d+)", line)
        ]
        vectors, is_access = [x for x in names if x[0] == "v"], line.startswith(("ld", "st"))
        written = re.findall(r"\b[xwvqds]\d+", line.partition("[")[0]) if line[:2] == "ld" else [0]
        kind = "memory" if is_access else "vector" if vectors else "integer"
        if re.match(r"ldu?r [ds]|mov v\d+\.d", line):
            kind = "half" if is_access else "insert"
        reads = names[len(written) * (not line.startswith(("st", "fmla", "mov v"))) :]
        earliest = max([clock, *(ready.get(each, 0) for each in reads)])
        if kind == "memory" and vectors:
            clock, issued = max(earliest, clock + bool(issued)) + 2 * len(vectors), []
        elif earliest > clock or len(issued) == 2 or (issued and {kind, *issued} in apart):
            clock, issued = max(earliest, clock + 1), [kind]
        else:
            issued.append(kind)
        if not line.startswith("st"):
            wait = {"vector": 4, "integer": 1}.get(kind, 3) - (kind == "memory" and bool(vectors))
            ready |= dict.fromkeys(names[: len(written)], clock + wait)
    return clock / 20


def rate(conv: Conv2D, cpu: str) -> Rating:
    """A depthwise layer has no long reduction to hide its ends, so its whole tile is rated."""
    loop = main_loop(assembly(conv, cpu), whole_tile=conv.groups == conv.in_channels)
    products, cycles = _products(loop), cycles_by_mca(loop, cpu)
    # x29 is the frame pointer, unless the loop uses it like any other register.
    frame = "sp" if any(re.match(r"(add|ldr) x29,", line) for line in loop) else "sp|x29"
    return Rating(
        instructions=len(loop),
        fmla=len(products),
        by_lane=sum(line.endswith("]") for line in products),
        spills=sum(bool(re.search(rf"\b[qds]\d+, \[({frame})\b", line)) for line in loop),
        by_mca=len(products) / cycles / MCA_PEAKS[cpu],
        by_rules=len(products) / cycles_in_order(loop, cpu) if cpu in IN_ORDER else None,
    )


def main() -> None:
    """Print a row for each layer and CPU."""
    rows = [("", "CPU", "instructions", "fmla", "by lane", "spills", "llvm-mca", "rules of issue")]
    for name, conv in LAYERS.items():
        for cpu in MCA_PEAKS:
            *counts, by_mca, by_rules = vars(rate(conv, cpu)).values()
            shares = f"{by_mca:.0%}", f"{by_rules:.0%}" if by_rules else ""
            rows.append((name, cpu, *map(str, counts), *shares))
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    main()
