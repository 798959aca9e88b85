"""Has ARMv7 kernels multiply and add in one instruction, by a lane where they can.

TVM allows LLVM to fuse products, and LLVM then never selects `vmla`, which rounds twice. It takes
`vmul` and `vadd`, or `vfma`, which cannot index a lane. Either spills the tile that `vmla` fits.
"""

import re

_VECTOR = "<4 x float>"
_VALUE = r"(%[-\w.$]+)"
_FUNCTION = re.compile(r"^define .*?^}", re.M | re.S)
_PRODUCT = re.compile(
    rf"(?:tail )?call {_VECTOR} @llvm\.fmuladd\.v4f32"
    rf"\({_VECTOR} {_VALUE}, {_VECTOR} {_VALUE}, {_VECTOR} {_VALUE}\)"
)
_SPREAD = re.compile(
    rf"{_VALUE} = shufflevector {_VECTOR} {_VALUE}, {_VECTOR} \w+, <4 x i32> "
    r"(?:zeroinitializer|<i32 ([0-3]), i32 \3, i32 \3, i32 \3>)"
)
_INSERTED = re.compile(rf"{_VALUE} = insertelement ")


def selected(text: str) -> str:
    """LLVM IR with each multiply-add of three vectors as inline assembly."""
    return _FUNCTION.sub(lambda function: _in_function(function[0]), text)


def _in_function(text: str) -> str:
    # A scalar from memory is better spread by its load.
    scalars = set(_INSERTED.findall(text))
    spreads = (each for each in _SPREAD.findall(text) if each[1] not in scalars)
    lanes = {name: (source, int(lane or 0)) for name, source, lane in spreads}

    def instruction(product: re.Match[str]) -> str:
        *factors, total = product.groups()
        whole, other = sorted(factors, key=lanes.__contains__)
        operand, registers = "${3:q}", "w"
        if other in lanes:
            # Only the halves of the first eight registers can be indexed.
            other, lane = lanes[other]
            operand, registers = f"${{3:{'ef'[lane // 2]}}}[{lane % 2}]", "t"
        arguments = ", ".join(f"{_VECTOR} {each}" for each in (total, whole, other))
        code = f'"vmla.f32 ${{0:q}}, ${{2:q}}, {operand}", "=w,0,w,{registers}"'
        # "sideeffect" keeps the schedule's order. LLVM's would finish one sum at a time, and spill.
        return f"call {_VECTOR} asm sideeffect {code}({arguments})"

    return _PRODUCT.sub(instruction, text)
