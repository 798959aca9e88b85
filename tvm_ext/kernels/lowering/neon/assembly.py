"""Inline assembly for a reduction, within a function of LLVM's IR that is always inlined."""

from collections.abc import Sequence

from tvm_ext.kernels.lowering.hints import LINE_BYTES
from tvm_ext.kernels.lowering.neon.products import PASSED, REGISTERS, VECTOR_BYTES, Loop, Reduction
from tvm_ext.kernels.lowering.prefetching import MIN_AHEAD_BYTES

#: The operands that point at the two factors, and at a bias.
PIXELS, WEIGHTS, BIAS = "${pixels}", "${weights}", "${bias}"
_COUNT = "${count}"
_PARAMETERS = "ptr %sums, ptr %pixels, ptr %weights, ptr %bias, i64 %count"
_IMMEDIATES = range(-4095, 4096)


class Assembly:
    """Collects instructions. LLVM chooses the general registers, which have names until then."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction = reduction
        self.lines: list[str] = []
        #: Whether the code needs nothing of what the sums held.
        self.sets_sums = False
        self._scratch: dict[str, None] = {}
        self._values = {BIAS: "ptr %bias", _COUNT: "i64 %count"}

    def scratch(self, name: str) -> str:
        self._scratch[operand := f"${{{name}}}"] = None
        return operand

    def constant(self, value: int) -> str:
        self._values[operand := f"${{{value}}}"] = f"i64 {value}"
        return operand

    def advance(self, pointer: str, floats: int) -> None:
        if (size := floats * self.reduction.item_bytes) not in _IMMEDIATES:
            self.lines.append(f"add {pointer}, {pointer}, {self.constant(size)}")
        elif size:
            self.lines.append(f"{'add' if size > 0 else 'sub'} {pointer}, {pointer}, #{abs(size)}")

    def prefetches(self, vectors: int) -> list[str]:
        """If the schedule asks for them, requests for so many weights from further on."""
        lines = range(0, vectors * VECTOR_BYTES * self.reduction.prefetch, LINE_BYTES)
        return [f"prfm pldl2keep, [{WEIGHTS}, #{MIN_AHEAD_BYTES + line}]" for line in lines]

    def opening(self, lines: Sequence[str]) -> list[str]:
        """For sums that start at zero, as many of the first `lines` as set them all by `fmul`."""
        firsts: dict[str, int] = {}
        for at, line in enumerate(lines):
            if line.startswith("fmla"):
                firsts.setdefault(line.split()[1], at)
        if self.reduction.start != "zero" or len(firsts) < self.reduction.sums:
            return []
        self.sets_sums = True
        opening = list(lines[: max(firsts.values()) + 1])
        for at in firsts.values():
            opening[at] = opening[at].replace("fmla", "fmul")
        return opening

    def count(self, loops: Sequence[Loop]) -> None:
        """Set the counters of a nest."""
        for depth, loop in enumerate(loops):
            self._set_counter(depth, loop)

    def repeat(self, loops: Sequence[Loop]) -> None:
        """Go back to label 1 until the nest ends. The body itself moves for the innermost loop."""
        for depth in reversed(range(len(loops))):
            if depth + 1 < len(loops):
                loop, inner = loops[depth : depth + 2]
                self.advance(PIXELS, loop.pixels - inner.extent * inner.pixels)
                self.advance(WEIGHTS, loop.weights - inner.extent * inner.weights)
                self._set_counter(depth + 1, inner)
            counter = self.scratch(f"count{depth}")
            self.lines += [f"subs {counter}, {counter}, #1", "b.ne 1b"]

    def _set_counter(self, depth: int, loop: Loop) -> None:
        extent = f"#{loop.extent}" if loop.extent < 2**16 else self.constant(loop.extent)
        counter = self.scratch(f"count{depth}")
        self.lines.append(f"mov {counter}, {_COUNT if loop.extent == PASSED else extent}")

    def function(self, name: str, places: Sequence[int]) -> str:
        """`name(sums, pixels, weights, bias, count)`. `places` has each sum's offset, by pixels."""
        first, count = REGISTERS - len(places), len(places)
        element = "float" if self.reduction.lanes == 4 else "half"
        vector = f"<{self.reduction.lanes} x {element}>"
        general = [PIXELS, WEIGHTS, *self._scratch]
        outputs = [f"=&{{v{first + at}}}" for at in range(count)] + ["=&r"] * len(general)
        inputs = {} if self.sets_sums else {f"{vector} %in{at}": str(at) for at in range(count)}
        inputs |= {"ptr %pixels": str(count), "ptr %weights": str(count + 1)}
        numbers = {operand: count + at for at, operand in enumerate(general)}
        text = "\\0A".join(self.lines)
        for operand, value in self._values.items():
            if operand in text:
                numbers[operand] = len(outputs) + len(inputs)
                inputs[value] = "r"
        for operand, number in numbers.items():
            text = text.replace(operand, f"${number}")
        clobbers = [*(f"~{{v{at}}}" for at in range(first)), "~{cc}", "~{memory}"]
        constraints = ",".join([*outputs, *inputs.values(), *clobbers])
        results = f"{{{', '.join([vector] * count + ['ptr'] * 2 + ['i64'] * len(self._scratch))}}}"

        lines = [f"define i32 @{name}({_PARAMETERS}) nounwind {{"]
        for at, place in enumerate(places):
            lines.append(f"%at{at} = getelementptr inbounds {element}, ptr %sums, i64 {place}")
            lines.append(f"%in{at} = load {vector}, ptr %at{at}, align 2")
        # LLVM takes it for one instruction, and would unroll the loops around it.
        call = f'call {results} asm "{text}", "{constraints}"({", ".join(inputs)}) noduplicate'
        lines.append(f"%all = {call}")
        for at in range(count):
            lines.append(f"%out{at} = extractvalue {results} %all, {at}")
            lines.append(f"store {vector} %out{at}, ptr %at{at}, align 2")
        return "\n".join([*lines, "ret i32 0", "}", ""])
