"""Where CPUID tells of each extension that a build may need."""

from collections.abc import Collection
from typing import NamedTuple

_EAX, _EBX, _ECX, _EDX = range(4)
#: By leaf, subleaf and register: the bit of each of /proc/cpuinfo's names.
_BITS = {
    (1, 0, _ECX): {"pni": 0, "ssse3": 9, "fma": 12, "sse4_1": 19, "sse4_2": 20, "movbe": 22}
    | {"popcnt": 23, "osxsave": 27, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi1": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17}
    | {"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512_vbmi2": 6, "gfni": 8, "avx512_vnni": 11}
    | {"avx512_bitalg": 12, "avx512_vpopcntdq": 14},
    (7, 0, _EDX): {"avx512_fp16": 23},
    (7, 1, _EAX): {"avx_vnni": 4, "avx512_bf16": 5},
    (0x80000001, 0, _ECX): {"abm": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
}
_PLACES = {name: (*where, bit) for where, bits in _BITS.items() for name, bit in bits.items()}


class Needs(NamedTuple):
    #: For each leaf and subleaf, in rising order: the bits that EAX, EBX, ECX and EDX must have.
    masks: dict[tuple[int, int], list[int]]
    #: The bits of XCR0, by which the system says that it saves the wide registers.
    saved_state: int


def needs(features: Collection[str]) -> Needs:
    """What a CPU must answer to have `features`."""
    state = 0xE6 if "avx512f" in features else 0x6 if "avx" in features else 0
    masks: dict[tuple[int, int], list[int]] = {}
    for leaf, subleaf, register, bit in sorted(
        _PLACES[name] for name in (*features, *(["osxsave"] if state else []))
    ):
        masks.setdefault((leaf, subleaf), [0] * 4)[register] |= 1 << bit
    return Needs(masks, state)
