"""The C function that checks a call's named sizes, and works out every number that follows.

Its result is 0, or else the number of the broken rule among the signature's, counted from 1. The
plan that it fills starts with the arena's bytes, and then has each output's shape.
"""

from collections.abc import Iterator, Sequence

from tvm_ext.codegen.call_list import CallList, Memory, padded
from tvm_ext.runtime import calls
from tvm_ext.support import sizes
from tvm_ext.support.named_sizes import MAX_ELEMENTS
from tvm_ext.support.size_rules import Rules
from tvm_ext.support.sizes import Atom, Size

#: A product that passes 2^52 sets `large`, so no sum of a few can overflow.
HELPERS = """\
static inline long long plan_times(long long a, long long b, int* large) {
  double product = (double)a * (double)b;
  return product > 4e15 || product < -4e15 ? (*large = 1) : a * b;
}
static inline long long plan_over(long long a, long long b) {
  return b > 0 ? a / b - (a % b < 0) : 0;
}
static inline long long plan_float32(long long a) { return (long long)(float)a; }
static inline long long plan_min(long long a, long long b) { return a < b ? a : b; }
static inline long long plan_max(long long a, long long b) { return a > b ? a : b; }"""


class Plan:
    """Only numbers are written, so nothing from the model can become code."""

    def __init__(self, rules: Rules, listed: CallList, outputs: Sequence[Sequence[Size]]) -> None:
        self._lines: list[str] = []
        self._atoms = {name: f"sizes[{at}]" for at, name in enumerate(rules.names)}
        self._locals: dict[Size, str] = {}
        self._too_large = len(rules.stated)
        for number, named in enumerate(rules.names.values(), 1):
            size, most = self._atoms[named.name], named.limit
            self._lines.append(f"if ({size} < 1 || {size} > {most}) return {number};")
        for number, each in enumerate(rules.conditions, len(rules.names) + 1):
            left, right = self._value(each.left), self._value(each.right)
            test = f"{left} {'!=' if each.is_equation else '<'} {right}"
            self._lines.append(f"if (large || {test}) return large ? {self._too_large} : {number};")
        for count in dict.fromkeys(listed.scratch_elements):
            self._lines.append(f"large |= {self._value(count)} > {MAX_ELEMENTS};")
        self._starts, ends = self._lay_out(listed.stacking)
        self._entries = [ends, *(self._value(size) for shape in outputs for size in shape)]

    def _local(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"long long {name} = {expression};")
        return name

    def _value(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in self._locals:
            products = []
            for atoms, times in sizes.terms(size).items():
                first, *rest = [*map(self._atom, atoms), *[str(times)] * (times != 1 or not atoms)]
                for each in rest:
                    first = f"plan_times({first}, {each}, &large)"
                products.append(first)
            self._locals[size] = self._local(" + ".join(products))
        return self._locals[size]

    def _atom(self, atom: Atom) -> str:
        if atom.text not in self._atoms:
            operands = ", ".join(map(self._value, atom.operands))
            self._atoms[atom.text] = self._local(
                f"plan_{atom.kind.replace('//', 'over')}({operands})"
            )
        return self._atoms[atom.text]

    def _lay_out(self, stacking: dict[Memory, list[Memory]]) -> tuple[dict[Memory, str], str]:
        starts: dict[Memory, str] = {}
        ends: dict[Memory, str] = {}

        def above(pieces: Sequence[Memory]) -> str:
            top = self._local("0")
            self._lines += [f"{top} = plan_max({top}, {ends[each]});" for each in pieces]
            return top

        for memory, below in stacking.items():
            starts[memory] = above(below)
            ends[memory] = self._local(f"{starts[memory]} + {self._value(padded(memory.size))}")
        return starts, above(list(stacking))

    def number(self, wanted: Size | Memory) -> str:
        """A size, or the start of a piece of the arena, in C that has the filled `plan`."""
        if isinstance(wanted, int):
            return str(wanted)
        value = self._starts[wanted] if isinstance(wanted, Memory) else self._value(wanted)
        self._entries += [value] * (value not in self._entries)
        return f"plan[{self._entries.index(value)}]"

    @property
    def length(self) -> int:
        return len(self._entries)

    def exported(self) -> Iterator[str]:
        """`source` and all that goes with it, under the symbols of a saved model."""
        yield HELPERS
        yield from self.source(f"int {calls.PLAN}")
        yield f"const __SIZE_TYPE__ {calls.PLAN_LENGTH} = {self.length};"

    def source(self, function: str) -> Iterator[str]:
        """It gives all that `number` has been asked for. `function` has its type and its name.

        `HELPERS` must come before it.
        """
        yield f"{function}(const long long* sizes, long long* plan) {{\n  int large = 0;"
        yield from (f"  {line}" for line in self._lines)
        yield from (f"  plan[{at}] = {value};" for at, value in enumerate(self._entries))
        yield f"  return large || plan[0] > __PTRDIFF_MAX__ ? {self._too_large} : 0;\n}}"
