"""The main loops of the integer kernels keep their sums in NEON's registers."""

import re
import runpy
from pathlib import Path

import pytest
from support.quantized import Case

import tvm_ext
from tvm_ext.kernels import registry
from tvm_ext.workloads import Conv2D
from tvm_ext.workloads.quantized_products import QConv2D

LOOPS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "arm" / "loops.py"))
LAYERS = {name: LOOPS["LAYERS"][name] for name in ("pointwise", "direct", "winograd", "depthwise")}
LAYERS["shallow"] = Conv2D((1, 16, 112, 112), 96, (1, 1))
LAYERS["first layer"] = Conv2D((1, 3, 224, 224), 32, (3, 3), (2, 2), (0, 0, 1, 1))


def innermost_loops(code):
    """The instructions from a label to a branch back to it, where no other loop lies between."""
    starts, instructions = {}, []
    for line in (each.split("//")[0].strip() for each in code.splitlines()):
        if line.startswith(".LBB"):
            starts[line.rstrip(":")] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(line)
            if (label := line.split()[-1]) in starts:
                yield instructions[starts[label] :]
                starts.clear()


@pytest.mark.parametrize("cpu", ["cortex-a72", "cortex-a76", "neoverse-v1"])
@pytest.mark.parametrize("name", LAYERS)
def test_main_loops_do_not_spill(name, cpu):
    layer, target = QConv2D(LAYERS[name], 127, dtype="int8", out_dtype="int8"), tvm_ext.target(cpu)
    case = Case(registry.implementations(layer, target)[0], layer, target)
    instruction = case.kernel.cfg["plan"].val.instruction
    loops = innermost_loops(case.build().inspect_source("asm"))
    main = [
        line for loop in loops if any(it.startswith(instruction) for it in loop) for line in loop
    ]
    assert main
    assert not [line for line in main if re.search(r"\b[qds]\d+, \[(sp|x29)\b", line)]
