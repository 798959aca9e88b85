"""The grid that a template's knobs span."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tvm_ext.kernels import knobs


class ConfigSpace:
    """Numbers the combinations of the knobs' candidates. The first knob changes fastest."""

    def __init__(self, defined: Mapping[str, knobs.Knob]) -> None:
        #: Each knob's candidates, as JSON has them.
        self.candidates = {name: knobs.plain(knob.candidates) for name, knob in defined.items()}
        self._kinds = {name: knob.kind for name, knob in defined.items()}
        self.size = math.prod(map(len, self.candidates.values()))
        #: The index of the values that were in force.
        self.default = self.index([knob.candidates.index(knob.val) for knob in defined.values()])

    def __len__(self) -> int:
        return self.size

    def get(self, index: int) -> dict[str, Any]:
        """Each knob's value at `index`."""
        pairs = zip(self.candidates.items(), self.positions(index), strict=True)
        return {name: options[position] for (name, options), position in pairs}

    def entity(self, index: int) -> list[list[Any]]:
        """The same as a log has it."""
        return [[name, self._kinds[name], value] for name, value in self.get(index).items()]

    def find(self, values: Mapping[str, Any]) -> int | None:
        """The index of `values`, if the grid has them."""
        try:
            return self.index([each.index(values[name]) for name, each in self.candidates.items()])
        except (KeyError, ValueError):
            return None

    def positions(self, index: int) -> list[int]:
        """For each knob, which of its candidates `index` takes."""
        found = []
        for options in self.candidates.values():
            index, position = divmod(index, len(options))
            found.append(position)
        return found

    def index(self, positions: Sequence[int]) -> int:
        """The inverse of `positions`."""
        index = 0
        for options, position in reversed([*zip(self.candidates.values(), positions, strict=True)]):
            index = index * len(options) + position
        return index

    def neighbours(self, index: int) -> Iterator[int]:
        """The indices that differ from `index` in one knob."""
        stride = 1
        for options, position in zip(self.candidates.values(), self.positions(index), strict=True):
            others = (other for other in range(len(options)) if other != position)
            yield from (index + (other - position) * stride for other in others)
            stride *= len(options)

    def __str__(self) -> str:
        parts = ", ".join(f"{name} ({len(each)})" for name, each in self.candidates.items())
        return f"{self.size} configs: {parts or 'no knobs'}"
