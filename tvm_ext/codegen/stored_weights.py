"""The weights of a saved model. Winograd's are plain, and the library transforms them as it loads.

Its own constructor does that, so every loader gets a model that is ready, and none needs to know.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tvm_ext.codegen.call_list import CallList, Memory, Place, padded
from tvm_ext.hardware.cpus import FLOAT_BYTES
from tvm_ext.kernels.spectra import Sources, Spectra
from tvm_ext.runtime import calls

_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_DECLARATIONS = """\
typedef float floats __attribute__((vector_size(8)));
typedef double doubles __attribute__((vector_size(16)));
int posix_memalign(void**, __SIZE_TYPE__, __SIZE_TYPE__);
int madvise(void*, __SIZE_TYPE__, int);
void free(void*);
void TVMFFIErrorSetRaisedFromCStr(const char*, const char*);
static char* spectra;
__attribute__((destructor)) static void release(void) { free(spectra); spectra = 0; }"""
#: The first statement of a function that calls the kernels.
_CHECK = """\
  if (!spectra) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "there was no memory for the model's weights");
    return -1;
  }"""


@dataclass(frozen=True)
class _Text:
    """An expression in C. The compiler computes those that repeat only once."""

    text: str

    def __add__(self, other: "_Text") -> "_Text":
        return _Text(f"({self.text} + {other.text})")

    def __mul__(self, other: float) -> "_Text":
        return _Text(f"({self.text} * {other.hex()})")


class StoredWeights:
    """Only numbers are written, so nothing from the model can become code."""

    def __init__(self, listed: CallList, joined: np.ndarray, sources: Sources) -> None:
        """`joined` is the list's weights."""
        self._pieces: dict[int, np.ndarray] = {}
        #: With their offsets in the file's weights, and in the memory that they are given.
        self._spectra: list[tuple[Spectra, int, int]] = []
        self._stored_bytes = self._spectra_bytes = 0
        self._moved: dict[int, Memory] = {}
        starts = list(listed.weights)
        for start, end in zip(starts, [*starts[1:], listed.weight_bytes], strict=False):
            piece, memory = joined[start:end], Memory("weights", end - start, self._stored_bytes)
            if source := sources.get(listed.weights[start]):
                self._spectra.append((source, self._stored_bytes, self._spectra_bytes))
                piece = source.plain.reshape(-1).view(np.uint8)
                memory = Memory("spectra", end - start, self._spectra_bytes)
                self._spectra_bytes += end - start
            self._pieces[self._stored_bytes], self._moved[start] = piece, memory
            self._stored_bytes += padded(piece.size)
        self._joined = joined

    def data(self) -> np.ndarray:
        if not self._spectra:
            return self._joined
        stored = np.zeros(self._stored_bytes, np.uint8)
        for start, piece in self._pieces.items():
            stored[start : start + piece.size] = piece
        return stored

    def relocated(self, listed: CallList) -> CallList:
        """The same calls, on `data` and on what `source` makes of it."""

        def moved(place: Place) -> Place:
            is_weight = place.memory.home == "weights"
            return place._replace(memory=self._moved[place.memory.start]) if is_weight else place

        made = [each._replace(arguments=list(map(moved, each.arguments))) for each in listed.calls]
        return replace(listed, calls=made)

    @property
    def check(self) -> str:
        return _CHECK if self._spectra else ""

    def source(self) -> Iterator[str]:
        if not self._spectra:
            return
        yield _DECLARATIONS
        yield from {_name(each): _function(each) for each, _, _ in self._spectra}.values()
        size = self._spectra_bytes
        yield "__attribute__((constructor)) static void transform(void) {\n  void* room;"
        yield f"  if (posix_memalign(&room, {_HUGE_PAGE}, {size})) return;"
        # Huge pages take fewer faults to fill.
        yield f"  madvise(spectra = room, {size}, {_MADV_HUGEPAGE});"
        for each, plain, made in self._spectra:
            pairs = each.plain[0, 0, 0].size * FLOAT_BYTES // 8
            ends = f"(floats*)({calls.WEIGHTS} + {plain}), (floats*)(spectra + {made})"
            yield f"  {_name(each)}({ends}, {len(each.plain)}, {pairs});"
        yield "}"


def _name(spectra: Spectra) -> str:
    matrices = repr([spectra.down.tolist(), spectra.across.tolist()])
    return f"spectra_{hashlib.sha256(matrices.encode()).hexdigest()[:16]}"


def _function(spectra: Spectra) -> str:
    height, width = spectra.plain.shape[1:3]
    values = spectra.of_filter(
        [[_Text(f"w{y * width + x}") for x in range(width)] for y in range(height)]
    )
    lines = [
        f"doubles w{at} = __builtin_convertvector(from[{at} * run + at], doubles);"
        for at in range(height * width)
    ]
    for at, value in enumerate(values):
        lines.append(f"to[{at} * run + at] = __builtin_convertvector({value.text}, floats);")
    body = "\n      ".join(lines)
    return f"""\
static void {_name(spectra)}(const floats* from, floats* to, long panels, long run) {{
  for (; panels--; from += {height * width} * run, to += {len(values)} * run)
    for (long at = 0; at < run; at++) {{
      {body}
    }}
}}"""
